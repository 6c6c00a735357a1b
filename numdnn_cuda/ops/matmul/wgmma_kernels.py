"""Products of halves on Hopper, with any batch.

A block stays resident. In a duet its two warpgroups take every other job, so that one's epilogue runs during the
other's products. In a choir they share a larger tile. The tensor cores bound a deep product, and memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import ACCUMULATOR, WARP, Pointer, Registers, join, recast, registers, store, unroll, vector, zeros
from ...language.hopper import WARPGROUP, await_stores, commit_stores, expect, init_barrier, prefetch_map
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.duet_kernels import close_turns, my_group, open_turns
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.panel_kernels import Batch, Exit, depositor, load_panel, store_panel
from ...skeletons.contraction.pipeline_kernels import SQUARE, first_column, first_row, pipeline
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.contraction.stack_geometry import Stack
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...tensor_map import PANEL
from ..elementwise.geometry import Ending, Finish
from .wgmma_end_kernels import Corner, corner_of, walker
from .wgmma_geometry import Jobs, Layout, Tiling


@cuda.jit(device=True)
def _job_at(jobs: Jobs, index: int) -> tuple[int, int, int]:
    """Its tile's number, its first step, and how many it takes."""
    if index < jobs.whole:
        return index, 0, jobs.steps
    number, part = divmod(index - jobs.whole, jobs.parts)
    return jobs.whole + number, part * jobs.span, min(jobs.span, jobs.steps - part * jobs.span)


