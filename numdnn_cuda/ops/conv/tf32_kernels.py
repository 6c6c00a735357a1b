"""Convolution of float32 and its weight gradient on Hopper's ring, in TF32 or in three TF32 products.

A stage is half as deep as one of halves. The tensor cores bound a deep product, shared memory a weight gradient in
TF32, and memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int32, int64

from ...arguments import Divisor
from ...language import ACCUMULATOR, WARP, Pointer, join, registers, store, unroll, zeros
from ...language.chaining import afresh
from ...language.hopper import WARPGROUP, await_stores, prefetch_map, thread_afresh
from ...skeletons.contraction.duet_kernels import close_turns, my_group, open_turns
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import TF32_DEPTH as DEPTH
from ...skeletons.contraction.geometry import Correlation, Pixels, Sliding
from ...skeletons.contraction.pipeline_kernels import (
    Taps,
    corner_of,
    first_row,
    load_pixels,
    no_errand,
    offsets_of,
    pipeline,
    window_producer,
)
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.epilogue.geometry import Epilogue
from ...tensor_map import PANEL
from .tf32_ending_kernels import finisher
from .tf32_geometry import Block, Factors, Result
from .tf32_mending_kernels import mender
from .tf32_product_kernels import SQUARE, prepared


@cuda.jit(device=True)
def _prefetch_maps(first: Pointer, second: Pointer) -> None:
    if cuda.threadIdx.x == WARP:
        prefetch_map(first)
        prefetch_map(second)


def convolve(b: Block, formula: str) -> Callable[..., None]:
    """In TF32, to which the copy engine rounds. Rows are output pixels and columns are filters."""
    tile, groups, in_turns, blocks = b.tile, b.groups, b.in_turns, b.columns // BLOCK
    players, slabs = (2, tile.rows // PANEL) if in_turns else (1, 1)
    Totals, finish = registers(ACCUMULATOR, slabs * blocks), finisher(b, formula)
    product = pipeline("float32", tile, False, False, no_errand, DEPTH, in_turns)
    produce = window_producer(product.ring, tile, False, DEPTH)

    @cuda.jit(device=True)
    def skip(turn: Turn, steps: int) -> Turn:
        return Turn((turn.stage + steps) % tile.stages, turn.parity ^ (turn.stage + steps) // tile.stages & 1)

    @cuda.jit
    def kernel(
        x: Pixels, weight: Pointer, taps: Taps, y: Result, g: Sliding, tiles: int, across: Divisor, e: Epilogue
    ) -> None:
        group, steps = my_group(), g.taps * g.panels
        _prefetch_maps(x.layout, weight)
        product.open()
        if group == groups:
            if cuda.threadIdx.x == groups * WARPGROUP:
                produce(x, weight, taps, g, tiles, across)
            return

        turn, index = skip(Turn(0, 0), group % players * steps), cuda.blockIdx.x + group % players * cuda.gridDim.x
        if in_turns:
            open_turns(group)
        while index < tiles:  # A range would count its rounds in one more register.
            totals = zeros(Totals)
            turn = product.drain(totals, turn, steps, None)
            (down, aside), thread = divmod(index, across), thread_afresh()
            pixel = down * tile.rows + first_row(thread % WARPGROUP if in_turns else thread)
            for slab in unroll(slabs):
                finish(totals, slab * blocks, y, g, pixel + slab * PANEL, aside * tile.columns + thread % 4 * 2, e)
            turn, index = skip(turn, steps) if in_turns else turn, index + players * cuda.gridDim.x
        if in_turns and index - cuda.gridDim.x < tiles:
            close_turns(group, group)
        await_stores()

    return kernel


def convolve_split(b: Block, formula: str) -> Callable[..., None]:
    """The same with float32's accuracy."""
    tile, groups, product, finish, mend = b.tile, b.groups, prepared(b, False), finisher(b, formula), mender(b, 8)
    Totals, produce = registers(ACCUMULATOR, b.columns // BLOCK), window_producer(product.ring, tile, False, DEPTH)

    @cuda.jit
    def kernel(
        x: Pixels, weight: Pointer, taps: Taps, y: Result, g: Sliding, tiles: int, across: Divisor, e: Epilogue,
        factors: Factors,
    ) -> None:  # fmt: skip
        turn, steps = Turn(0, 0), g.taps * g.panels
        _prefetch_maps(x.layout, weight)
        product.open()
        if my_group() == groups:
            if cuda.threadIdx.x < tile.threads - WARP:
                for _ in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
                    turn = product.prepare(turn, steps)
            elif cuda.threadIdx.x == tile.threads - WARP:
                produce(x, weight, taps, g, tiles, across)
            return

        for index in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            totals = zeros(Totals)
            turn = product.drain(totals, turn, steps)
            (down, aside), thread = divmod(index, across), thread_afresh()
            pixel, channel = down * tile.rows + first_row(thread), aside * tile.columns + thread % 4 * 2
            mend(totals, factors, pixel, channel, (0, factors.left.columns.length))
            finish(totals, 0, y, g, pixel, channel, e)
        await_stores()

    return kernel


@cuda.jit(device=True)
def _share_of(c: Correlation) -> tuple[int, int, int, tuple[int, int]]:
    """A block's part, the row and the column of its tile, and its pixels. They are found anew, to spare registers."""
    rest, column = divmod(afresh(cuda.blockIdx.x), c.across)
    part, row = divmod(rest, c.down)
    return part, row, column, (part * c.span, part * c.span + min(c.span, c.pixels - part * c.span))


def correlate(b: Block) -> Callable[..., None]:
    """The weight gradient. Each panel of rows is 32 channels under one tap, and columns are filters.

    The depth is the output pixels. A block takes `span` of them for one tile, and writes its own
    `(filters, taps, channels)` part.
    """
    tile, groups, blocks, panels = b.tile, b.groups, b.columns // BLOCK, b.rows // DEPTH
    Totals, Features = registers(ACCUMULATOR, blocks), registers(int32, panels, 4)
    product, mend = prepared(b, True), mender(b, 1)

    @cuda.jit(device=True)
    def produce(dy: Pixels, x: Pixels, g: Sliding, first: int, column: int, start: int, end: int) -> None:
        turn, features = Turn(0, 0), zeros(Features)
        for panel in unroll(panels):  # One thread issues every copy, so nothing slow may be left in its loop.
            feature = min(first + panel, g.taps * g.panels - 1)
            features[panel, 0] = feature % g.panels * DEPTH
            features[panel, 1], features[panel, 2], features[panel, 3] = offsets_of(g, feature // g.panels)
        for pixel in range(start, end, DEPTH):
            output, window = corner_of(dy, g, pixel), corner_of(x, g, pixel)
            stage, full = product.ring.claim(turn)
            for panel in unroll(tile.columns // DEPTH):
                load_pixels(stage + (panels + panel) * SQUARE, full, dy, output, column + panel * DEPTH, (0, 0, 0))
            for panel in unroll(panels):
                offsets = features[panel, 1], features[panel, 2], features[panel, 3]
                load_pixels(stage + panel * SQUARE, full, x, window, features[panel, 0], offsets)
            turn = product.ring.advance(turn)

    @cuda.jit
    def kernel(dy: Pixels, x: Pixels, parts: Pointer, g: Sliding, c: Correlation, factors: Factors) -> None:
        _, down, aside, (start, end) = _share_of(c)
        steps = (end - start + DEPTH - 1) // DEPTH
        _prefetch_maps(dy.layout, x.layout)
        product.open()
        if my_group() == groups:
            if cuda.threadIdx.x < tile.threads - WARP:
                product.prepare(Turn(0, 0), steps)
            elif cuda.threadIdx.x == tile.threads - WARP:
                produce(dy, x, g, down * panels, aside * tile.columns, start, end)
            return

        totals = zeros(Totals)
        product.drain(totals, Turn(0, 0), steps)
        (part, down, aside, span), thread = _share_of(c), thread_afresh()
        row, column = down * tile.rows + thread // 4 * 2, aside * tile.columns + thread % 4 * 2
        tap, channel = row // (g.panels * DEPTH), row % (g.panels * DEPTH)
        if (tap < g.taps) & (channel < c.channels):
            feature, step = tap * c.channels + channel, g.taps * c.channels
            mend(totals, factors, feature, column, span)
            first = parts + ((int64(part) * c.filters + column) * step + feature)
            for k in unroll(4 * blocks):
                lane, ahead = k // 2 % 2 * 4 + k % 2, k // 2 * 8 + k % 2
                pair = join(totals[k // 4][lane], totals[k // 4][lane + 2])
                store(first + int64(ahead) * step, pair, column + ahead < c.filters)

    return kernel
