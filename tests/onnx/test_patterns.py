"""What exporters spell out runs as one problem, and what only looks alike keeps its meaning."""

import numpy as np
import pytest

from numdnn._graph.maps import copied

from .models import agreeing, ops, written

pytestmark = pytest.mark.usefixtures("reference")

NUMBERS = {"root": 2**0.5, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "eps": 1e-5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}


def planned(nodes, normal, **weights):
    model = written(f"(float[2,4,4,4] x) => (float[] y) {{ {nodes} }}", 13, **NUMBERS | weights)
    return agreeing(model, x=normal(2, 4, 4, 4))


ERF = "d = Div(c, root)  e = Erf(d)  g = Add(one, e)"
TANH = "p = Pow(c, three)  q = Mul(cubic, p)  s = Add(c, q)  u = Mul(s, slope)  t = Tanh(u)  g = Add(t, one)"


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("gelu", f"{ERF}  m = Mul(c, g)  y = Mul(m, half)"),
        ("gelu", f"{ERF}  m = Mul(half, g)  y = Mul(m, c)"),
        ("function", f"{ERF}  m = Mul(c, g)  y = Mul(m, two)"),
        ("gelu_tanh", f"{TANH}  m = Mul(c, half)  y = Mul(m, g)"),
        ("silu", "s = Sigmoid(c)  y = Mul(s, c)"),
        ("mish", "s = Softplus(c)  t = Tanh(s)  y = Mul(c, t)"),
        ("relu6", "y = Clip(c, zero, six)"),
        ("hardswish", "s = HardSigmoid<alpha=0.16666667>(c)  y = Mul(c, s)"),
        ("function", "s = HardSigmoid(c)  y = Mul(c, s)"),
        ("hardswish", "a = Add(c, three)  b = Clip(a, zero, six)  m = Mul(c, b)  y = Div(m, six)"),
    ],
)
def test_an_activation_joins_its_layer(kind, nodes, normal):
    found = planned(
        f"padded = Pad(x, pads)  c = Conv(padded, w)  {nodes.replace('y =', 'z =')}  y = GlobalMaxPool(z)",
        normal,
        w=normal(4, 4, 3, 3),
        pads=[0, 0, 0, 1, 0, 0, 2, 1],
    )
    conv, _ = (problem for problem in found if problem.op != "transform")
    assert conv.activation.kind == kind and conv.window.before == (0, 0, 1)


def spelt_norm(first, second, source="d"):
    return f"""m = ReduceMean<{first}>(x)  d = Sub(x, m)  p = Pow({source}, two)  v = ReduceMean<{second}>(p)
        a = Add(v, eps)  s = Sqrt(a)  n = Div({source}, s)  t = Mul(w, n)  y = Add(t, b)"""


@pytest.mark.parametrize(
    ("nodes", "shape", "expected"),
    [
        (spelt_norm("axes=[-1]", "axes=[-1]"), (4,), ["layer_norm"]),
        (spelt_norm("axes=[2,3]", "axes=[2,3]"), (4, 4), ["layer_norm"]),
        (spelt_norm("axes=[1]", "axes=[1]"), (4, 1, 1), ["layer_norm"]),
        (spelt_norm("axes=[3]", "axes=[3]"), (4, 1, 1), ["layer_norm", "map"]),
        (spelt_norm("axes=[3]", "axes=[3]", "x"), (4,), ["layer_norm", "map"]),
        (spelt_norm("axes=[2]", "axes=[3]"), (4,), None),
        (spelt_norm("axes=[1,3]", "axes=[1,3]"), (4,), None),
        (spelt_norm("axes=[0], keepdims=0", "axes=[0], keepdims=0"), (4,), None),
    ],
)
def test_layer_and_rms_norms(nodes, shape, expected, normal):
    found = ops(one for one in planned(nodes, normal, w=normal(*shape), b=normal(*shape)) if not copied(one))
    assert found == expected if expected else "reduce" in found


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_group_norm(scale, normal):
    nodes = """g = Reshape(x, groups)  i = InstanceNormalization(g, ones, zeros)  s = Shape(x)  r = Reshape(i, s)
        m = Mul(r, w)  y = Add(m, b)"""
    weights = {
        "w": normal(4, 1, 1),
        "b": normal(4, 1, 1),
        "groups": [0, 2, -1],
        "ones": [1.0, scale],
        "zeros": [0.0] * 2,
    }
    assert ops(planned(nodes, normal, **weights)) == ["group_norm", "map"][: int(scale)]


