"""A channel's terms, and what keeps statistics right on constant values and on those whose squares overflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import Pointer, Vector, convert, lane_sum, load, scalar, vector, where, zeros
from ..epilogue.kernels import per_channel
from .geometry import Affine, Runs

_SHRINK = 2.0**-64  # Of a deviation. It brings any variance of float32 values into range.


class Channel(NamedTuple):
    """What a thread keeps for its channels."""

    mean: Vector
    rstd: Vector
    scale: Vector  # The weight times rstd.
    bias: Vector


def channel_reader(dtype: str, lanes: int, aligned: bool = False) -> Callable[..., Channel]:
    read = per_channel(dtype, lanes, aligned)[0]

    @cuda.jit(device=True)
    def read_channel(affine: Affine, channel: int, mean: Vector, rstd: Vector) -> Channel:
        return Channel(mean, rstd, read(affine.weight, channel, 1.0) * rstd, read(affine.bias, channel, 0.0))

    return read_channel


@cuda.jit(device=True)
def normalised(x: Vector, mine: Channel) -> Vector:
    """The activation's input. Subtracting before scaling keeps a constant channel exact."""
    return (x - mine.mean) * mine.scale + mine.bias


@cuda.jit(device=True)
def anchor_of(first: Vector, last: Vector) -> Vector:
    """What to sum a mean about, from two of its values. Equal values then give exactly their own.

    The mean would inherit the rounding error of an outlier, so this is the smaller.
    """
    return where(abs(first) < abs(last), first, last)


@cuda.jit(device=True)
def inverse_deviation(mean_square: Vector, drift: Vector, eps: float) -> Vector:
    """From the mean square of the deviations from a centre that misses the mean by `drift`."""
    return 1.0 / math.sqrt(where(mean_square <= drift * drift, 0.0, mean_square - drift * drift) + eps)


def rescuer(dtype: str, lanes: int) -> Callable[..., tuple[Vector, Vector]]:
    """Makes `rescued(variance, rstd, mean, x, runs, eps)`, which gives the first two, for `lanes` adjacent means.

    Where the variance has overflowed, each thread reads all the values again, and sums them in float64.
    """
    if dtype not in ("float32", "bfloat16"):  # Squares of float16 always fit, and float64 has no wider type.
        return cuda.jit(lambda variance, rstd, mean, x, runs, eps: (variance, rstd), device=True)
    V, Wide = vector("float32", lanes), vector("float64", lanes)

    @cuda.jit(device=True)
    def mean_square(mean: Vector, x: Pointer, runs: Runs) -> Vector:
        total = zeros(Wide)
        for run in range(runs.number):
            for k in range(runs.length):
                deviation = load(Wide, x + (run * runs.step + k)) - convert("float64", mean)
                total += deviation * deviation
                if (lanes == 1) & scalar(math.isnan(total[0])):
                    return total
        return total * runs.share

    @cuda.jit(device=True)
    def rescued(
        variance: Vector, rstd: Vector, mean: Vector, x: Pointer, runs: Runs, eps: float
    ) -> tuple[Vector, Vector]:
        overflowed = (abs(mean) < math.inf) & ~(abs(variance) < math.inf)
        if scalar(lane_sum(where(overflowed, 1.0, zeros(V))) == 0.0):
            return variance, rstd
        exact = mean_square(mean, x, runs)
        narrow, shrunk = convert("float32", exact), convert("float32", exact * (_SHRINK * _SHRINK))
        inverse = where(narrow < math.inf, zeros(V) + 1.0, _SHRINK) / math.sqrt(
            where(narrow < math.inf, narrow + eps, shrunk)
        )
        return where(overflowed, narrow, variance), where(overflowed, inverse, rstd)

    return rescued
