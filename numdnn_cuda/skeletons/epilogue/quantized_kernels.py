"""The epilogue of the 8-bit kernels, and the sums that take a zero point out of their products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int64

from numdnn.backend.problems.quantized import RANGES, ROUNDER

from ...language import (
    WARP,
    Pointer,
    Vector,
    convert,
    gather,
    load,
    minimum,
    registers,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.vectors import at_least
from ..sweep.kernels import across_warp, add
from .kernels import activation
from .quantized_geometry import Requantization, Scaling

_REAL, _WORD = vector("float32"), vector("int32")


class Terms(NamedTuple):
    """Vectors with a lane for each channel."""

    correction: Vector
    gain: Vector
    bias: Vector


@cuda.jit(device=True)
def without_nan(steps: Vector) -> Vector:
    return where(steps != steps, 0.0, steps)


@cuda.jit(device=True)
def rounded(steps: Vector, zero_point: Vector) -> Vector:
    """The zero point is added after rounding, since an odd one would send ties the other way. A store saturates."""
    return (steps + ROUNDER) - (ROUNDER - zero_point)


@functools.cache
def terms_reader(lanes: int) -> Callable[[Scaling, int], Terms]:
    """Makes `read(scaling, channel)`. The arrays need not be aligned."""
    Words, Reals = registers(_WORD, lanes), registers(_REAL, lanes)

    @cuda.jit(device=True)
    def read(s: Scaling, channel: int) -> Terms:
        corrections, gains, biases = zeros(Words), zeros(Reals), zeros(Reals)
        for lane in unroll(lanes):
            corrections[lane] = load(_WORD, s.corrections + (channel + lane), bool(s.corrections))
            gains[lane] = where(bool(s.scales), load(_REAL, s.scales + (channel + lane), bool(s.scales)), 1.0) * s.gain
            biases[lane] = load(_REAL, s.bias + (channel + lane), bool(s.bias)) * s.bias_gain
        return Terms(gather(corrections), gather(gains), gather(biases))

    return read


@cuda.jit(device=True)
def _relu(x: Vector, zero: float, high: float) -> Vector:
    """A clamp that turns NaN into zero at no cost."""
    return minimum(at_least(x, zero), high)


@functools.cache
def requantizer(kind: Requantization, corrects: bool = True) -> Callable[[Vector, Terms, Scaling], Vector]:
    """Makes `requantize(sums, terms, scaling)`, which gives the floats to store."""
    is_relu, rescales = kind.formula == "relu", kind.formula not in ("identity", "relu", "clamp")
    activate = _relu if is_relu else activation(kind.formula, "float32").value
    shifts = kind.dtype in RANGES and kind.formula != "identity"

    @cuda.jit(device=True)
    def requantize(sums: Vector, terms: Terms, s: Scaling) -> Vector:
        value = activate(
            convert("float32", sums + terms.correction if corrects else sums) * terms.gain + terms.bias, s.a, s.b
        )
        if rescales:
            value *= s.after
        return rounded(value if is_relu else without_nan(value), s.zero_point) if shifts else value

    return requantize


def corrections() -> Callable[..., None]:
    """A block of one warp adds up one filter, whose weights are adjacent."""

    @cuda.jit
    def kernel(weight: Pointer, totals: Pointer, terms: int, zero_point: int) -> None:
        mine, total = weight + int64(cuda.blockIdx.x) * terms, zeros(_WORD)
        for index in range(cuda.threadIdx.x, terms, WARP):
            total += load(_WORD, mine + index)
        store(totals + cuda.blockIdx.x, across_warp(total, 0, add) * -zero_point, cuda.threadIdx.x == 0)

    return kernel
