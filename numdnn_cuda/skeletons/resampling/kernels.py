"""The resampling skeleton. It gathers, so nothing is added atomically, and memory bounds the speed.

A thread makes one vector of one pixel in each of `repeats` images or planes, which share the pixel's taps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from ...language import Pointer, Registers, load, registers, store, unroll, vector, zeros
from .geometry import Grids


def pixel_access(wide: str, lanes: int, repeats: int) -> tuple[Callable[..., Any], ...]:
    """Makes `locate`, `read` and `write`."""
    V = vector(wide, lanes)

    @cuda.jit(device=True)
    def locate(item: int, g: Grids) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """An item's pixel, and its share: its offsets in the source and the target, and how many repeats there are."""
        pixel, column = divmod(item, g.vectors)
        row, w = divmod(pixel, g.target[2])
        plane, h = divmod(row, g.target[1])
        batch, d = divmod(plane, g.target[0])
        outer = int64(batch) * repeats
        start = int64(item) * lanes + (outer - batch) * g.target_step
        return (d, h, w), (outer * g.source_step + column * lanes, start, int32(min(g.outer - outer, repeats)))

    @cuda.jit(device=True)
    def read(held: Registers, source: Pointer, g: Grids, share: Any, d: int, h: int, w: int, inside: bool) -> None:
        first = source + (share[0] + ((int64(d) * g.source[1] + h) * g.source[2] + w) * (g.vectors.value * lanes))
        for r in unroll(repeats):
            held[r] = load(V, first + r * g.source_step, inside & (r < share[2]))

    @cuda.jit(device=True)
    def write(held: Registers, target: Pointer, g: Grids, share: Any) -> None:
        for r in unroll(repeats):
            store(target + (share[1] + r * g.target_step), held[r], r < share[2])

    return locate, read, write


def weighted_sum(wide: str, lanes: int, repeats: int, threads: int, taps: Any, tap: Any) -> Callable[..., None]:
    """`taps(axis, position)` is a range, and `tap(axis, position, first, number)` a source and its weight."""
    Sums, (locate, read, write) = registers(vector(wide, lanes), repeats), pixel_access(wide, lanes, repeats)

    @cuda.jit
    def kernel(source: Pointer, target: Pointer, g: Grids, axes: Any) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if item >= g.items:
            return
        ((d, h, w), share), sums, held = locate(item, g), zeros(Sums), zeros(Sums)
        deep, high, broad = taps(axes[0], d), taps(axes[1], h), taps(axes[2], w)
        for i in range(deep[0], deep[1]):
            plane, of_plane = tap(axes[0], d, deep[0], i)
            for j in range(high[0], high[1]):
                row, of_row = tap(axes[1], h, high[0], j)
                for k in range(broad[0], broad[1]):
                    column, of_column = tap(axes[2], w, broad[0], k)
                    read(held, source, g, share, plane, row, column, True)
                    for r in unroll(repeats):
                        sums[r] += held[r] * (of_plane * of_row * of_column)
        write(sums, target, g, share)

    return kernel
