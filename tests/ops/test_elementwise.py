"""`elementwise`, and functions as activations: what they mean. The conformance suite holds the kernels to that."""

import math
from functools import partial

import numpy as np
import pytest

import numdnn
from numdnn._ops.elementwise.tracing import trace
from numdnn._ops.elementwise.ufuncs import expression
from numdnn.backend import Expr, separated

UFUNCS = sorted({value.__name__ for value in vars(np).values() if isinstance(value, np.ufunc) and not value.signature})
LACKING = {"bitwise_count", "frexp", "gcd", "isnat", "lcm", "ldexp", "modf", "nextafter", "spacing", "divmod"}
OF_INTEGERS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}
SIZES = [0, 1e-200, 1e-9, 0.3, 0.5, 1, 1.5, 2, 7.25, 400, 710, 1e200, math.inf, math.nan]
CORNERS = np.array([*SIZES, *(-size for size in SIZES)])
SCALE = 2.0


@pytest.fixture
def exactly():
    with numdnn.options(backend="reference"), np.errstate(all="ignore"):
        yield


def gradients(function, *arrays, dy=None):
    y, saved = numdnn.elementwise(function, *arrays, save=True)
    return numdnn.elementwise_backward(np.ones_like(y) if dy is None else dy, saved)


@pytest.mark.parametrize("name", [name for name in UFUNCS if name not in LACKING])
def test_each_ufunc_is_numpys_and_has_its_slope(name, exactly):
    ufunc = getattr(np, name)
    values = np.arange(-9, 9) if name in OF_INTEGERS else CORNERS
    arrays = (values[:, None], values)[: ufunc.nin]
    np.testing.assert_allclose(numdnn.elementwise(ufunc, *arrays), ufunc(*arrays), rtol=1e-12, strict=True)

    points = (np.array([-2.3, -0.6, 0, 0.35, 1.7]), np.array([1.1, 0.8, 0.9, -1.3, 0.4]))[: ufunc.nin]
    if name not in OF_INTEGERS and ufunc(*points).dtype == float:
        for place, slope in enumerate(gradients(ufunc, *points)):
            low, high = (ufunc(*(x + step * (at == place) for at, x in enumerate(points))) for step in (-1e-6, 1e-6))
            smooth = abs(high - low) < 1e-4
            np.testing.assert_allclose(slope[smooth], ((high - low) / 2e-6)[smooth], rtol=1e-6, atol=1e-6)


def test_python_operators_on_integers_and_booleans(exactly):
    a, b = np.arange(-20, 20)[:, None] * 3**30, np.arange(-5, 6)
    for function in (
        lambda a, b: (a // b, a % b, a**3, 7 - a, ~a & b | 3 ^ a, a << 2, 1000 >> b, divmod(a, 7)[1], abs(-a)),
        lambda a, b: ((a > 0) + (b != 2), (a <= 0) * (b == 1), ~(a >= b), np.clip(a, b, 4), np.clip(5, None, b)),
        lambda a, b: (np.where(b, a, -1), (a * 1.0).astype(bool), (b * 50).astype(np.int8), np.zeros_like(a) + b),
    ):
        for place, expected in enumerate(function(a, b)):
            actual = numdnn.elementwise(lambda a, b: function(a, b)[place], a, b)  # noqa: B023
            np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape), strict=True)


@pytest.mark.parametrize(
    ("function", "dtypes", "expected"),
    [
        (lambda a: a * 2.5, "float16", "float16"),
        (np.add, "float16 float32", "float32"),
        (np.add, "float16 int64", "float16"),
        (np.add, "float32 float64", "float64"),
        (np.add, "uint8 int8", "int32"),
        (lambda a: a + 1, "uint8", "uint8"),
        (lambda a: a / 255, "uint8", "float32"),
        (lambda a: a > 0, "float64", "bool"),
        (lambda a: a + 1, "bool", "int64"),
        (lambda a: 1.0, "float64", "float64"),
    ],
)
def test_the_results_dtype(function, dtypes, expected, exactly):
    assert numdnn.elementwise(function, *(np.ones(2, dtype) for dtype in dtypes.split())).dtype == expected


def test_beside_float64_nothing_is_computed_in_float32(exactly):
    y = numdnn.elementwise(lambda n, x: np.where(n > 0, 0.1, 0.2) + n / 3 + x, np.array([1]), np.zeros(1))
    assert y[0] == 0.1 + 1 / 3


