"""Batched products of halves on Hopper.

A block stays resident, and its two warpgroups take every other job, so that one's epilogue runs during the other's
products. The tensor cores bound a deep product, and memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int64

from ...language import (
    ACCUMULATOR,
    WARP,
    Pointer,
    Registers,
    join,
    load,
    recast,
    registers,
    store,
    unroll,
    vector,
    zeros,
)
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    commit_stores,
    expect,
    init_barrier,
    prefetch_map,
)
from ...language.tuples import digits_of, dot
from ...skeletons.contraction.duet_kernels import (
    PRODUCER,
    close_turns,
    my_group,
    open_turns,
)
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Tile
from ...skeletons.contraction.panel_kernels import Batch, Exit, depositor, load_panel, store_panel
from ...skeletons.contraction.pipeline_kernels import SQUARE, first_column, first_row, pipeline
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.contraction.stack_geometry import Stack
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...tensor_map import PANEL
from .wgmma_geometry import ADDED_EACH, ADDING_THREADS, BAND, Jobs, Layout

_ONE = vector("float32")


class _Corner(NamedTuple):
    batch: Batch
    row: int
    column: int


@cuda.jit(device=True)
def _corner_of(jobs: Jobs, number: int, rows: int, columns: int) -> _Corner:
    """Of the tile with that number."""
    place, third, second, first = digits_of(number, jobs.radices)
    top, rest = place // (BAND * jobs.across) * BAND, place % (BAND * jobs.across)
    height = min(jobs.down - top, BAND)
    return _Corner((first, second, third), (top + rest % height) * rows, rest // height * columns)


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
    dtype: str, tile: Tile, left_transposed: bool, right_transposed: bool, formula: str
) -> Callable[..., None]:
    """`left @ right.T`. A job that is only a part of its tile leaves its sums in `parts`, for `add`."""
    (rows, columns), layout = tile[:2], Layout.of(tile)
    slabs, panels, across = rows // PANEL, columns // PANEL, columns // BLOCK
    Totals, end = registers(ACCUMULATOR, slabs * across), hook(dtype, 1, 1, formula, False)
    load_left, load_right = _operand_loader(rows, left_transposed), _operand_loader(columns, right_transposed)
    deposit = depositor(end, columns, slabs, False)

    @cuda.jit(device=True)
    def fetch_residual(errand: tuple[bool, Stack, Exit, _Corner]) -> None:
        present, residual, way, at = errand
        if present:
            await_stores()
            expect(way.arrived, 2 * rows * columns)
            for k in unroll(slabs * panels):
                row, column = at.row + k // panels * PANEL, at.column + k % panels * PANEL
                load_panel(way.outgoing + k * SQUARE, way.arrived, residual, at.batch, row, column)

    open_, ring, drain = pipeline(dtype, tile, left_transposed, right_transposed, fetch_residual, in_turns=True)

    @cuda.jit(device=True)
    def produce(left: Stack, right: Stack, jobs: Jobs) -> None:
        turn = Turn(0, 0)
        for index in range(cuda.blockIdx.x, jobs.number, cuda.gridDim.x):
            number, first, steps = _job_at(jobs, index)
            at = _corner_of(jobs, number, rows, columns)
            for step in range(first, first + steps):
                stage, full = ring.claim(turn)
                load_left(stage, full, left, at.batch, at.row, step * PANEL)
                load_right(stage + slabs * SQUARE, full, right, at.batch, at.column, step * PANEL)
                turn = ring.advance(turn)

    @cuda.jit(device=True)
    def skip(turn: Turn, steps: int) -> Turn:
        return Turn((turn.stage + steps) % tile.stages, turn.parity ^ (turn.stage + steps) // tile.stages & 1)

    @cuda.jit(device=True)
    def leave_part(part: Pointer, totals: Registers) -> None:
        mine = part + (first_row(cuda.threadIdx.x % WARPGROUP) * columns + first_column())
        for block in unroll(slabs * across):
            for pair in unroll(4):
                row, column = block // across * PANEL + pair % 2 * 8, block % across * BLOCK + pair // 2 * 8
                store(mine + (row * columns + column), join(totals[block][2 * pair], totals[block][2 * pair + 1]))

    @cuda.jit(device=True)
    def exit_of(group: int) -> Exit:
        shared = cuda.shared.array(0, "uint8")
        return Exit(
            recast(dtype, shared + layout.outgoing) + group * rows * columns,
            recast("float32", shared + layout.table) + 2 * group * columns,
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
        epilogue: Epilogue,
        plain: bool,
    ) -> None:
        group, thread = my_group(), cuda.threadIdx.x % WARPGROUP
        if cuda.threadIdx.x == WARP:
            for other in unroll(2):
                init_barrier(exit_of(other).arrived, 1)
            prefetch_map(left.layout)
            prefetch_map(right.layout)
        open_()
        if group == PRODUCER:
            if thread == 0:
                produce(left, right, jobs)
            return

        open_turns(group)
        way, turn, parity, owner = exit_of(group), Turn(0, 0), 0, 1
        for index in range(cuda.blockIdx.x, jobs.number, cuda.gridDim.x):
            (number, _, steps), owner = _job_at(jobs, index), 1 - owner
            if owner != group:
                turn = skip(turn, steps)
                continue
            at, totals, has_residual = _corner_of(jobs, number, rows, columns), zeros(Totals), bool(epilogue.residual)
            bias = end.factors(epilogue, min(at.column + thread, jobs.columns - 1)).bias
            turn = drain(totals, turn, steps, (has_residual & (index < jobs.whole), residual, way, at))
            if index >= jobs.whole:
                leave_part(parts + int64(index - jobs.whole) * rows * columns, totals)
                continue
            if thread < columns:
                store(way.table + columns + thread, bias)
            parity = deposit(way, parity, totals, epilogue, has_residual, plain)
            if thread == 0:
                for k in unroll(slabs * panels):
                    row, column = at.row + k // panels * PANEL, at.column + k % panels * PANEL
                    store_panel(way.outgoing + k * SQUARE, y, at.batch, row, column)
                commit_stores()
        close_turns(group, 1 - owner)
        if thread == 0:
            await_stores()

    return kernel


def add(dtype: str, rows: int, columns: int, formula: str) -> Callable[..., None]:
    """Sums the parts of the last tiles in a fixed order, and ends them. A thread takes a few rows of one column."""
    end, size, Sums = hook(dtype, 1, 1, formula, False), rows * columns, registers(_ONE, ADDED_EACH)

    @cuda.jit
    def kernel(parts: Pointer, y: Pointer, strides: tuple[int, ...], jobs: Jobs, epilogue: Epilogue) -> None:
        start, sums = cuda.blockIdx.x * (ADDING_THREADS * ADDED_EACH), zeros(Sums)
        number, first = start // size, start % size + cuda.threadIdx.x
        for part in range(number * jobs.parts.value, (number + 1) * jobs.parts.value):
            for k in unroll(ADDED_EACH):
                sums[k] += load(_ONE, parts + (part * size + first + k * ADDING_THREADS))
        at = _corner_of(jobs, jobs.whole + number, rows, columns)
        column = at.column + first % columns
        factors = end.factors(epilogue, min(column, jobs.columns - 1))
        for k in unroll(ADDED_EACH):
            row = at.row + (first + k * ADDING_THREADS) // columns
            offset = dot((at.batch[0], at.batch[1], at.batch[2], row, column), strides)
            end.finish(y, offset, end.affine(sums[k], factors), epilogue, (row < jobs.rows) & (column < jobs.columns))

    return kernel
