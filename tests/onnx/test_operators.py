"""What ONNX's own tests leave out: the older opsets, other memory orders, and recurrent layers with real weights."""

import numpy as np
import pytest

from .models import agreeing, loaded, ops, problems, written

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 6), (13, 1 / 3)])
def test_an_old_opset_is_read_by_its_own_rule(opset, share):
    model = loaded("(float[1,2,3] x) => (float[1,2,3] y) { y = Softmax(x) }", opset)
    np.testing.assert_allclose(model.run(None, {"x": np.zeros((1, 2, 3), "float32")})[0], share, rtol=1e-6)


GROWING, SHRINKING = [1.0, 1.0, 2.0, 1.5], [1.0, 1.0, 0.6, 0.5]
ASYMMETRIC = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
NODES = [
    (9, "Slice<starts=[1,-100], ends=[100,-1], axes=[1,3]>(x)", {}),
    (9, "Pad<pads=[0,1,0,2,0,0,-1,1], value=1.5>(x)", {}),
    (9, 'Pad<pads=[0,0,2,1,0,0,0,3], mode="reflect">(x)', {}),
    (9, "Clip<min=-0.5>(x)", {}),
    (9, "Upsample(x, k)", {"k": GROWING}),
    (9, 'Upsample<mode="linear">(x, k)', {"k": GROWING}),
    (9, "Dropout<ratio=0.3>(x)", {}),
    (9, "LogSoftmax<axis=2>(x)", {}),
    (9, "Hardmax(x)", {}),
    (9, "BatchNormalization(x, k, k, k, k)", {"k": [1.0, 2.0, 3.0, 4.0]}),
    (10, "Resize(x, k)", {"k": SHRINKING}),
    (10, 'Resize<mode="linear">(x, k)', {"k": SHRINKING}),
    (10, "Slice(x, a, b, c, d)", {"a": [-100, 2**63 - 1], "b": [-(2**63), 0], "c": [2, 3], "d": [-1, -2]}),
    (11, "Unsqueeze<axes=[-1,1]>(x)", {}),
    (11, "ReduceSum<axes=[0,2], keepdims=0>(x)", {}),
    (11, f"Resize<{ASYMMETRIC}>(x, none, k)", {"none": np.float32([]), "k": [1.0, 1.0, 2.0, 3.0]}),
    (11, 'Resize<mode="cubic">(x, none, none, k)', {"none": np.float32([]), "k": [2, 4, 7, 4]}),
    (13, 'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , k)', {"k": [2, 4, 9, 3]}),
    (13, "ReduceMax<axes=[0,3]>(x)", {}),
    (13, "ReduceProd<axes=[1,3]>(x)", {}),
    (13, "ArgMin<axis=1, select_last_index=1>(x)", {}),
    (13, "Gather<axis=2>(x, k)", {"k": [[4, 0], [1, -1]]}),
    (13, "Gather<axis=3>(x, k)", {"k": [[5, 3], [4, 2]]}),
    (13, "ScatterND(x, k, u)", {"k": [[1, 2, 0], [0, -1, 3]], "u": np.ones((2, 6), "float32")}),
    (13, 'DepthToSpace<blocksize=2, mode="CRD">(x)', {}),
    (13, "LRN<size=3, alpha=0.5>(x)", {}),
    (13, "Tile(x, k)", {"k": [1, 2, 1, 2]}),
    (13, 'Einsum<equation="bchw,hk,...c->bwk">(x, j, k)', {"j": np.eye(5, 3, dtype="f"), "k": [1.0, 2.0, 3.0, 4.0]}),
    (
        13,
        'ConvTranspose<strides=[2,3], auto_pad="SAME_LOWER">(x, k)',
        {"k": np.arange(72, dtype="f").reshape(4, 2, 3, 3)},
    ),
    (13, 'AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">(x)', {}),
    (14, "CumSum<reverse=1>(x, k)", {"k": 1}),
]


@pytest.mark.parametrize(("opset", "node", "weights"), NODES, ids=[f"{opset}-{node}" for opset, node, _ in NODES])
def test_a_node_is_as_in_onnx_runtime(opset, node, weights, normal):
    kind = "int64" if "Arg" in node else "float"
    model = written(f"(float[2,4,5,6] x) => ({kind}[] y) {{ y = {node} }}", opset, **weights)
    for x in (normal(2, 4, 5, 6), normal(2, 5, 6, 4).transpose(0, 3, 1, 2)):
        found = ops(agreeing(model, x=x))
        resamples = node == "Upsample(x, k)" or any(word in node for word in (ASYMMETRIC, "linear", "cubic"))
        assert ("interpolate" in found) == resamples or opset == 10


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attribute"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("RNN", 1, "")],
)
def test_recurrent_layers(op, gates, attribute, direction, normal):
    count, rows, cell = 1 + (direction == "bidirectional"), gates * 4, op == "LSTM"
    node = f'y, h {", c" * cell} = {op}<hidden_size=4, direction="{direction}"{attribute}>'
    node += f"(x, w, r, b, n, h0 {', c0' * cell})"
    weights = {"w": normal(count, rows, 2), "r": normal(count, rows, 4), "b": normal(count, 2 * rows)}
    states = {name: normal(count, 3, 4) for name in ("h0", "c0")[: 1 + cell]}
    model = written(
        f"(float[5,3,2] x, int32[3] n) => (float[] y, float[] h {', float[] c' * cell}) {{ {node} }}",
        **weights,
        **states,
    )
    agreeing(model, x=normal(5, 3, 2), n=np.int32([5, 2, 3]))
    for lengths in ([6, 1, 1], [1, -1, 1]):
        with pytest.raises(ValueError, match="must be from"):
            agreeing(model, x=normal(5, 3, 2), n=np.int32(lengths))


@pytest.mark.parametrize(("dtype", "zero", "is_layer"), [("uint8", 0, True), ("int8", 0, True), ("uint8", 3, False)])
def test_a_product_of_bytes_is_exact(dtype, zero, is_layer):
    """Its sums are too long for float32."""
    random, low = np.random.default_rng(0), np.iinfo(dtype).min
    a, b = (low + random.integers(0, 3, (2, 3, 2500))).astype(dtype), random.integers(-128, -125, (2500, 4), "int8")
    nodes = f"({dtype}[2,3,2500] a, {dtype} z) => (int32[] y) {{ y = MatMulInteger(a, b, z, k) }}"
    model = loaded(nodes, b=b, k=np.int8(zero))
    (y,) = model.run(None, {"a": a, "z": np.array(100, dtype)})
    np.testing.assert_array_equal(y, (a.astype(int) - 100) @ (b.astype(int) - zero))
    assert ("quantized_conv" in ops(problems(model))) == is_layer


def test_a_range_as_opset_9_spells_it():
    nodes = "n = Shape(x)  ones = ConstantOfShape<value=int64[1] {1}>(n)  y = NonZero(ones)"
    model = written(f"(float[n] x) => (int64[] y) {{ {nodes} }}", 9)
    assert ops(agreeing(model, x=np.zeros(100, "float32"))) == ["transform"]
