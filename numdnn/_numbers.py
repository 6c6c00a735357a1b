"""Between float64 and the stored types. bfloat16 and float8 are stored as bits, so that NumPy alone is enough."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

Values = dict[str, np.ndarray]  # Float64 arrays, by the name of a problem's field.


class Format(NamedTuple):
    bits: int  # Of the significand, with the hidden one.
    exponent: int  # Of the largest finite value.

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.bits)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.exponent)

    @property
    def largest(self) -> float:
        return (2 - self.eps) * 2.0**self.exponent

    def spacing(self, values: np.ndarray) -> np.ndarray:
        """The distance between representable numbers around each value."""
        return np.ldexp(self.eps, np.frexp(np.maximum(abs(values), self.smallest_normal))[1] - 1)


FORMATS = {
    "float64": Format(53, 1023),
    "float32": Format(24, 127),
    "float16": Format(11, 15),
    "bfloat16": Format(8, 127),
}
AS_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}

_FLOAT8 = Format(4, 7)  # One more exponent stands in place of the infinities, and its last value is NaN.
_CODES = np.arange(127)
_MAGNITUDES = np.append(np.ldexp(_CODES % 8 + 8.0 * (_CODES >= 8), np.maximum(_CODES // 8, 1) - 10), np.nan)


def storage(dtype: str) -> np.dtype:
    return np.dtype(AS_BITS.get(dtype, dtype))


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values of `dtype`, ties to even, in one rounding and still as float64."""
    return decode(encode(values, dtype), dtype)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        if dtype == "float8_e4m3fn":  # It saturates.
            size = np.minimum(abs(values), _MAGNITUDES[-2])
            codes = np.searchsorted(_MAGNITUDES, np.rint(size / _FLOAT8.spacing(size)) * _FLOAT8.spacing(size))
            return np.asarray(codes + 128 * np.signbit(values), np.uint8)
        if dtype != "bfloat16":
            return np.asarray(values).astype(dtype)
        spacing = FORMATS[dtype].spacing(values)
        single = np.asarray(np.rint(values / spacing) * spacing, np.float32)
        return np.asarray(single.view(np.uint32) >> 16, np.uint16)


def decode(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float8_e4m3fn":
        return np.asarray(np.append(_MAGNITUDES, -_MAGNITUDES)[stored])
    if dtype == "bfloat16":
        stored = np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return stored.astype(np.float64)


def per_channel(values: np.ndarray) -> np.ndarray:
    """`(C,)` shaped to broadcast against `(N, C, D, H, W)`."""
    return values.reshape(-1, 1, 1, 1)


def magnitude(values: np.ndarray) -> np.ndarray:
    """For a bound, NaN and infinity count for nothing: where they do not spoil a result, they were masked."""
    return np.where(np.isfinite(values), abs(values), 0.0)
