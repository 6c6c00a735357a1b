"""The 8-bit ops: answers worked out by hand, the reference against PyTorch, and bad arguments."""

import numpy as np
import pytest

import numdnn
from numdnn._numbers import decode, encode
from numdnn._ops import registry
from numdnn.backend import Families

from ..plain import by_name, plain_arguments

UNIT = {"x_scale": 1.0, "weight_scale": 1.0}
X, WEIGHT = np.zeros((1, 2, 4, 4), np.int8), np.zeros((3, 2, 3, 3), np.int8)
FLOAT8 = "float8_e4m3fn"
REALS, THREE = np.zeros((3, 4), np.float32), np.ones(3, np.float32)


def test_products_do_not_saturate():
    x, weight = np.full((1, 4), 255, np.uint8), np.full((1, 4), 127, np.int8)
    assert numdnn.quantized_linear(x, weight, **UNIT).item() == 129540


def test_padding_stands_for_zero():
    x, weight = np.full((1, 1, 2, 2), 130, np.uint8), np.ones((1, 1, 3, 3), np.int8)
    assert numdnn.quantized_conv(x, weight, **UNIT, x_zero_point=128, padding=1).ravel().tolist() == [8] * 4


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 300, -np.inf, np.nan], np.float32)
    assert numdnn.quantize(x, 1.0, 1).tolist() == [1, 3, 3, 1, -1, 127, -128, 1]
    odd, one = np.array([[1], [3], [5], [-3]], np.int8), np.ones((1, 1), np.int8)
    assert numdnn.quantized_linear(odd, one, **UNIT, y_scale=2.0, y_zero_point=1).ravel().tolist() == [1, 3, 3, -1]


def test_a_nan_that_arises_on_the_way_gives_the_zero_point():
    bias, options = np.array([np.nan, 1], np.float32), {**UNIT, "y_scale": 1.0, "y_zero_point": 7}
    assert numdnn.quantized_conv(X[..., :3, :3], WEIGHT[:2], bias, **options).ravel().tolist() == [7, 8]
    assert numdnn.quantized_conv(X[..., :3, :3], WEIGHT[:2, :1], bias, **options, groups=2).ravel().tolist() == [7, 8]


def test_an_array_of_one_scale_needs_no_axis():
    half = np.array(0.5, np.float32)
    assert numdnn.dequantize(np.array([2, 6], np.uint8), half, np.array([2], np.uint8)).tolist() == [0, 2]
    y = numdnn.quantized_linear(np.ones((1, 4), np.int8), np.ones((3, 4), np.int8), x_scale=1, weight_scale=half)
    assert y.tolist() == [[2, 2, 2]]


@pytest.mark.usefixtures("reference")
def test_the_reference_is_a_convolution_of_what_the_bytes_stand_for(torch):
    random = np.random.default_rng(0)
    x, weight = random.integers(0, 256, (2, 4, 7, 6), np.uint8), random.integers(-128, 128, (6, 2, 3, 2), np.int8)
    scales, bias = random.uniform(0.001, 0.002, (2, 6)).astype(np.float32)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    reals = (x - 100.0) * 0.02, weight * scales.astype(np.float64)[:, None, None, None], bias.astype(np.float64)
    expected = torch.conv2d(*map(torch.tensor, reals), **geometry).relu().numpy()
    options = {"x_scale": 0.02, "x_zero_point": 100, "weight_scale": scales, "activation": "relu", **geometry}
    np.testing.assert_allclose(numdnn.quantized_conv(x, weight, bias, **options), expected, rtol=1e-6)
    y = numdnn.quantized_conv(x, weight, bias, **options, y_scale=0.004, y_zero_point=7)
    np.testing.assert_array_equal(y, np.clip(np.rint(expected / 0.004) + 7, 0, 255).astype(np.uint8), strict=True)


def test_float8_is_pytorchs_in_every_value_and_tie(torch):
    """The reference and the kernels alike. PyTorch's own conversion does not saturate."""
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    np.testing.assert_array_equal(decode(np.arange(256), FLOAT8), every.double())
    np.testing.assert_array_equal(numdnn.dequantize(every, 1.0), every.float())
    ties = (every.float() + every.float().roll(1)) / 2
    near = [ties.nextafter(ties * factor) for factor in (0, 2)]
    x = torch.cat([every.float(), ties, *near, torch.tensor([464, 465, -1e30, torch.inf, 1e-40])])
    expected = x.clamp(-448, 448).to(every.dtype).double()
    np.testing.assert_array_equal(decode(encode(x.double().numpy(), FLOAT8), FLOAT8), expected)
    np.testing.assert_array_equal(numdnn.quantize(x, 1.0, dtype=every.dtype).double(), expected)
    np.testing.assert_array_equal(torch.from_dlpack(numdnn.asarray(every)).double(), every.double())


