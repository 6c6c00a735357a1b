"""Square panels of halves in shared memory: how they come from a Stack, and how a warpgroup's totals leave by them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import FULL_MASK, WARP, Pointer, Registers, Vector, join, load, store, unroll, vector, where
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    load_box,
    publish,
    store_box,
    thread_afresh,
    wait,
    warpgroup_barrier,
)
from ...language.tensor_cores import load_accumulator, store_accumulator
from ...tensor_map import PANEL
from ..epilogue.geometry import Epilogue
from ..epilogue.kernels import Factors, Hook
from .fragments import BLOCK
from .pipeline_geometry import run_across
from .stack_geometry import Stack

_PAIR = vector("float32", 2)

Batch = tuple[int, int, int]  # A matrix's place in a Stack, from the outermost axis.


@cuda.jit(device=True)
def load_panel(panel: Pointer, full: Pointer, stack: Stack, at: Batch, row: int, column: int) -> None:
    moves = stack.moves
    load_box(panel, stack.layout, full, column, row, at[2] * moves[2], at[1] * moves[1], at[0] * moves[0])


@cuda.jit(device=True)
def store_panel(panel: Pointer, stack: Stack, at: Batch, row: int, column: int) -> None:
    store_box(panel, stack.layout, column, row, at[2], at[1], at[0])


def _liner(run: int) -> Callable[..., Pointer]:
    blocks, together = run // BLOCK, PANEL // run  # In a panel, and the rows that are swizzled alike.

    @cuda.jit(device=True)
    def line_of(panels: Pointer, thread: int, block: int) -> Pointer:
        """A thread's line of one accumulator in the swizzled panels."""
        row = thread % WARPGROUP // WARP * BLOCK + thread % BLOCK
        eight = (block % blocks * 2 + thread // BLOCK % 2) ^ (row % 8 // together)
        return panels + (block // blocks * PANEL * run + row * run + eight * 8)

    return line_of


line_of = _liner(PANEL)


class Exit(NamedTuple):
    """What a warpgroup has in shared memory for its results."""

    outgoing: Pointer  # Panels, into which any residual is copied first.
    table: Pointer  # In float32, the scale of each column, and then the bias.
    arrived: Pointer  # The barrier of the residual.


@cuda.jit(device=True)
def _spread(row: Pointer) -> Vector:
    """A value for each column, as the lanes of an accumulator have them."""
    near, far = load(_PAIR, row), load(_PAIR, row + 8)
    return join(near, near, far, far)


def depositor(end: Hook, columns: int, slabs: int, may_scale: bool) -> Callable[..., int]:
    """Makes the function that leaves a warpgroup's finished totals in its panels, for its first thread to send."""
    across, line_of = columns // BLOCK, _liner(run_across(columns))

    @cuda.jit(device=True)
    def put(outgoing: Pointer, totals: Registers) -> None:
        thread = thread_afresh()
        for block in unroll(slabs * across):
            store_accumulator(line_of(outgoing, thread, block), totals[block])

    @cuda.jit(device=True)
    def finish(outgoing: Pointer, totals: Registers, table: Pointer, has_residual: bool, epilogue: Epilogue) -> None:
        thread = thread_afresh()
        for block in unroll(slabs * across):
            mine = table + block % across * BLOCK + thread % 4 * 2
            if bool(epilogue.scales.wide) & may_scale:
                value = end.affine(totals[block], Factors(_spread(mine), _spread(mine + columns)))
            else:  # Shared memory bounds a shallow product.
                value = totals[block] + _spread(mine + columns)
            if has_residual:
                value += load_accumulator(line_of(outgoing, thread, block))
            store_accumulator(line_of(outgoing, thread, block), end.activate(value, epilogue))

    @cuda.jit(device=True)
    def deposit(at: Exit, parity: int, totals: Registers, epilogue: Epilogue, has_residual: bool, is_bare: bool) -> int:
        """A result that `is_bare` has no epilogue. It gives the parity of the next residual."""
        group = cuda.threadIdx.x // WARPGROUP
        if cuda.threadIdx.x % WARPGROUP == 0:
            await_stores()
        warpgroup_barrier(group + 1)
        if has_residual:
            wait(at.arrived, parity)
            parity ^= 1
        if is_bare:
            put(at.outgoing, totals)
        else:
            finish(at.outgoing, totals, at.table, has_residual, epilogue)
        publish()
        warpgroup_barrier(group + 1)
        return parity

    return deposit


@cuda.jit(device=True)
def store_sums(corner: Pointer, pitch: int, total: Vector, rows: int, columns: int) -> None:
    """One accumulator, into global memory that has room for so many rows and columns from its corner.

    Neighbouring threads trade halves, so that each stores four adjacent sums.
    """
    lane = cuda.threadIdx.x % WARP
    is_odd, column = lane % 2 == 1, lane % 2 * 8 + lane % 4 // 2 * 4
    for half in unroll(2):
        near, far = join(total[2 * half], total[2 * half + 1]), join(total[2 * half + 4], total[2 * half + 5])
        theirs, row = cuda.shfl_xor_sync(FULL_MASK, where(is_odd, near, far), 1), lane // 4 + half * 8
        sums = join(where(is_odd, theirs, near), where(is_odd, far, theirs))
        store(corner + (row * pitch + column), sums, (row < rows) & (column < columns))
