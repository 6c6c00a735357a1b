"""A batch norm's sums of a `wgmma` convolution's results, read back from the panels in which they wait to leave.

A warp takes a quarter of the columns, and a thread a pair of them in some of every eight rows. Its sums then take
few registers, and it reads the values as they are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from ...language import WARP, Pointer, Registers, Vector, convert, load, registers, store, unroll, vector, where, zeros
from ...language.hopper import WARPGROUP, thread_afresh
from ...skeletons.contraction.geometry import Tally, Tile
from ...skeletons.contraction.pipeline_kernels import SQUARE
from ...skeletons.epilogue.kernels import activation
from ...skeletons.moments.kernels import Sums, as_part, store_part
from ...skeletons.normalisation.kernels import anchor_of, channel_reader, normalised
from ...skeletons.sweep.kernels import across_warp, add
from ...tensor_map import PANEL

_ONE, _PAIR = vector("float32"), vector("float32", 2)
_EIGHTS = PANEL // 8

Totals = tuple[Vector, Vector]  # Of the activation's gradient, and of that times the deviation of x.


class Tallier(NamedTuple):
    """A warpgroup calls the last two for each of its tiles, before the product and after it."""

    start: Callable[[], Any]
    fetch: Callable[[Tally, int, int], Any]  # (t, down, column)
    include: Callable[..., Any]  # (sums, what was fetched, outgoing, t, down, column)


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


@cuda.jit(device=True)
def _cell(outgoing: Pointer, column: int, row: int) -> Pointer:
    return outgoing + (column // PANEL * SQUARE + row * PANEL + (column % PANEL ^ row % 8 * 8))


_nothing = cuda.jit(lambda t, down, column: 0, device=True)


def tallier(dtype: str, tile: Tile, tally: str) -> Tallier:
    if not tally:
        same = cuda.jit(lambda sums, held, outgoing, t, down, column: sums, device=True)
        return Tallier(cuda.jit(lambda: 0, device=True), _nothing, same)
    return _moments(tile) if tally == "moments" else _gradients(dtype, tile, tally)


def _moments(tile: Tile) -> Tallier:
    seat, run, shift = _seater(tile)

    @cuda.jit(device=True)
    def start() -> Sums:
        return Sums(zeros(_PAIR), zeros(_ONE), zeros(_PAIR), zeros(_PAIR))

    @cuda.jit(device=True)
    def sums_of(outgoing: Pointer, at: _Seat, pivot: Vector, rows: int) -> tuple[Vector, Vector]:
        total, squares = zeros(_PAIR), zeros(_PAIR)
        for k in unroll(run):
            for eight in unroll(_EIGHTS):
                value = load(_PAIR, _cell(outgoing, at.column, at.row + k) + eight * 8 * PANEL)
                deviation = where((rows == PANEL) | (at.row + k + eight * 8 < rows), value - pivot, 0.0)
                total, squares = total + deviation, squares + deviation * deviation
        return total, squares

    @cuda.jit(device=True)
    def include(mine: Sums, held: int, outgoing: Pointer, t: Tally, down: int, column: int) -> Sums:
        at = seat(t, down, column)
        if down < t.period.value:
            first, last = _cell(outgoing, at.column, 0), _cell(outgoing, at.column, max(at.rows - 1, 0))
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

    return Tallier(start, _nothing, include)


def _gradients(dtype: str, tile: Tile, formula: str) -> Tallier:
    """The norm's input waits in registers while the product runs. A row with no pixel has zeros, and adds nothing."""
    (seat, run, shift), Stored = _seater(tile), vector(dtype, 2)
    gradient, read_channel = activation(formula, dtype).gradient, channel_reader(dtype, 2, aligned=True)
    Held = registers(Stored, run, _EIGHTS)

    @cuda.jit(device=True)
    def start() -> Totals:
        return zeros(_PAIR), zeros(_PAIR)

    @cuda.jit(device=True)
    def fetch(t: Tally, down: int, column: int) -> Registers:
        at, held = seat(t, down, column), zeros(Held)
        first = t.target.x + (at.pixel + at.row) * t.target.pitch + (column + at.column)
        rows = at.rows - at.row if column + at.column < t.target.channels else 0
        for k in unroll(run):
            for eight in unroll(_EIGHTS):
                held[k, eight] = load(Stored, first + (k + eight * 8) * t.target.pitch, k + eight * 8 < rows)
        return held

    @cuda.jit(device=True)
    def include(totals: Totals, held: Registers, outgoing: Pointer, t: Tally, down: int, column: int) -> Totals:
        at, gate, (plain, weighted) = seat(t, down, column), t.target, start()
        affine, channel = gate.affine, min(column + at.column, gate.channels - 2)
        mine = read_channel(affine, channel, load(_PAIR, affine.mean + channel), load(_PAIR, affine.rstd + channel))
        for k in unroll(run):
            for eight in unroll(_EIGHTS):
                x = convert("float32", held[k, eight])
                dy = load(_PAIR, _cell(outgoing, at.column, at.row + k) + eight * 8 * PANEL)
                dz = gradient(dy, normalised(x, mine), affine.a, affine.b)
                plain, weighted = plain + dz, weighted + dz * (x - mine.mean)
        totals = totals[0] + plain, totals[1] + weighted
        if down + t.period.value < t.down:
            return totals
        part = gate.parts + int64(at.part) * gate.channels * 2 + channel
        store(part, across_warp(totals[0], shift, add), at.reports)
        store(part + gate.channels, across_warp(totals[1], shift, add) * mine.rstd, at.reports)
        return start()

    return Tallier(start, fetch, include)
