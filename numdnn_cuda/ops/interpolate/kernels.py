"""Interpolation and its gradient, on the resampling skeleton, from the tables of `plain_kernels.tabulate`."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import Vector, load, scalar, vector
from ...skeletons.resampling.kernels import weighted_sum
from .geometry import Axis

_Index, _Span = vector("int32"), vector("int32", 2)


@cuda.jit(device=True)
def _sources(axis: Axis, target: int) -> tuple[int, int]:
    span = load(_Span, axis.spans + int64(target) * 2)
    return scalar(span[0]), scalar(span[1])


def resample(wide: str, lanes: int, repeats: int, threads: int, backward: bool) -> Callable[..., None]:
    One = vector(wide)

    @cuda.jit(device=True)
    def tap(axis: Axis, target: int, first: int, source: int) -> tuple[int, Vector]:
        if backward:
            low = scalar(load(_Index, axis.lows + source))
            return source, load(One, axis.weights + (int64(source) * axis.taps + (target - low)))
        return source, load(One, axis.weights + (int64(target) * axis.taps + (source - first)))

    return weighted_sum(wide, lanes, repeats, threads, _sources, tap)
