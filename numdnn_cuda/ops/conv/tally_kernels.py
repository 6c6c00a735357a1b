"""The moments of a `wgmma` convolution's results, read back from the panels in which they wait to leave.

A warp takes a quarter of the columns, and a thread a pair of them in some of every eight rows. Its sums then take
six registers, and it reads the values as they are stored.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from ...language import WARP, Pointer, Vector, load, unroll, vector, where, zeros
from ...language.hopper import WARPGROUP, thread_afresh
from ...skeletons.contraction.geometry import Tally, Tile
from ...skeletons.contraction.pipeline_kernels import SQUARE
from ...skeletons.moments.kernels import Sums, as_part, store_part
from ...skeletons.normalisation.kernels import anchor_of
from ...skeletons.sweep.kernels import across_warp, add
from ...tensor_map import PANEL

_ONE, _PAIR = vector("float32"), vector("float32", 2)


@cuda.jit(device=True)
def no_sums() -> Sums:
    return Sums(zeros(_PAIR), zeros(_ONE), zeros(_PAIR), zeros(_PAIR))


def tallier(tile: Tile) -> Callable[..., Sums]:
    """Makes `tally(mine, outgoing, t, down, column)`, which a warpgroup calls for each of its tiles."""
    groups, breadth = tile.rows // PANEL, tile.columns // 8  # The threads of a warp that share a row.
    shift, run = breadth.bit_length() - 1, 8 * breadth // WARP  # Rows so far apart swizzle to different banks.

    @cuda.jit(device=True)
    def my_column(thread: int) -> int:
        return thread % WARPGROUP // WARP * (2 * breadth) + thread % breadth * 2

    @cuda.jit(device=True)
    def cell(outgoing: Pointer, thread: int, row: int) -> Pointer:
        column = my_column(thread)
        return outgoing + (column // PANEL * SQUARE + row * PANEL + (column % PANEL ^ row % 8 * 8))

    @cuda.jit(device=True)
    def sums_of(outgoing: Pointer, thread: int, pivot: Vector, rows: int) -> tuple[Vector, Vector]:
        total, squares = zeros(_PAIR), zeros(_PAIR)
        for k in unroll(run):
            first = thread % WARP // breadth * run + k
            for step in unroll(PANEL // 8):
                value = load(_PAIR, cell(outgoing, thread, first) + step * 8 * PANEL)
                deviation = where((rows == PANEL) | (first + step * 8 < rows), value - pivot, 0.0)
                total, squares = total + deviation, squares + deviation * deviation
        return total, squares

    @cuda.jit(device=True)
    def tally(mine: Sums, outgoing: Pointer, t: Tally, down: int, column: int) -> Sums:
        thread = thread_afresh()
        group = thread // WARPGROUP
        rows = max(min(t.pixels - down * tile.rows - group * PANEL, PANEL), 0)
        if down < t.period.value:
            pivot = anchor_of(
                load(_PAIR, cell(outgoing, thread, 0)), load(_PAIR, cell(outgoing, thread, max(rows - 1, 0)))
            )
            mine = Sums(pivot, zeros(_ONE), zeros(_PAIR), zeros(_PAIR))
        if rows == PANEL:  # Compiled apart, with no test of each row.
            total, squares = sums_of(outgoing, thread, mine.pivot, PANEL)
        else:
            total, squares = sums_of(outgoing, thread, mine.pivot, rows)
        mine = Sums(mine.pivot, mine.count, mine.sum + total, mine.squares + squares)
        if down + t.period.value >= t.down:
            total, squares = across_warp(mine.sum, shift, add), across_warp(mine.squares, shift, add)
            earlier, first = divmod(down, t.period)  # Only the last tile can lack rows.
            count, part, channel = (
                zeros(_PAIR) + (earlier * PANEL + rows),
                first * groups + group,
                column + my_column(thread),
            )
            mean, deviations = as_part(Sums(mine.pivot, count, total, squares))
            if (thread % WARP < breadth) & (channel < t.parts.channels) & (part * PANEL < t.pixels):
                store_part(t.parts, part, channel, count, mean, deviations)
        return mine

    return tally