def _operand_loader(rows: int, transposed: bool) -> Callable[..., None]:
    @cuda.jit(device=True)
    def load_operand(panels: Pointer, full: Pointer, operand: Stack, batch: Batch, row: int, depth: int) -> None:
        if transposed:
            for panel in unroll(rows // PANEL):
                load_panel(panels + panel * SQUARE, full, operand, batch, depth, row + panel * PANEL)
        else:
            load_panel(panels, full, operand, batch, row, depth)

    return load_operand


def multiply(
    dtype: str, t: Tiling, left_transposed: bool, right_transposed: bool, formula: str, how: Finish | None
) -> Callable[..., None]:
    """`left @ right.T`. A job that is only a part of its tile leaves its sums in `parts`, for `add`."""
    (rows, columns, stages, in_turns, rounds), layout = t, Layout.of(t)
    groups, height, width = t.groups, t.height, t.width
    slabs, panels, across, biases = height // PANEL, width // PANEL, columns // BLOCK, ceil_div(width, WARPGROUP)
    leaving, is_chained = slabs * across // rounds, how is not None
    Totals, Leaving = registers(ACCUMULATOR, slabs * across), registers(ACCUMULATOR, leaving)
    Biases, end = registers(vector("float32"), rounds, biases), hook(dtype, 1, 1, formula, False)
    load_left, load_right = _operand_loader(rows, left_transposed), _operand_loader(columns, right_transposed)
    deposit, walk = depositor(end, width, slabs, False), walker(t, how)
    may_add = rounds == 1 and not is_chained

    @cuda.jit(device=True)
    def fetch_residual(errand: tuple[bool, Stack, Exit, Corner]) -> None:
        present, residual, way, at = errand
        if present:
            await_stores()
            expect(way.arrived, 2 * height * width)
            for k in unroll(slabs * panels):
                row, column = at.row + k // panels * PANEL, at.column + k % panels * PANEL
                load_panel(way.outgoing + k * SQUARE, way.arrived, residual, at.batch, row, column)

    open_, ring, drain = pipeline(dtype, t.tile, left_transposed, right_transposed, fetch_residual, in_turns=in_turns)

    @cuda.jit(device=True)
    def produce(left: Stack, right: Stack, jobs: Jobs, spared: int) -> None:
        turn = Turn(0, 0)
        for index in range(cuda.blockIdx.x, jobs.number, cuda.gridDim.x):
            number, first, steps = _job_at(jobs, index)
            at = corner_of(jobs, number, rows, columns)
            for step in range(first, first + steps):
                stage, full = ring.claim_less(turn, spared)
                load_left(stage, full, left, at.batch, at.row, step * PANEL)
                load_right(stage + rows * PANEL, full, right, at.batch, at.column, step * PANEL)
                turn = ring.advance(turn)

    @cuda.jit(device=True)
    def skip(turn: Turn, steps: int) -> Turn:
        return Turn((turn.stage + steps) % stages, turn.parity ^ (turn.stage + steps) // stages & 1)

    @cuda.jit(device=True)
    def leave_part(part: Pointer, totals: Registers) -> None:
        mine = part + (first_row(cuda.threadIdx.x % WARPGROUP) * columns + first_column())
        for block in unroll(slabs * across):
            for pair in unroll(4):
                row, column = block // across * PANEL + pair % 2 * 8, block % across * BLOCK + pair // 2 * 8
                store(mine + (row * columns + column), join(totals[block][2 * pair], totals[block][2 * pair + 1]))

    @cuda.jit(device=True)
    def send(outgoing: Pointer, y: Stack, at: Corner, first: int) -> None:
        for k in unroll(slabs * panels):
            store_panel(outgoing + k * SQUARE, y, at.batch, at.row + k // panels * PANEL, first + k % panels * PANEL)
        commit_stores()

    @cuda.jit(device=True)
    def exit_of(group: int) -> Exit:
        shared = cuda.shared.array(0, "uint8")
        return Exit(
            recast(dtype, shared + layout.outgoing) + group * height * width,
            recast("float32", shared + layout.table) + 2 * group * width,
            recast("int64", shared + layout.arrived) + group,
        )

    @cuda.jit
    def kernel(
        left: Stack,
        right: Stack,
        y: Stack,
        residual: Stack,
        parts: Pointer,
        jobs: Jobs,
        spared: int,
        epilogue: Epilogue,
        is_bare: bool,
        ending: Ending,
    ) -> None:
        group, thread = my_group(), cuda.threadIdx.x % WARPGROUP
        if cuda.threadIdx.x == WARP:
            for other in unroll(groups):
                init_barrier(exit_of(other).arrived, 1)
            prefetch_map(left.layout)
            prefetch_map(right.layout)
            prefetch_map(y.layout)
        open_()
        if group == groups:
            if thread == 0:
                produce(left, right, jobs, spared)
            return

        if in_turns:
            open_turns(group)
        way, turn, parity, owner, top = exit_of(group), Turn(0, 0), 0, 1, 0 if in_turns else group * PANEL
        for index in range(cuda.blockIdx.x, jobs.number, cuda.gridDim.x):
            (number, _, steps), owner = _job_at(jobs, index), 1 - owner
            if in_turns & (owner != group):
                turn = skip(turn, steps)
                continue
            at, totals, bias = corner_of(jobs, number, rows, columns), zeros(Totals), zeros(Biases)
            at, has_residual = Corner(at.batch, at.row + top, at.column), bool(epilogue.residual) & may_add
            for lap in unroll(rounds):
                for k in unroll(biases):
                    column = at.column + lap * width + k * WARPGROUP + thread
                    bias[lap, k] = end.factors(epilogue, min(column, jobs.columns - 1)).bias
            turn = drain(totals, turn, steps, (has_residual & (index < jobs.whole), residual, way, at))
            if index >= jobs.whole:
                leave_part(parts + (int64(index - jobs.whole) * rows + top) * columns, totals)
                continue
            for lap in unroll(rounds):
                these = zeros(Leaving)
                for block in unroll(leaving):
                    these[block] = totals[lap * leaving + block]
                for k in unroll(biases):
                    if k * WARPGROUP + thread < width:
                        store(way.table + (width + k * WARPGROUP + thread), bias[lap, k])
                parity = deposit(way, parity, these, epilogue, has_residual, is_bare)
                if is_chained:
                    walk(way.outgoing, ending, jobs, at)
                elif thread == 0:
                    send(way.outgoing, y, at, at.column + lap * width)
        if in_turns:
            close_turns(group, 1 - owner)
        if thread == 0:
            await_stores()

    return kernel
