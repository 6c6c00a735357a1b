"""Padding and its gradient, on the resampling skeleton. The mode is a few run-time numbers, so all share a kernel."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from numdnn.backend.problems.pad import Border

from ...language import Pointer, Vector, fill, registers, unroll, vector, where, within, zeros
from ...skeletons.resampling.geometry import Grids
from ...skeletons.resampling.kernels import pixel_access, weighted_sum

_source, _copies, _copy = (cuda.jit(device=True)(method) for method in (Border.source, Border.copies, Border.copy))


def pad(wide: str, lanes: int, repeats: int, threads: int) -> Callable[..., None]:
    Held, (locate, read, write) = registers(vector(wide, lanes), repeats), pixel_access(wide, lanes, repeats)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, g: Grids, borders: tuple[Border, ...], value: float) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if item >= g.items:
            return
        (pixel, share), held = locate(item, g), zeros(Held)
        d, h, w = _source(borders[0], pixel[0]), _source(borders[1], pixel[1]), _source(borders[2], pixel[2])
        inside = within(d, g.source[0]) & within(h, g.source[1]) & within(w, g.source[2])
        read(held, x, g, share, d, h, w, inside)
        for r in unroll(repeats):
            held[r] = where(inside, held[r], value)
        write(held, y, g, share)

    return kernel


def pad_backward(wide: str, lanes: int, repeats: int, threads: int) -> Callable[..., None]:
    One = vector(wide)

    @cuda.jit(device=True)
    def tap(border: Border, position: int, first: int, number: int) -> tuple[int, Vector]:
        return _copy(border, position, number), fill(One, 1)

    return weighted_sum(wide, lanes, repeats, threads, _copies, tap)
