"""Convolution on Hopper: the copy engine gathers windows, and `wgmma` multiplies them.

Only the tile is compiled in. The tensor cores bound a deep product, the traffic of shared memory a narrow one, and
global memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int64

from ...arguments import Divisor
from ...language import WARP, Pointer, join, load, recast, registers, store, unroll, vector, zeros
from ...language.chaining import afresh
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    commit_stores,
    elected,
    expect,
    init_barrier,
    prefetch_map,
    thread_afresh,
)
from ...language.tensor_cores import ACCUMULATOR
from ...language.tuples import digits_of, dot, picked
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.definition_kernels import Output, mender, output_at
from ...skeletons.contraction.duet_kernels import my_group
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Pixels, Sliding, Tally
from ...skeletons.contraction.panel_kernels import Exit, depositor, store_sums
from ...skeletons.contraction.pipeline_geometry import HalfLayout, run_across
from ...skeletons.contraction.pipeline_kernels import (
    Corner,
    Job,
    Pipeline,
    Taps,
    corner_of,
    first_column,
    first_row,
    load_pixels,
    no_errand,
    pipeline,
    store_pixels,
    window_filler,
)
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...tensor_map import PANEL
from .patch_kernels import load_patch, over_patches, patch_of, store_patch
from .tally_kernels import tallier
from .wgmma_geometry import ADDED_EACH, ADDING_THREADS, MOST_PARTS, Addition, Form, Phase, Shares


class _Errand(NamedTuple):
    """To copy a warpgroup's share of the residual, if it is `present`, into its `outgoing` panels."""

    phases: tuple[Phase, ...]
    present: bool
    outgoing: Pointer
    arrived: Pointer
    pixel: int
    column: int