def test_a_batch_norm_costs_nothing_after_a_convolution(normal):
    nodes = "c = Conv(x, w)  n = BatchNormalization(c, k, k, k, k)  y = Relu(n)"
    assert set(ops(planned(nodes, normal, w=normal(4, 4, 1, 1), k=[1.0, 2.0, 3.0, 4.0]))) <= {"transform", "conv"}


@pytest.mark.parametrize(
    ("layer", "shape", "axis", "shift", "expected"),
    [
        ("Conv<pads=[1,1,1,1]>(d, f, bias)", (4, 4, 3, 3), 0, 0, "uint8"),
        ("Conv(d, f, bias)", (4, 4, 1, 1), 0, 1, None),
        ("Conv(d, f, bias)", (4, 4, 1, 1), 1, 0, None),
        ("MatMul(d, f)", (4, 4), 1, 0, "uint8"),
        ("MatMul(d, f)", (4, 4), 0, 0, None),
    ],
)
def test_a_layer_between_bytes(layer, shape, axis, shift, expected, normal):
    """The scales are powers of two, so that no rounding differs."""
    nodes = f"""q = QuantizeLinear(x, step, middle)  d = DequantizeLinear(q, step, middle)
        f = DequantizeLinear<axis={axis}>(w, steps, shifts)  c = {layer}  r = Relu(c)
        p = QuantizeLinear(r, step, low)  y = DequantizeLinear(p, step, low)"""
    weights = {"w": (normal(*shape) * 30).astype("int8"), "steps": [2**-6, 2**-7] * 2, "bias": [0.5, 0, -1, 2]}
    weights |= {"shifts": np.full(4, shift, "int8"), "step": 2**-5, "middle": np.uint8(128), "low": np.uint8(3)}
    found = [problem.y.dtype for problem in planned(nodes, normal, **weights) if problem.op == "quantized_conv"]
    assert found == [expected] * bool(expected)


def test_a_layer_between_float8(normal):
    nodes = """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        v = QuantizeLinear(w, step, zero)  f = DequantizeLinear(v, step)  c = Conv(d, f)  r = Relu(c)
        p = QuantizeLinear(r, step, zero)  y = DequantizeLinear(p, step, zero)"""
    zero = np.zeros((), pytest.importorskip("ml_dtypes").float8_e4m3fn)
    model = written(f"(float[2,4,4,4] x) => (float[] y) {{ {nodes} }}", 21, w=normal(4, 4, 1, 1), step=2**-7, zero=zero)
    problems = agreeing(model, x=normal(2, 4, 4, 4))
    assert [problem.y.dtype for problem in problems if problem.op == "quantized_conv"] == ["float8_e4m3fn"]


SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(x, t)"
THREE = "(float[2,3,4] q, float[2,4,5] k, float[2,5,4] v) => (float[] y)"


