"""Pooling with a small square window, and its gradients, on the patch skeleton. Memory bounds the speed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...language import Pointer, Registers, Vector, fill, lane_max, registers, scalar, unroll, vector, where, zeros
from ...language import maximum as larger
from ...skeletons.sweep.kernels import share_of
from ...skeletons.window.geometry import Patch, Patches
from ...skeletons.window.kernels import Spot, fetcher, locator, mover, putter, walker, writer


def maximum(dtype: str, patch: Patch, threads: int, with_taps: bool) -> Callable[..., None]:
    """`with_taps` also stores the tap of each maximum, in a byte."""
    V = vector(accumulator_dtype(dtype), patch.lanes)
    read, moved = fetcher(patch, V), mover(patch)
    Best, Chosen = (registers(item, patch.rows, patch.columns) for item in (V, vector("int32", patch.lanes)))

    @cuda.jit(device=True)
    def fetch(x: Pointer, spot: Spot) -> Vector:
        return where(spot.inside, read(x, spot), -math.inf)

    @cuda.jit(device=True)
    def meet(state: tuple[Registers, Registers], pixel: Vector, p: int, q: int, r: int, s: int) -> None:
        best, chosen = state
        if with_taps:
            chosen[p, q] = where(pixel > best[p, q], r * patch.size + s, chosen[p, q])
        best[p, q] = larger(best[p, q], pixel)

    @cuda.jit(device=True)
    def find_nan(x: Pointer, g: Patches, corner: Spot, chosen: Registers) -> None:
        """The last NaN wins. That is rare enough for a small, slow second look."""
        for r in range(patch.size):
            for s in range(patch.size):
                for p in unroll(patch.rows):
                    for q in unroll(patch.columns):
                        pixel = read(x, moved(corner, g.source, p * patch.stride + r, q * patch.stride + s))
                        chosen[p, q] = where(pixel != pixel, r * patch.size + s, chosen[p, q])

    locate, walk, write = locator(patch), walker(patch, fetch, meet), writer(patch, putter(patch))

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, taps: Pointer, g: Patches) -> None:
        share, best, chosen = share_of(g.sweep, threads, patch.lanes), zeros(Best), zeros(Chosen)
        for item in range(share.first, share.end, share.step):
            source, target = locate(g, item, share.channel)
            for p in unroll(patch.rows):
                for q in unroll(patch.columns):
                    r, s = max(-source.row - p * patch.stride, 0), max(-source.column - q * patch.stride, 0)
                    best[p, q], chosen[p, q] = -math.inf, r * patch.size + s
            walk(x, g.source, source, (best, chosen))
            write(y, g.target, target, best)
            if with_taps:
                overall = best[0, 0]
                for index in unroll(patch.rows * patch.columns):
                    overall = larger(overall, best[index // patch.columns, index % patch.columns])
                if scalar(lane_max(overall) != lane_max(overall)):
                    find_nan(x, g, source, chosen)
                write(taps, g.target, target, chosen)

    return kernel


def _counter(patch: Patch) -> Callable[..., int]:
    @cuda.jit(device=True)
    def count(bounds: tuple[int, int], output: int) -> int:
        """The taps that count on one axis. `bounds` are the first and the end of them, from the padding's start."""
        start = output * patch.stride
        return min(start + patch.size, bounds[1]) - max(start, bounds[0])

    return count


def _summer(dtype: str, patch: Patch, threads: int, fetch: Any, meet: Any, scale: Any) -> Callable[..., None]:
    """Makes a kernel that sums what `meet` adds, and stores `scale(total, extra, row, column)`."""
    V = vector(accumulator_dtype(dtype), patch.lanes)
    Totals = registers(V, patch.rows, patch.columns)
    locate, walk, write = locator(patch), walker(patch, fetch, meet), writer(patch, putter(patch))

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, g: Patches, extra: Any) -> None:
        share = share_of(g.sweep, threads, patch.lanes)
        for item in range(share.first, share.end, share.step):
            source, target = locate(g, item, share.channel)
            totals = zeros(Totals)
            walk((x, extra), g.source, source, totals)
            for p in unroll(patch.rows):
                for q in unroll(patch.columns):
                    totals[p, q] = scale(totals[p, q], extra, target.row + p, target.column + q)
            write(y, g.target, target, totals)

    return kernel


@cuda.jit(device=True)
def _add(totals: Registers, pixel: Vector, p: int, q: int, r: int, s: int) -> None:
    totals[p, q] += pixel


@cuda.jit(device=True)
def _unscaled(total: Vector, extra: Any, row: int, column: int) -> Vector:
    return total


def _divider(dtype: str, patch: Patch) -> Callable[..., Vector]:
    One, count = vector(accumulator_dtype(dtype)), _counter(patch)

    @cuda.jit(device=True)
    def divide(total: Vector, bounds: Any, row: int, column: int) -> Vector:
        """One division for all the lanes, and a correction that makes each quotient the nearest."""
        divisor = fill(One, max(count(bounds[0], row) * count(bounds[1], column), 1))
        inverse = 1.0 / divisor
        quotient = total * inverse
        corrected = quotient + (total - quotient * divisor) * inverse
        return where(corrected == corrected, corrected, quotient)

    return divide


def average(dtype: str, patch: Patch, threads: int) -> Callable[..., None]:
    read = fetcher(patch, vector(accumulator_dtype(dtype), patch.lanes))
    return _summer(
        dtype,
        patch,
        threads,
        cuda.jit(lambda sources, spot: read(sources[0], spot), device=True),
        _add,
        _divider(dtype, patch),
    )


def average_backward(dtype: str, patch: Patch, threads: int) -> Callable[..., None]:
    read, divide = fetcher(patch, vector(accumulator_dtype(dtype), patch.lanes)), _divider(dtype, patch)

    @cuda.jit(device=True)
    def fetch(sources: Any, spot: Spot) -> Vector:
        dy, bounds = sources
        return divide(read(dy, spot), bounds, spot.row, spot.column)

    return _summer(dtype, patch, threads, fetch, _add, _unscaled)


def maximum_backward(dtype: str, patch: Patch, threads: int) -> Callable[..., None]:
    read, read_taps = (fetcher(patch, vector(kind, patch.lanes)) for kind in (accumulator_dtype(dtype), "int32"))

    @cuda.jit(device=True)
    def fetch(sources: Any, spot: Spot) -> tuple[Vector, Vector]:
        dy, taps = sources
        return read(dy, spot), read_taps(taps, spot)

    @cuda.jit(device=True)
    def meet(totals: Registers, pixel: tuple[Vector, Vector], p: int, q: int, r: int, s: int) -> None:
        slope, chosen = pixel
        totals[p, q] = where(chosen == r * patch.size + s, totals[p, q] + slope, totals[p, q])

    return _summer(dtype, patch, threads, fetch, meet, _unscaled)