@cuda.jit(device=True)
def _output(g: Definition, corner: tuple[int, int], lane: int) -> Output:
    """Of an accumulator whose first column, and whose warpgroup's first pixel, are `corner`."""
    pixel = corner[1] + first_row(cuda.threadIdx.x % WARPGROUP) + lane // 2 % 2 * 8
    return output_at(g, pixel, corner[0] + first_column() + lane // 4 * 8 + lane % 2)


@cuda.jit(device=True)
def _load_own(panel: Pointer, full: Pointer, pixels: Pixels, at: Corner, channel: int) -> None:
    load_pixels(panel, full, pixels, at, channel, (0, 0, 0))


def _product(
    dtype: str, form: Form, transposed: bool, meanwhile: Callable[..., None]
) -> tuple[Pipeline, Callable[..., Turn]]:
    """Also the function that fills its stages for one Job."""
    if form.patched:
        return over_patches(dtype, form, transposed, meanwhile)
    product = pipeline(dtype, form.tile, False, transposed, meanwhile, form.depth, run=run_across(form.tile.columns))
    return product, window_filler(product.ring, form.tile, transposed, form.depth)


def _phase_finder(last: int) -> Callable[..., Phase]:
    """Makes the function that gives a block its phase. It is asked at each use, so that holds no registers."""
    if last == 0:
        return cuda.jit(lambda phases: phases[0], device=True)
    earlier, place = _phase_finder(last - 1), (last,)

    @cuda.jit(device=True)
    def my_phase(phases: tuple[Phase, ...]) -> Phase:
        phase, other = picked(phases, place)[0], earlier(phases)
        return phase if afresh(cuda.blockIdx.x) >= phase.first else other

    return my_phase


def convolve(
    dtype: str, form: Form, filters_transposed: bool, formula: str, bundled: bool, tallied: bool, count: int
) -> Callable[..., None]:
    """Rows are output pixels and columns are filters. A block stays resident, and takes tile after tile of its phase.

    Each warpgroup's results leave through panels of its own, into which the residual is copied first.
    With `filters_transposed` the weights are read with the output channel innermost, as an input
    gradient finds them. A `bundled` weight is padded with zeros, so its sums are mended. Results that are
    `tallied` for a batch norm have at most a bias, and are summed while they leave.
    """
    tile, run, my_phase = form.tile, run_across(form.tile.columns), _phase_finder(count - 1)
    groups, panels, blocks = tile.rows // PANEL, tile.columns // run, tile.columns // BLOCK
    Totals, Pair, end = registers(ACCUMULATOR, blocks), vector("float32", 2), hook(dtype, 1, 1, formula, not tallied)
    layout, rounds = HalfLayout.of(tile, form.stages), ceil_div(tile.columns, WARPGROUP)
    Pairs = registers(Pair, rounds)
    mended, tally = mender(ACCUMULATOR.lanes, _output if bundled else None), tallier(tile, tallied)
    is_full = not tallied  # It may have scales and a residual.
    deposit = depositor(end, tile.columns, 1, is_full)
    locate, bring, put = (patch_of, load_patch, store_patch) if form.patched else (corner_of, _load_own, store_pixels)

    @cuda.jit(device=True)
    def fetch_residual(e: _Errand) -> None:
        if e.present:
            await_stores()
            expect(e.arrived, 2 * PANEL * tile.columns)
            mine = my_phase(e.phases)
            at = locate(mine.residual, mine.g, e.pixel)
            for panel in unroll(panels):
                bring(e.outgoing + panel * PANEL * run, e.arrived, mine.residual, at, e.column + panel * run)

    product, fill = _product(dtype, form, filters_transposed, fetch_residual)

    @cuda.jit(device=True)
    def produce(mine: Phase, across: Divisor) -> None:
        turn = Turn(0, 0)
        for index in range(cuda.blockIdx.x - mine.first, mine.tiles, mine.blocks):
            row, column = divmod(index, across)
            turn = fill(
                turn, mine.x, mine.weight, mine.taps, mine.g, Job(row, column, 0, mine.g.panels, index >= mine.settled)
            )

    @cuda.jit(device=True)
    def send(outgoing: Pointer, mine: Phase, pixel: int, column: int) -> None:
        at = locate(mine.y, mine.g, pixel)
        for panel in unroll(panels):
            put(outgoing + panel * PANEL * run, mine.y, at, column + panel * run)
        commit_stores()

    @cuda.jit
    def kernel(
        phases: tuple[Phase, ...],
        across: Divisor,
        filters: int,
        definition: Definition,
        epilogue: Epilogue,
        is_bare: bool,
        t: Tally,
    ) -> None:
        """A result that `is_bare` has no epilogue."""
        group, thread = my_group(), cuda.threadIdx.x % WARPGROUP
        shared, phase = cuda.shared.array(0, dtype), my_phase(phases)
        outgoing = shared + layout.outgoing + group * PANEL * tile.columns
        table = recast("float32", shared + layout.factors) + 2 * group * tile.columns
        arrived = recast("int64", shared + layout.arrived) + group
        if cuda.threadIdx.x == WARP:  # In group 0, beside the warp that opens the ring.
            for other in unroll(groups):
                init_barrier(arrived + other, 1)
            prefetch_map(phase.x.layout)
            prefetch_map(phase.weight)
            prefetch_map(phase.y.layout)
        product.open()
        if group == groups:
            if elected():
                produce(phase, across)
            return

        turn, parity, has_residual, factors = Turn(0, 0), 0, bool(epilogue.residual) & is_full, zeros(Pairs)
        sums, index = tally.start(), cuda.blockIdx.x - phase.first
        while index < phase.tiles:  # A range would count its rounds in one more register.
            down, aside = divmod(index, across)
            pixel, column, totals = down * tile.rows + group * PANEL, aside * tile.columns, zeros(Totals)
            for k in unroll(rounds):
                scale, bias = end.factors(
                    epilogue, min(column + k * WARPGROUP + thread_afresh() % WARPGROUP, filters - 1)
                )
                factors[k] = join(scale, bias)
            errand = _Errand(phases, has_residual, outgoing, arrived, pixel, column)
            turn = product.drain(totals, turn, phase.g.taps * phase.g.panels, errand)
            for block in unroll(blocks):
                totals[block] = mended(totals[block], definition, (column + block * BLOCK, pixel), True)

            for k in unroll(rounds):
                mine = k * WARPGROUP + thread_afresh() % WARPGROUP
                if mine < tile.columns:
                    store(table + mine, factors[k][0])
                    store(table + tile.columns + mine, factors[k][1])
            parity = deposit(Exit(outgoing, table, arrived), parity, totals, epilogue, has_residual, is_bare)
            if thread == 0:
                send(outgoing, my_phase(phases), pixel, column)
            sums = tally.include(sums, outgoing, t, down, column)
            index += phase.blocks
        if thread == 0:
            await_stores()

    return kernel


def convolve_part(dtype: str, form: Form, filters_transposed: bool) -> Callable[..., None]:
    """For few tiles. A block takes some of the input channels for one, and writes a `(pixels, filters)` part."""
    tile, blocks = form.tile, form.tile.columns // BLOCK
    Totals, (product, fill) = registers(ACCUMULATOR, blocks), _product(dtype, form, filters_transposed, no_errand)

    @cuda.jit
    def kernel(x: Pixels, weight: Pointer, taps: Taps, parts: Pointer, g: Sliding, s: Shares) -> None:
        column, row, part = digits_of(cuda.blockIdx.x, (s.across, s.down))
        job = Job(row, column, part * s.span, min((part + 1) * s.span, g.panels), False)
        if cuda.threadIdx.x == WARP:
            prefetch_map(x.layout)
            prefetch_map(weight)
        product.open()
        if my_group() == tile.rows // PANEL:
            if elected():
                fill(Turn(0, 0), x, weight, taps, g, job)
            return

        totals = zeros(Totals)
        product.drain(totals, Turn(0, 0), g.taps * (job.end - job.first), None)
        top, left = row * tile.rows + cuda.threadIdx.x // WARP * BLOCK, column * tile.columns
        corner = parts + ((int64(part) * s.pixels + top) * s.filters + left)
        for block in unroll(blocks):
            room = s.filters - left - block * BLOCK
            store_sums(corner + block * BLOCK, s.filters, totals[block], s.pixels - top, room)

    return kernel


def add(dtype: str, formula: str) -> Callable[..., None]:
    """Sums those parts in a fixed order, and ends them."""
    Sums, end = vector("float32", ADDED_EACH), hook(dtype, ADDED_EACH, ADDED_EACH, formula)

    @cuda.jit
    def kernel(parts: Pointer, y: Pointer, a: Addition, epilogue: Epilogue) -> None:
        item, sums = cuda.blockIdx.x * ADDING_THREADS + cuda.threadIdx.x, zeros(Sums)
        digits, inside = digits_of(item, a.radices), item < a.items
        for part in unroll(MOST_PARTS):
            sums += load(Sums, parts + (int64(part) * a.items + item) * ADDED_EACH, inside & (part < a.parts))
        value = end.affine(sums, end.factors(epilogue, digits[0] * ADDED_EACH))
        end.finish(y, dot(digits, a.strides), value, epilogue, inside)

    return kernel
