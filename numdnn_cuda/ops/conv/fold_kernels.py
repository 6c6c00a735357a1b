"""The copy that gives a convolution with very few channels whole vectors of them. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import Pointer, gather, load, registers, store, unroll, vector, within, zeros
from ...skeletons.contraction.geometry import Fold
from ...skeletons.sweep.geometry import ceil_div


def fold_rows(word: str, lanes: int, rows: int, channels: int, threads: int) -> Callable[..., None]:
    """A thread gathers one pixel of the copy: `channels` from each of `rows` rows, then zeros to fill its vectors."""
    One, vectors = vector(word), ceil_div(rows * channels, lanes)
    Held, Run = registers(One, vectors * lanes), registers(One, lanes)

    @cuda.jit
    def kernel(x: Pointer, folded: Pointer, g: Fold) -> None:
        item, held, run = cuda.blockIdx.x * threads + cuda.threadIdx.x, zeros(Held), zeros(Run)
        if item >= g.items:
            return
        line, w = divmod(item, g.width)
        image, h = divmod(line, g.height)
        by_image, by_channel, by_row, by_pixel = g.steps
        column = w - g.before[1]
        for r in unroll(rows):
            row = h * g.stride - g.before[0] + r * g.dilation
            inside = within(row, g.extent[0]) & within(column, g.extent[1])
            pixel = x + (image * by_image + row * by_row + column * by_pixel)
            for c in unroll(channels):
                held[r * channels + c] = load(One, pixel + c * by_channel, inside)
        for index in unroll(vectors):
            for lane in unroll(lanes):
                run[lane] = held[index * lanes + lane]
            store(folded + (int64(item) * vectors + index) * lanes, gather(run))

    return kernel
