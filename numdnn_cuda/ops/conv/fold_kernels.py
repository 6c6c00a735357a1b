"""The copy that gives a convolution with very few channels whole vectors of them. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import Pointer, gather, load, registers, store, unroll, vector, within, zeros
from ...skeletons.blocking import ceil_div
from .fold_geometry import Fold


def fold_rows(word: str, lanes: int, planes: int, rows: int, channels: int, threads: int) -> Callable[..., None]:
    """A thread gathers one pixel of the copy: the channels of each row under the filter, then zeros."""
    One, vectors = vector(word), ceil_div(planes * rows * channels, lanes)
    Held, Run = registers(One, vectors * lanes), registers(One, lanes)

    @cuda.jit
    def kernel(x: Pointer, folded: Pointer, g: Fold) -> None:
        item, held, run = cuda.blockIdx.x * threads + cuda.threadIdx.x, zeros(Held), zeros(Run)
        if item >= g.items:
            return
        line, w = divmod(item, g.width)
        line, h = divmod(line, g.height)
        image, d = divmod(line, g.depth)
        by_image, by_channel, by_plane, by_row, by_pixel = g.steps
        column = w - g.before[2]
        for r in unroll(planes * rows):
            plane = d * g.stride[0] - g.before[0] + r // rows * g.dilation[0]
            row = h * g.stride[1] - g.before[1] + r % rows * g.dilation[1]
            inside = within(plane, g.extent[0]) & within(row, g.extent[1]) & within(column, g.extent[2])
            pixel = x + (image * by_image + plane * by_plane + row * by_row + column * by_pixel)
            for c in unroll(channels):
                held[r * channels + c] = load(One, pixel + c * by_channel, inside)
        for index in unroll(vectors):
            for lane in unroll(lanes):
                run[lane] = held[index * lanes + lane]
            store(folded + (int64(item) * vectors + index) * lanes, gather(run))

    return kernel
