"""Convolution and its weight gradient on Hopper: the copy engine gathers windows, and `wgmma` multiplies them.

Only the tile is compiled in. The tensor cores bound a deep product, L2 a narrow one, and memory a
shallow one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int32, int64

from ...arguments import Divisor
from ...language import WARP, Pointer, join, recast, registers, store, unroll, vector, zeros
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    commit_stores,
    expect,
    init_barrier,
    prefetch_map,
    store_rows,
    store_windows,
    thread_afresh,
)
from ...language.tensor_cores import ACCUMULATOR
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.definition_kernels import Output, mender, output_at
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Correlation, Pixels, Sliding, Tally, Tile
from ...skeletons.contraction.panel_kernels import Exit, depositor
from ...skeletons.contraction.pipeline_geometry import HalfLayout
from ...skeletons.contraction.pipeline_kernels import (
    SQUARE,
    Taps,
    corner_of,
    first_column,
    first_row,
    load_pixels,
    no_errand,
    pipeline,
    window_producer,
)
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...skeletons.sweep.geometry import ceil_div
from ...tensor_map import PANEL
from .tally_kernels import tallier


class _Errand(NamedTuple):
    """To copy a warpgroup's share of the residual, if it is `present`, into its `outgoing` panels."""

    residual: Pixels
    present: bool
    g: Sliding
    outgoing: Pointer
    arrived: Pointer
    pixel: int
    column: int


