"""A convolution's weight gradient on Hopper. The depth of its product is the output pixels."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int32, int64

from ...language import ACCUMULATOR, WARP, Pointer, registers, unroll, zeros
from ...language.hopper import elected, prefetch_map
from ...language.tuples import digits_of
from ...skeletons.contraction.duet_kernels import my_group
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Correlation, Pixels, Sliding, Tile
from ...skeletons.contraction.panel_kernels import store_sums
from ...skeletons.contraction.pipeline_kernels import (
    SQUARE,
    corner_of,
    load_pixels,
    no_errand,
    offsets_of,
    pipeline,
)
from ...skeletons.contraction.ring_kernels import Turn
from ...tensor_map import PANEL


def correlate(dtype: str, tile: Tile, run: int) -> Callable[..., None]:
    """Rows are filters, and each panel of columns is `run` channels under one tap.

    A block takes some of the pixels for one tile, and writes its own `(filters, taps, channels)` part.
    """
    groups, panels, blocks = tile.rows // PANEL, tile.columns // run, run // BLOCK
    Totals, Features = registers(ACCUMULATOR, panels * blocks), registers(int32, panels, 4)
    product = pipeline(dtype, tile, True, True, no_errand, run=run)

    @cuda.jit(device=True)
    def produce(dy: Pixels, x: Pixels, g: Sliding, row: int, first: int, start: int, end: int) -> None:
        turn, features = Turn(0, 0), zeros(Features)
        skipped = divmod(row, g.filters)[0] * g.panels  # The panels of the groups before.
        for panel in unroll(panels):  # One thread issues every copy, so nothing slow may be left in its loop.
            feature = min(first + panel, g.taps * g.panels - 1)
            features[panel, 0] = (skipped + feature % g.panels) * run
            features[panel, 1], features[panel, 2], features[panel, 3] = offsets_of(g, feature // g.panels)
        for pixel in range(start, end, PANEL):
            output, window = corner_of(dy, g, pixel), corner_of(x, g, pixel)
            stage, full = product.ring.claim(turn)
            for group in unroll(groups):
                load_pixels(stage + group * SQUARE, full, dy, output, row + group * PANEL, (0, 0, 0))
            for panel in unroll(panels):
                offsets = features[panel, 1], features[panel, 2], features[panel, 3]
                load_pixels(stage + (tile.rows + panel * run) * PANEL, full, x, window, features[panel, 0], offsets)
            turn = product.ring.advance(turn)

    @cuda.jit
    def kernel(dy: Pixels, x: Pixels, parts: Pointer, g: Sliding, c: Correlation) -> None:
        column, row, part = digits_of(cuda.blockIdx.x, (c.across, c.down))
        start, length = part * c.span, min(c.span, c.pixels - part * c.span)
        if cuda.threadIdx.x == WARP:
            prefetch_map(dy.layout)
            prefetch_map(x.layout)
        product.open()
        if my_group() == groups:
            if elected():
                produce(dy, x, g, row * tile.rows, column * panels, start, start + length)
            return

        totals = zeros(Totals)
        product.drain(totals, Turn(0, 0), (length + PANEL - 1) // PANEL, None)
        top = row * tile.rows + cuda.threadIdx.x // WARP * BLOCK
        for panel in unroll(panels):
            tap, left = (column * panels + panel) // g.panels, (column * panels + panel) % g.panels * run
            corner = parts + (((int64(part) * c.filters + top) * g.taps + tap) * c.channels + left)
            rows = c.filters - top if tap < g.taps else 0
            for block in unroll(blocks):
                sums, room = totals[panel * blocks + block], c.channels - left - block * BLOCK
                store_sums(corner + block * BLOCK, g.taps * c.channels, sums, rows, room)

    return kernel
