"""A batch norm's moments of a `wgmma` convolution's results, read back from the panels in which they wait to leave.

A warp takes a quarter of the columns, and a thread a pair of them in some of every eight rows. Its sums then take
few registers, and it reads the values as they are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import WARP, Pointer, Vector, load, unroll, vector, where, zeros
from ...language.hopper import WARPGROUP, thread_afresh
from ...skeletons.contraction.geometry import Tally, Tile
from ...skeletons.contraction.pipeline_geometry import run_across
from ...skeletons.moments.kernels import Sums, as_part, store_part
from ...skeletons.normalisation.kernels import anchor_of
from ...skeletons.sweep.kernels import across_warp, add
from ...tensor_map import PANEL

_ONE, _PAIR = vector("float32"), vector("float32", 2)
_EIGHTS = PANEL // 8


class Tallier(NamedTuple):
    """A warpgroup includes each of its tiles, once that is in its panels."""

    start: Callable[[], Any]
    include: Callable[..., Any]  # (sums, outgoing, t, down, column)


class _Seat(NamedTuple):
    """A thread's place in its warpgroup's share of a tile."""

    column: int
    row: int  # Its first.
    pixel: int  # Of row 0.
    rows: int  # That have a pixel.
    part: int
    reports: bool  # If this is the part's last tile.


def _seater(tile: Tile) -> tuple[Callable[..., _Seat], int, int]:
    """Also the rows that a thread takes of every eight, and the shift of `across_warp`."""
    groups, breadth = tile.rows // PANEL, tile.columns // 8  # The threads of a warp that share a row.
    run = 8 * breadth // WARP  # Rows so far apart swizzle to different banks.

    @cuda.jit(device=True)
    def seat(t: Tally, down: int, first: int) -> _Seat:
        thread = thread_afresh()
        column = thread % WARPGROUP // WARP * (2 * breadth) + thread % breadth * 2
        pixel = down * tile.rows + thread // WARPGROUP * PANEL
        part = divmod(down, t.period)[1] * groups + thread // WARPGROUP
        reports = (thread % WARP < breadth) & (first + column < t.target.channels) & (part * PANEL < t.pixels)
        return _Seat(column, thread % WARP // breadth * run, pixel, max(min(t.pixels - pixel, PANEL), 0), part, reports)

    return seat, run, breadth.bit_length() - 1


def tallier(tile: Tile, tallied: bool) -> Tallier:
    if not tallied:
        same = cuda.jit(lambda sums, outgoing, t, down, column: sums, device=True)
        return Tallier(cuda.jit(lambda: 0, device=True), same)
    (seat, run, shift), width = _seater(tile), run_across(tile.columns)

    @cuda.jit(device=True)
    def cell(outgoing: Pointer, column: int, row: int) -> Pointer:
        swizzle = row % 8 * width // PANEL * 8
        return outgoing + (column // width * PANEL * width + row * width + (column % width ^ swizzle))

    @cuda.jit(device=True)
    def start() -> Sums:
        return Sums(zeros(_PAIR), zeros(_ONE), zeros(_PAIR), zeros(_PAIR))

    @cuda.jit(device=True)
    def sums_of(outgoing: Pointer, at: _Seat, pivot: Vector, rows: int) -> tuple[Vector, Vector]:
        total, squares = zeros(_PAIR), zeros(_PAIR)
        for k in unroll(run):
            for eight in unroll(_EIGHTS):
                value = load(_PAIR, cell(outgoing, at.column, at.row + k) + eight * 8 * width)
                deviation = where((rows == PANEL) | (at.row + k + eight * 8 < rows), value - pivot, 0.0)
                total, squares = total + deviation, squares + deviation * deviation
        return total, squares

    @cuda.jit(device=True)
    def include(mine: Sums, outgoing: Pointer, t: Tally, down: int, column: int) -> Sums:
        at = seat(t, down, column)
        if down < t.period.value:
            first, last = cell(outgoing, at.column, 0), cell(outgoing, at.column, max(at.rows - 1, 0))
            mine = Sums(anchor_of(load(_PAIR, first), load(_PAIR, last)), zeros(_ONE), zeros(_PAIR), zeros(_PAIR))
        if at.rows == PANEL:  # Compiled apart, with no test of each row.
            total, squares = sums_of(outgoing, at, mine.pivot, PANEL)
        else:
            total, squares = sums_of(outgoing, at, mine.pivot, at.rows)
        mine = Sums(mine.pivot, mine.count, mine.sum + total, mine.squares + squares)
        if down + t.period.value >= t.down:
            total, squares = across_warp(mine.sum, shift, add), across_warp(mine.squares, shift, add)
            count = zeros(_PAIR) + (divmod(down, t.period)[0] * PANEL + at.rows)  # Only the last tile can lack rows.
            mean, deviations = as_part(Sums(mine.pivot, count, total, squares))
            if at.reports:
                store_part(t.target, at.part, column + at.column, count, mean, deviations)
        return mine

    return Tallier(start, include)
