"""Running a model: its plans, what they share, and what a run refuses."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numdnn
from numdnn._runtime import reference as reference_backend

from ..growth import planning_cost, work_of
from .models import assert_close, loaded, ops, peer, problems, written

# A weight that is folded, a convolution that packs it, and a Reshape to a shape that is computed.
NETWORK = """(float[n, 8, h, w] x) => (float[] y, int64[] size) {
    weight = Mul(halves, two)  c = Conv<pads=[1,1,1,1]>(x, weight)  r = Relu(c)
    s = Shape(r)  n = Gather(s, first)  size = Concat<axis=0>(n, rest)  y = Reshape(r, size)
}"""


@pytest.fixture
def network(normal):
    return written(NETWORK, halves=normal(16, 8, 3, 3), two=2.0, first=[0], rest=[-1])


def test_dynamic_axes(network, normal, each_device):
    model = numdnn.onnx.load(network, each_device)
    for shape in [(1, 8, 5, 5), (2, 8, 4, 7), (1, 8, 5, 5)]:
        feed = {"x": normal(*shape)}
        assert_close(model.run(None, feed), peer(network, feed))
    assert len(model._programs) == 2


def test_plans_and_threads_share_the_packed_weights(network, normal):
    model, feeds = numdnn.onnx.load(network), [{"x": normal(1, 8, 5, 5 + width % 4)} for width in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: model.run(["y"], feed), feeds))
    for result, feed in zip(results, feeds, strict=True):
        assert_close(result, peer(network, feed)[:1])
    assert len(model._programs) == 4
    (weight,) = {id(array): array for program in model._programs.values() for array in program._constants}.values()
    assert [len(packs) for packs in weight._packs.values()] == [1]


def test_an_input_that_is_a_constant_may_be_another_next_time(normal):
    proto = written("(float[1,8,5,5] x, float[16,8,3,3] w) => (float[] y) { y = Conv<pads=[1,1,1,1]>(x, w) }")
    model, x = numdnn.onnx.load(proto), normal(1, 8, 5, 5)
    for w in normal(2, 16, 8, 3, 3):
        assert_close(model.run(None, {"x": x, "w": numdnn.constant(w)}), peer(proto, {"x": x, "w": w}))


def test_a_run_is_one_native_call(normal, monkeypatch):
    """Even where it checks indices."""
    nodes = "a = Gather(w, i)  b = Gather(w, j)  y = Add(a, b)"
    model = loaded(f"(int64[2] i, int64[2] j) => (float[] y) {{ {nodes} }}", w=normal(3, 32))
    feed = {"i": np.int64([2, 0]), "j": np.int64([1, 1])}
    pool, calls = numdnn.backends()["cpu"].devices()[0].pool, []
    monkeypatch.setattr("numdnn_cpu.openmp.Team.is_available", lambda self: False)
    monkeypatch.setattr(pool, "run", lambda *arguments, run=pool.run: calls.append(run(*arguments)))
    expected = model.run(None, feed)
    calls.clear()
    monkeypatch.setattr(reference_backend, "solve", None)
    assert_close(model.run(None, feed), expected, 0)
    assert len(calls) == 1
    with pytest.raises(numdnn.ArgumentError, match=r"indices\[1\]=3 must be from -3 to 2"):
        model.run(None, feed | {"j": np.int64([0, 3])})


def test_plans_are_bounded_and_the_used_ones_stay(reference, monkeypatch):
    monkeypatch.setattr("numdnn.onnx._model.MOST_PLANS", 3)
    model = loaded("(float[n] x) => (float[n] y) { y = Neg(x) }")
    model.run(None, {"x": np.ones(1, "float32")})
    favourite, others = model._latest, []
    for size in range(2, 9):
        assert model.run(None, {"x": np.ones(size, "float32")})[0].tolist() == [-1] * size
        others.append(weakref.ref(model._latest))
        model.run(None, {"x": np.ones(1, "float32")})
    gc.collect()
    assert model._latest is favourite and [other() is not None for other in others] == [False] * 5 + [True] * 2


def test_results_are_new_arrays_and_no_input_is_kept(reference):
    model = loaded(
        "(float[2] x) => (float[2] y, float[2] z, float[2] w) { y = Identity(x)  z = Identity(x) }", w=[5.0, 6.0]
    )
    x = np.float32([1, 2])
    for result in model.run(None, {"x": x}):
        result += 10
    assert [result.tolist() for result in model.run(["w", "y"], {"x": x})] == [[5, 6], [1, 2]]
    x = weakref.ref(x)
    gc.collect()
    assert x() is None


def test_results_are_of_the_first_inputs_library(reference, torch):
    model = loaded("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    (y,) = model.run(None, {"b": np.float32([1, 2]), "a": torch.tensor([5.0, 0, 7])[::2]})
    assert isinstance(y, torch.Tensor) and y.tolist() == [4, 5]


def test_an_input_may_replace_its_default(reference):
    model = loaded("(float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }", w=[2.0])
    feeds = {"x": np.float32([3])}, {"x": np.float32([3]), "w": np.float32([5])}
    assert [model.run(None, feed)[0].item() for feed in feeds] == [6, 15]


@pytest.mark.parametrize(
    ("outputs", "feed", "error", "message"),
    [
        (None, {"X": 0}, numdnn.ArgumentError, r"no input 'X'; its inputs are \['x'\]"),
        (None, {}, numdnn.ArgumentError, "needs the input 'x'"),
        (["z"], {}, numdnn.ArgumentError, r"no output 'z'; its outputs are \['y', 'size'\]"),
        ("y", {}, numdnn.ArgumentTypeError, "output_names must be a list"),
        (None, [np.ones(1)], numdnn.ArgumentTypeError, "input_feed must be a dictionary"),
        (None, {"x": [1.0]}, numdnn.ArgumentTypeError, r"the input 'x' \(list\)"),
        (None, {"x": np.ones((1, 8, 2, 2))}, numdnn.ArgumentTypeError, "'x' is float64, and must be float32"),
        (None, {"x": np.ones((1, 2, 2, 8), "f")}, numdnn.ArgumentError, r"\[1, 2, 2, 8\], and must have \['n', 8, 'h'"),
        (None, {"x": np.ones((1, 8, 2), "f")}, numdnn.ArgumentError, r"has shape \[1, 8, 2\]"),
        (None, {"x": np.ones((1, 8, 0, 2), "f")}, numdnn.ArgumentError, "Conv 'c': .*empty spatial axis"),
    ],
)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_wrong_call(network, device, outputs, feed, error, message):
    with pytest.raises(error, match=message):
        numdnn.onnx.load(network, device).run(outputs, feed)


@pytest.mark.parametrize(
    ("node", "constant", "message"),
    [
        ("Add(x, k)", [1.0, 2.0], r"shapes \(2, 3\) and \(2,\) do not broadcast"),
        ("Add(x, k)", [1], "'k' is int64, and must be float32"),
        ("Reshape(x, k)", [4, -1], r"cannot become \[4, -1\]"),
        ("Reshape(x, k)", [-2, -3], "cannot become"),
        ("Expand(x, k)", [-1, 2, 3], "negative or too large"),
        ("Expand(x, k)", [2**62, 2, 3], "negative or too large"),
        ("Transpose<perm=[0,0]>(x)", [0], "repeat"),
        ("Squeeze(x, k)", [0], "not all of size 1"),
        ("Split(x, k)", [3], "do not make up"),
        ("Gather(x, k)", [2], "out of range"),
        ("GatherElements(x, k)", [[0, -3]], "out of range"),
        ("Concat<axis=0>(x, k)", [[1.0]], "cannot be joined"),
        ("Tile(x, k)", [2], "disagree"),
        ("Pad(x, k)", [0, -4, 0, 0], "crop more"),
        ("Conv<kernel_shape=[2]>(x, k)", [[[1.0]]], r"kernel_shape=\(2,\) is not that of its weight"),
        ("Softmax<axis=2>(x)", [0], "out of range"),
    ],
)
def test_a_node_that_does_not_fit_is_named(reference, node, constant, message):
    model = loaded(f"(float[2,3] x) => (float[] y) {{ y = {node} }}", k=constant)
    with pytest.raises(numdnn.Error, match=message):
        model.run(None, {"x": np.ones((2, 3), "float32")})


def test_a_branch_on_a_shape(reference):
    model = loaded(
        """(float[n] x) => (float[n] y) {
            n = Size(x)  long = Greater(n, two)
            y = If(long) <then_branch = t () => (float[] a) { a = Neg(x) },
                          else_branch = e () => (float[] a) { a = Add(x, x) }>
        }""",
        two=2,
    )
    assert [model.run(None, {"x": np.ones(n, "float32")})[0][0] for n in (2, 3, 1)] == [2, -1, 2]
    assert ops(problems(model)) == ["map"]


def test_a_small_input_may_choose_the_plan_and_is_still_computed_on(reference):
    model = loaded("(float[6] x, int64[2] s) => (float[] y, int64[2] t) { t = Neg(s)  y = Reshape(x, t) }")
    for shape in [(2, 3), (3, 2), (2, 3)]:
        y, t = model.run(None, {"x": np.ones(6, "float32"), "s": -np.int64(shape[::-1])[::-1]})
        assert y.shape == tuple(t) == shape
    assert len(model._programs) == 2 and "map" in ops(problems(model))


def test_a_shape_that_depends_on_data_is_refused(reference):
    model = loaded("(int64[n] x) => (int64[] y) { top = ReduceMax<keepdims=0>(x)  y = Range(one, top, one) }", one=1)
    with pytest.raises(numdnn.UnsupportedError, match=r"Range 'y': .* computed at run time"):
        model.run(None, {"x": np.arange(100)})


def test_a_long_chain_of_shape_arithmetic_is_exact(reference):
    steps = " ".join(f"n{k + 1} = Add(n{k}, one)" for k in range(1100))
    model = loaded(
        f"() => (int64[1] y) {{ {steps} all = Concat<axis=0>(one, n1100)  y = ReduceMax(all) }}", n0=[2**62], one=[1]
    )
    assert model.run(None, {})[0].item() == 2**62 + 1100 and ops(problems(model)) == ["transform"]


def test_the_cost_grows_with_the_graph_and_the_batch_and_no_faster(reference, normal):
    block = """c{0} = Conv(x{0}, w)  a{0} = Add(c{0}, x{0})  s{0} = Shape(a{0})  r{0} = Reshape(a{0}, s{0})
        p{0} = MatMul(r{0}, r{0})  u{0} = Softmax(p{0})  v{0} = MatMul(u{0}, r{0})  x{1} = Relu(v{0})"""

    def cost(blocks, batch):
        nodes = " ".join(block.format(k, k + 1) for k in range(blocks))
        proto = written(f"(float[n,2,8,8] x0) => (float[] x{blocks}) {{ {nodes} }}", w=normal(2, 2, 1, 1))
        feed = {"x0": normal(batch, 2, 8, 8)}
        with planning_cost() as planning:
            program = numdnn.onnx.load(proto)._prepared(None, feed)[0]
        return np.array([*planning, program.launcher._plan.workspace, *work_of(program.tasks)])

    _, small, long, wide = cost(1, 2), cost(3, 2), cost(30, 2), cost(3, 20)
    assert all(long <= 12 * small) and all(wide <= 12 * small), (long / small, wide / small)