@pytest.mark.parametrize(
    ("opset", "nodes", "is_attention"),
    [
        (11, f"{SCORES}  d = Div(p, root)  s = Add(d, mask)  w = Softmax<axis=3>(s)", True),
        (11, f"{SCORES}  w = Softmax(p)", False),
        (13, f"{SCORES}  w = Softmax<axis=2>(p)", False),
        (13, f"{SCORES}  d = Add(mask, p)  s = Mul(d, two)  w = Softmax(s)", False),
        (13, f"{SCORES}  d = Div(two, p)  w = Softmax(d)", False),
        (13, f"{SCORES}  d = Where(keys, p, lowest)  s = Add(mask, d)  w = Softmax(s)", True),
        (13, f"{SCORES}  d = Add(mask, p)  s = Where(keys, d, lowest)  w = Softmax(s)", True),
        (13, f"{SCORES}  d = Where(kept, p, lowest)  s = Add(mask, d)  w = Softmax(s)", False),
        (13, f"{SCORES}  d = Add(mask, p)  s = Where(kept, d, lowest)  w = Softmax(s)", False),
        (13, f"{SCORES}  s = Where(kept, zero, p)  w = Softmax(s)", False),
        (13, "a = Mul(x, half)  b = Mul(three, k)  p = MatMul(a, b)  s = Add(p, mask)  w = Softmax(s)", True),
        (13, f"{SCORES}  s = Add(p, mask)  u = Softmax(s)  n = IsNaN(u)  w = Where(n, zero, u)", True),
    ],
)
def test_attention(opset, nodes, is_attention, normal):
    """One row has only -inf, and so gives NaN unless it is guarded."""
    mask, kept = normal(2, 1, 4, 4), np.tri(4, dtype=bool)
    mask[0, 0, 1], mask[1, 0, :, 2] = -np.inf, -np.inf
    weights = {"k": normal(2, 3, 4, 4), "mask": mask, "kept": kept, "lowest": -np.inf}
    weights["keys"] = np.array([[0, 1, 0, 1], [0, 0, 0, 0]], bool)[:, None, None]
    model = written(f"(float[2,3,4,4] x) => (float[] y) {{ {nodes}  y = MatMul(w, x) }}", opset, **NUMBERS | weights)
    assert ("attention" in ops(agreeing(model, x=normal(2, 3, 4, 4)))) == is_attention


@pytest.mark.parametrize("choice", ["shown, p, lowest", "hidden, lowest, p"])
@pytest.mark.parametrize(
    ("shown", "is_attention"),
    [(np.arange(5) < 4, True), (np.tri(3, 5), True), (np.tri(3, 5, 1), True), (np.tri(3, 5, -1), False)],
)
def test_what_a_where_hides_does_nothing(choice, shown, is_attention, normal):
    """But a hidden value is multiplied by 0."""
    q, k, v, shown = normal(2, 3, 4), normal(2, 4, 5), normal(2, 5, 4), shown.astype(bool)
    k[:, :, 4], v[0, 2, 1], v[1, 4, 2] = [[np.nan], [1e35]], np.inf, np.nan
    nodes = f"p = MatMul(q, k)  s = Where({choice})  w = Softmax(s)  y = MatMul(w, v)"
    model = written(f"{THREE} {{ {nodes} }}", shown=shown, hidden=~shown, lowest=-np.inf)
    assert ("attention" in ops(agreeing(model, q=q, k=k, v=v))) == is_attention


@pytest.mark.parametrize("shown", [np.arange(5) < 4, np.tri(3, 5, dtype=bool)])
def test_keys_with_a_finite_score_get_the_weight_of_an_infinite_query(shown, normal):
    q, k, v = normal(2, 3, 4), abs(normal(2, 4, 5)), normal(2, 5, 4)
    q[0, 1, 0] = -np.inf
    nodes = "p = MatMul(q, k)  s = Where(shown, p, lowest)  w = Softmax(s)  y = MatMul(w, v)"
    agreeing(written(f"{THREE} {{ {nodes} }}", shown=shown, lowest=np.finfo("float32").min), q=q, k=k, v=v)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("names", ["q", "k", "v", "qv", "kv"])
def test_pytorchs_exported_attention_turns_weights_of_nan_into_0(names, value, normal):
    feed = {"q": normal(2, 3, 4), "k": normal(2, 4, 5), "v": normal(2, 5, 4)}
    for name in names:
        feed[name][0, 1, 2] = value
    nodes = "p = MatMul(q, k)  u = Softmax(p)  n = IsNaN(u)  w = Where(n, zero, u)  y = MatMul(w, v)"
    assert "attention" in ops(agreeing(written(f"{THREE} {{ {nodes} }}", zero=0.0), **feed))


def test_only_the_same_work_is_done_once(normal):
    nodes = """a = Softmax<axis=1>(x)  b = Softmax<axis=1>(x)  c = Softmax<axis=2>(x)  p, q = Split(x)
        d = Softmax<axis=1>(p)  e = Softmax<axis=1>(q)  y = Concat<axis=0>(a, b, c, d, e)"""
    assert ops(planned(nodes, normal)).count("softmax") == 4