@pytest.mark.usefixtures("reference")
def test_only_transform_and_the_8_bit_ops_take_float8(normal):
    for op in registry.entries().keys() - {"transform", "dequantize"}:
        arrays, options = plain_arguments(op, normal)
        for name in (name for name, array in arrays.items() if isinstance(array, np.ndarray)):
            with pytest.raises(numdnn.ArgumentTypeError):
                by_name(getattr(numdnn, op))(**arrays | {name: numdnn.zeros(arrays[name].shape, FLOAT8)}, **options)


def test_a_backend_of_the_first_revision_never_sees_float8(monkeypatch):
    monkeypatch.setattr(type(numdnn.backends()["cpu"]), "understands", Families("numdnn_cpu.ops", revision=1))
    with pytest.raises(numdnn.UnsupportedError, match="cpu: does not understand float8"):
        numdnn.quantize(np.zeros(41, np.float32), 1.0, dtype=FLOAT8)


def test_a_graph_keeps_the_fractions_of_float8():
    def copies(x):
        q = numdnn.transform(numdnn.quantize(x, 1.0, dtype=FLOAT8))
        return numdnn.transform(numdnn.transform(q), scale=2.0)

    assert numdnn.capture(copies, THREE)(THREE * 0.3).tolist() == [0.625] * 3


def conv(x=X, weight=WEIGHT, bias=None, **options):
    return numdnn.quantized_conv(x, weight, bias, **UNIT | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numdnn.quantize(X, 1.0), "x is int8, and must be float32"),
        (lambda: numdnn.quantize(REALS, 0.0), "scale=0.0 must be positive"),
        (lambda: numdnn.quantize(REALS, None), "scale=None must be a number"),
        (lambda: numdnn.quantize(REALS, 1.0, 128), "zero_point=128 must be from -128 to 127"),
        (lambda: numdnn.quantize(REALS, 1.0, dtype="int32"), "dtype is int32, and must be int8 or uint8"),
        (lambda: numdnn.quantize(REALS, THREE), "name the axis"),
        (lambda: numdnn.quantize(REALS, THREE, axis=1), r"scale has shape \(3,\), and must have \(4,\)"),
        (lambda: numdnn.quantize(REALS, THREE, THREE, axis=0), "zero_point is float32"),
        (lambda: numdnn.quantize(REALS, 1.0, np.zeros(3, np.int8), axis=0), "must be an array, as zero_point is"),
        (lambda: numdnn.dequantize(REALS, 1.0), "x is float32, and must be int8 or uint8"),
        (lambda: conv(weight=WEIGHT.view(np.uint8)), "weight is uint8, and must be int8"),
        (lambda: numdnn.quantize(REALS, 1.0, 1, dtype=FLOAT8), "zero_point=1 must be 0"),
        (lambda: numdnn.quantize(REALS, THREE, np.zeros(3, np.int32), axis=0, dtype=FLOAT8), "has none"),
        (lambda: numdnn.elementwise(abs, numdnn.zeros((1,), FLOAT8)), "`dequantize` it first"),
        (lambda: conv(numdnn.zeros(X.shape, FLOAT8)), "weight is int8, and must be float8_e4m3fn"),
        (lambda: conv(weight=None), "weight is None"),
        (lambda: conv(bias=np.zeros(3, np.int32)), "bias is int32, and must be float32"),
        (lambda: conv(weight_scale=THREE[:2]), r"weight_scale has shape \(2,\)"),
        (lambda: conv(x_scale=float("nan")), "x_scale=nan must be finite"),
        (lambda: conv(x_zero_point=200), "x_zero_point=200 must be from -128 to 127"),
        (lambda: conv(y_zero_point=1), "needs a y_scale"),
        (lambda: conv(y_scale=1.0, out=np.zeros((1, 3, 2, 2), np.float32)), "out is float32, and the result is int8"),
        (lambda: conv(*np.zeros((2, 1, 65537, 1), np.int8)), "holds 65536 products, not 65537"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(numdnn.Error, match=message):
        call()
