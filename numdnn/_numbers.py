"""Between float64 and the stored types. bfloat16 is stored as uint16, so that NumPy alone is enough."""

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


def storage(dtype: str) -> np.dtype:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values of `dtype`, ties to even, in one rounding and still as float64."""
    return decode(encode(values, dtype), dtype)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        if dtype != "bfloat16":
            return np.asarray(values).astype(dtype)
        spacing = FORMATS[dtype].spacing(values)
        single = np.asarray(np.rint(values / spacing) * spacing, np.float32)
        return np.asarray(single.view(np.uint32) >> 16, np.uint16)


def decode(stored: np.ndarray, dtype: str) -> np.ndarray:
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