@cuda.jit(device=True)
def _output(g: Definition, corner: tuple[int, int], lane: int) -> Output:
    """Of an accumulator whose first column, and whose warpgroup's first pixel, are `corner`."""
    pixel = corner[1] + first_row(cuda.threadIdx.x % WARPGROUP) + lane // 2 % 2 * 8
    return output_at(g, pixel, corner[0] + first_column() + lane // 4 * 8 + lane % 2)


def convolve(
    dtype: str, tile: Tile, filters_transposed: bool, formula: str, bundled: bool, tallied: bool
) -> Callable[..., None]:
    """Rows are output pixels and columns are filters. A block stays resident, and takes tile after tile.

    Each warpgroup's results leave through panels of its own, into which the residual is copied first.
    With `filters_transposed` the weights are read with the output channel innermost, as an input
    gradient finds them. A `bundled` weight is padded with zeros, so its sums are mended. Results that are
    `tallied` for a batch norm have at most a bias, and are summed while they leave.
    """
    groups, panels, blocks = tile.rows // PANEL, tile.columns // PANEL, tile.columns // BLOCK
    Totals, Pair, end = registers(ACCUMULATOR, blocks), vector("float32", 2), hook(dtype, 1, 1, formula, not tallied)
    layout, rounds = HalfLayout.of(tile), ceil_div(tile.columns, WARPGROUP)
    Pairs = registers(Pair, rounds)
    mended, tally = mender(ACCUMULATOR.lanes, _output if bundled else None), tallier(tile, tallied)
    is_full = not tallied  # It may have scales and a residual.
    deposit = depositor(end, tile.columns, 1, is_full)

    @cuda.jit(device=True)
    def fetch_residual(e: _Errand) -> None:
        if e.present:
            await_stores()
            expect(e.arrived, 2 * panels * SQUARE)
            at = corner_of(e.residual, e.g, e.pixel)
            for panel in unroll(panels):
                load_pixels(e.outgoing + panel * SQUARE, e.arrived, e.residual, at, e.column + panel * PANEL, (0, 0))

    product = pipeline(dtype, tile, False, filters_transposed, fetch_residual)
    produce = window_producer(product.ring, tile, filters_transposed)

    @cuda.jit(device=True)
    def send(outgoing: Pointer, y: Pixels, g: Sliding, pixel: int, column: int) -> None:
        at = corner_of(y, g, pixel)
        for panel in unroll(panels):
            if y.flat:
                store_rows(outgoing + panel * SQUARE, y.layout, column + panel * PANEL, pixel)
            else:
                store_windows(outgoing + panel * SQUARE, y.layout, column + panel * PANEL, at.w, at.h, at.image)
        commit_stores()

    @cuda.jit
    def kernel(
        x: Pixels,
        weight: Pointer,
        taps: Taps,
        y: Pixels,
        residual: Pixels,
        g: Sliding,
        tiles: int,
        across: Divisor,
        filters: int,
        definition: Definition,
        epilogue: Epilogue,
        plain: bool,
        t: Tally,
    ) -> None:
        """A `plain` result has no epilogue."""
        group, thread = cuda.threadIdx.x // WARPGROUP, cuda.threadIdx.x % WARPGROUP
        shared = cuda.shared.array(0, dtype)
        outgoing = shared + layout.outgoing + group * panels * SQUARE
        table = recast("float32", shared + layout.factors) + 2 * group * tile.columns
        arrived = recast("int64", shared + layout.arrived) + group
        if cuda.threadIdx.x == WARP:  # In group 0, beside the warp that opens the ring.
            for other in unroll(groups):
                init_barrier(arrived + other, 1)
            prefetch_map(x.layout)
            prefetch_map(weight)
            prefetch_map(y.layout)
        product.open()
        if group == groups:
            if thread == 0:
                produce(x, weight, taps, g, tiles, across)
            return

        turn, parity, has_residual, factors = Turn(0, 0), 0, bool(epilogue.residual) & is_full, zeros(Pairs)
        sums, index = tally.start(), cuda.blockIdx.x
        while index < tiles:  # A range would count its rounds in one more register.
            down, aside = divmod(index, across)
            pixel, column, totals = down * tile.rows + group * PANEL, aside * tile.columns, zeros(Totals)
            for k in unroll(rounds):
                scale, bias = end.factors(
                    epilogue, min(column + k * WARPGROUP + thread_afresh() % WARPGROUP, filters - 1)
                )
                factors[k] = join(scale, bias)
            errand = _Errand(residual, has_residual, g, outgoing, arrived, pixel, column)
            turn = product.drain(totals, turn, g.size[0] * g.size[1] * g.panels, errand)
            for block in unroll(blocks):
                totals[block] = mended(totals[block], definition, (column + block * BLOCK, pixel), True)

            for k in unroll(rounds):
                mine = k * WARPGROUP + thread_afresh() % WARPGROUP
                if mine < tile.columns:
                    store(table + mine, factors[k][0])
                    store(table + tile.columns + mine, factors[k][1])
            parity = deposit(Exit(outgoing, table, arrived), parity, totals, epilogue, has_residual, plain)
            if thread == 0:
                send(outgoing, y, g, pixel, column)
            sums = tally.include(sums, outgoing, t, down, column)
            index += cuda.gridDim.x
        if thread == 0:
            await_stores()

    return kernel


def correlate(dtype: str, tile: Tile) -> Callable[..., None]:
    """The weight gradient. Rows are filters, and each panel of columns is 64 channels under one tap.

    The depth is the output pixels. A block takes `span` of them for one tile, and writes its own
    `(filters, taps, channels)` part.
    """
    groups, panels, blocks = tile.rows // PANEL, tile.columns // PANEL, tile.columns // BLOCK
    Totals, Features = registers(ACCUMULATOR, blocks), registers(int32, panels, 3)
    product = pipeline(dtype, tile, True, True, no_errand)

    @cuda.jit(device=True)
    def produce(dy: Pixels, x: Pixels, g: Sliding, row: int, first: int, start: int, end: int) -> None:
        turn, features, last = Turn(0, 0), zeros(Features), g.size[0] * g.size[1] * g.panels - 1
        skipped = divmod(row, g.filters)[0] * g.panels  # The panels of the groups before.
        for panel in unroll(panels):  # One thread issues every copy, so nothing slow may be left in its loop.
            feature = min(first + panel, last)
            tap, features[panel, 0] = feature // g.panels, (skipped + feature % g.panels) * PANEL
            features[panel, 1], features[panel, 2] = tap // g.size[1] * g.dilation[0], tap % g.size[1] * g.dilation[1]
        for pixel in range(start, end, PANEL):
            output, window = corner_of(dy, g, pixel), corner_of(x, g, pixel)
            stage, full = product.ring.claim(turn)
            for group in unroll(groups):
                load_pixels(stage + group * SQUARE, full, dy, output, row + group * PANEL, (0, 0))
            for panel in unroll(panels):
                offsets = features[panel, 1], features[panel, 2]
                load_pixels(stage + (groups + panel) * SQUARE, full, x, window, features[panel, 0], offsets)
            turn = product.ring.advance(turn)

    @cuda.jit
    def kernel(dy: Pixels, x: Pixels, parts: Pointer, g: Sliding, c: Correlation) -> None:
        taps = g.size[0] * g.size[1]
        rest, column = divmod(cuda.blockIdx.x, c.across)
        part, row = divmod(rest, c.down)
        start = part * c.span
        end = start + min(c.span, c.pixels - start)
        if cuda.threadIdx.x == WARP:
            prefetch_map(dy.layout)
            prefetch_map(x.layout)
        product.open()
        if cuda.threadIdx.x >= groups * WARPGROUP:
            if cuda.threadIdx.x == groups * WARPGROUP:
                produce(dy, x, g, row * tile.rows, column * panels, start, end)
            return

        totals = zeros(Totals)
        product.drain(totals, Turn(0, 0), (end - start + PANEL - 1) // PANEL, None)
        top = row * tile.rows + first_row(cuda.threadIdx.x)
        for panel in unroll(panels):
            feature = column * panels + panel
            tap, left = feature // g.panels, feature % g.panels * PANEL + first_column()
            for half in unroll(2):
                k = top + half * 8
                line = parts + (((int64(part) * c.filters + k) * taps + tap) * c.channels + left)
                room = c.channels - left if (k < c.filters) & (tap < taps) else 0
                for run in unroll(PANEL // 8):
                    values, lane = totals[panel * 4 + run // 2], run % 2 * 4 + half * 2
                    store(line + run * 8, join(values[lane], values[lane + 1]), run * 8 < room)

    return kernel
