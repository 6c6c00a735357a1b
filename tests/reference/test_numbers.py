import ml_dtypes
import numpy as np
import pytest

from numdnn._numbers import FORMATS, decode, encode


def test_every_bfloat16_survives_float64():
    bits = np.arange(2**16, dtype=np.uint16)
    values = decode(bits, "bfloat16")
    again = encode(values, "bfloat16")
    assert np.array_equal(again[~np.isnan(values)], bits[~np.isnan(values)])
    assert np.isnan(decode(again, "bfloat16")[np.isnan(values)]).all()


def test_bfloat16_rounds_as_ml_dtypes_does():
    upper = np.arange(0x7F80, dtype=np.uint32)[:, None] << 16
    singles = (upper | np.array([1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    expected = singles.astype(ml_dtypes.bfloat16).view(np.uint16)
    assert np.array_equal(encode(singles.astype(np.float64), "bfloat16"), expected)


def test_bfloat16_is_rounded_once():
    assert encode(np.array([1 + 2**-8 + 2**-40]), "bfloat16") == 0x3F81


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_spacing_is_numpys(dtype):
    values = np.array([0, 1e-7, 0.3, 1, 2, 1000.5], dtype)
    assert np.array_equal(FORMATS[dtype].spacing(values.astype(np.float64)), np.spacing(values))