def test_what_is_not_chosen_spoils_no_gradient(exactly):
    x = np.array([-4.0, 0.0, 4.0])
    assert gradients(lambda x: np.where(x > 0, np.log(x) + np.sqrt(x), x), x)[0].tolist() == [1, 1, 0.5]
    assert gradients(lambda x: np.sqrt(np.maximum(x, 0)), x[::2])[0].tolist() == [0, 0.25]
    assert gradients(lambda x: np.where(x > 0, x, 0), x, dy=np.full(3, math.inf))[0].tolist() == [0, 0, math.inf]
    assert gradients(lambda x: np.maximum(x, 0) + 10 * np.clip(x, -4, 0), x)[0].tolist() == [10, 10.5, 1]


def test_gradients_are_summed_to_each_arrays_shape(exactly, normal):
    a, b, n = normal(3, 1, 5, dtype="float64"), normal(4, 1), np.arange(5)
    y, saved = numdnn.elementwise(lambda a, b, n, unused: a * b * n, a, b, n, a, save=True)
    da, db, dn, unused = numdnn.elementwise_backward(np.ones_like(y), saved)
    np.testing.assert_allclose(da, np.broadcast_to(b.sum(dtype=float) * n, a.shape), strict=True)
    np.testing.assert_allclose(db, np.full_like(b, (a * n).sum()), rtol=1e-6, strict=True)
    assert dn is None and unused.shape == a.shape and not unused.any()
    assert [dx is None for dx in numdnn.elementwise_backward(y, saved, needs=1)] == [True, False, True, True]


def test_a_changed_global_counts(exactly, monkeypatch):
    for value in (2.0, 0.0, -0.0, math.nan, math.inf):
        monkeypatch.setitem(globals(), "SCALE", value)
        y = numdnn.linear(np.ones((1, 1)), np.ones((1, 1)), activation=lambda x: 1 / (x * SCALE))
        np.testing.assert_array_equal(
            [y[0], numdnn.elementwise(lambda x: 1 / (x * SCALE), np.ones(1))], 1 / np.float64(value)
        )


def test_a_changed_number_compiles_nothing(monkeypatch):
    from numdnn_cpu import loader

    def run(a, b):
        x = np.linspace(1, 2, 12, dtype="float32").reshape(3, 4)
        dx, dy = gradients(lambda x, y: a * x + b * y + x ** (a + 0.0), x, x)
        np.testing.assert_allclose(dx, a + a * x ** (a - 1), rtol=1e-6)
        np.testing.assert_allclose(dy, b)
        y = numdnn.linear(x, np.eye(4, dtype="float32"), activation=lambda x: np.where(x > 1.5, a * x, b * x) + b)
        np.testing.assert_allclose(y, np.where(x > 1.5, a * x, b * x) + b, rtol=1e-6)

    run(1, 1)
    loaded = loader.entry_point.cache_info().currsize
    for numbers in ((2, 0.5), (2.5, 0), (np.float32(3), np.int64(-1))):
        run(*numbers)
    assert loader.entry_point.cache_info().currsize == loaded


def test_njit_functions_and_their_helpers(exactly):
    from numba import njit

    square = njit(lambda x: x * x)
    twice = njit(lambda x: square(x) + square(x))
    for function in (twice, lambda x: twice(x)):
        assert numdnn.elementwise(function, np.array([3.0])).tolist() == [18]
    assert not twice.signatures


def test_the_longest_function_can_be_printed_and_sent_to_a_compiler():
    import copy

    def nested(x):
        for _ in range(250):
            x = x * 0.5 + 1
        return x

    structure, _ = separated(expression(trace(nested, 1, ""), ["float32"], ""), 1)
    assert copy.copy(structure) is structure and repr(structure).count("add") == 250
    short = expression(trace(lambda x: np.tanh(x) * np.tanh(x) - 2, 1, ""), ["float64"], "")
    assert Expr.parse(repr(short)) is short


def keeps(x, kept=[]):  # noqa: B006
    kept.append(x)
    return x + kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, "branches on a value.*np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "use NumPy's ufuncs"),
        (lambda x: x + np.ones(3), "an array that is not one of its arguments"),
        (lambda x: np.ones(3) * x, "an array that is not one of its arguments"),
        (lambda x: np.sum(x), "cannot use np.sum"),
        (lambda x: np.add.reduce(x), "cannot use np.add.reduce"),
        (lambda x: np.exp(x, out=x), "with out="),
        (lambda x: np.spacing(x), "the ufunc spacing"),
        (lambda x: x[0], "not subscriptable"),
        (lambda x: x.shape, "no attribute 'shape'"),
        (lambda x: x & 1, "bitwise_and cannot take float32"),
        (lambda x: x * 1j, "a complex"),
        (lambda x: x * 2**64, "beyond 64 bits"),
        (lambda x: x.astype(int) ** -1, "use a float"),
        (lambda x: x.astype("int16"), "converts to int16"),
        (lambda x: (x, x), "returns a tuple"),
        (lambda x: None, "returns a NoneType"),
        (lambda x, y: x, "missing 1 required"),
        (lambda x: sum([x] * 10**6), "more than 500 steps"),
        (lambda x: trace(keeps, 1, "") and keeps(x), "kept from another call"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    x = np.ones((1, 1), "float32")
    with pytest.raises((numdnn.ArgumentError, numdnn.ArgumentTypeError), match=f"^elementwise: function .*{message}"):
        numdnn.elementwise(function, x)
    with pytest.raises((numdnn.ArgumentError, numdnn.ArgumentTypeError), match=f"^linear: activation .*{message}"):
        numdnn.linear(x, x, activation=function)


def test_bad_arguments_are_named():
    x = np.ones(3)
    for arguments, message in (
        ((x, np.exp), "function is a ndarray"),
        ((np.exp,), "from 1 to 20"),
        ((np.add, x, None), r"arrays\[1\] must be an array"),
        ((np.add, x, 2.0), r"arrays\[1\]"),
        ((np.add, x, np.ones(4)), "do not broadcast"),
    ):
        with pytest.raises(numdnn.Error, match=message):
            numdnn.elementwise(*arguments)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("function", [silu, lambda x: silu(x) + 0 * np.sin(x)], ids=["short", "long"])
@pytest.mark.parametrize("op", ["conv", "linear", "batch_norm", "group_norm", "activation"])
def test_a_function_serves_wherever_an_activation_does(op, function, exactly, normal):
    x, r, w, b = (normal(*shape, dtype="float64") for shape in ((2, 4, 4), (2, 4, 4), (4, 4), (4,)))
    layer = {
        "conv": partial(numdnn.conv, x, w[..., None], b, residual=r),
        "linear": partial(numdnn.linear, x, w, b),
        "batch_norm": partial(numdnn.batch_norm, x, None, None, b, b, training=True),
        "group_norm": partial(numdnn.group_norm, x, 2, b, b),
        "activation": lambda activation, **options: numdnn.activation(x, activation, **options),
    }[op]

    def outcome(activation):
        y, saved = layer(activation=activation, save=True)
        slopes = [dx for dx in getattr(numdnn, f"{op}_backward")(r, saved) if dx is not None]
        return [y, layer(activation=activation), layer(activation=activation, out=x * 2, accumulate=True), *slopes]

    for actual, expected in zip(outcome(function), outcome("silu"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("results", [{}, {"y_scale": 0.05, "y_zero_point": 3}])
def test_a_function_after_an_8_bit_product(results, exactly):
    x, w = (np.random.default_rng(0).integers(-99, 99, shape, "int8") for shape in ((5, 7), (3, 7)))
    layer = partial(numdnn.quantized_linear, x, w, x_scale=0.02, weight_scale=0.01, **results)
    np.testing.assert_allclose(layer(activation=silu), layer(activation="silu"), rtol=1e-6, strict=True)


OLD_PLUGIN = """
understands = {"conv": "x weight bias y window activation accumulate", "add": "a b y", "channel_sum": "x y"}
def propose(self, problem, device):
    assert problem.activation.formula == "clamp"
    return [Reference().propose(problem, device)[0]._replace(name="old")]
"""


def test_a_function_is_the_epilogue_unless_the_backend_knows_none(plugin, python):
    program = """
        import os, sys, numpy as np, numdnn
        sys.stderr = sys.stdout
        x = np.ones((1, 1), "float32")
        for backend in ("cpu", None):
            with numdnn.options(backend=backend):
                print(numdnn.linear(x, x * 3, activation=lambda x: x * x))
    """
    lines = python(program, NUMDNN_LOG=1, NUMDNN_BACKEND_PATH=plugin("old", OLD_PLUGIN)).splitlines()
    steps = [line.split()[1] if "->" in line else line for line in lines if "compiled" not in line]
    assert steps == ["matmul", "[[9.]]", "matmul", "map", "[[9.]]"] and "-> cpu old" in "".join(lines)
