"""The gradient of a sampled image, with the same bits on every run.

The points are sorted by cell, with integer atomics: `count`, `allot`, `enlist` and `rank`. That is done once for all
channels. Then each pixel `collect`s from the cells round it, in the points' order. A cell with too many points for one
thread is summed first, by `crowds`, in arithmetic that is exact and so needs no order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from numdnn.backend.problems.grid_sample import TAPS, Side

from ...language import (
    FULL_MASK,
    WARP,
    Pointer,
    Vector,
    convert,
    fill,
    gather,
    join,
    lane_sum,
    load,
    maximum,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    within,
    zeros,
)
from ...language.counters import claim
from ...skeletons.sweep.team_kernels import team_reducer
from .geometry import CELLS_EACH, CROWD, THRONG, Bins, Images, Points, Style
from .kernels import channel_access, point_access

_Index, _Ticket, _Counts = vector("int32"), vector("int32", 2), vector("int32", CELLS_EACH)
_Starts = registers(_Index, CELLS_EACH)
_EPSILON = 2.0**-52


@cuda.jit(device=True)
def _get(table: Pointer, position: int) -> int:
    return scalar(load(_Index, table + position))


@cuda.jit(device=True)
def _put(table: Pointer, position: int, value: int) -> None:
    store(table + position, fill(_Index, value))


@cuda.jit(device=True)
def _cell(bins: Bins, image: int, d: int, h: int, w: int) -> int:
    return ((image * bins.sizes[2].value + d) * bins.sizes[1].value + h) * bins.sizes[0].value + w


@cuda.jit(device=True)
def _ticket(tickets: Pointer, number: int) -> tuple[int, int]:
    """A point's cell, or -1 if it has none, and how many came there before it."""
    ticket = load(_Ticket, tickets + int64(number) * 2)
    return scalar(ticket[0]), scalar(ticket[1])


def count(wide: str, mode: str, rank: int, threads: int) -> Callable[..., None]:
    """A thread takes a ticket for one point."""
    locate, lead = point_access(wide, mode, rank)[0], TAPS[mode] // 2

    @cuda.jit
    def kernel(points: Points, bins: Bins, tickets: Pointer, items: int) -> None:
        number = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if number >= items:
            return
        image, point = divmod(number, points.each)
        places, cell, turn = locate(points, image, point), -1, 0
        w, h = int32(scalar(places[0][1])) + lead, int32(scalar(places[1][1])) + lead
        d = int32(scalar(places[2][1])) + (lead if rank == 3 else 0)
        if within(w, bins.sizes[0].value) & within(h, bins.sizes[1].value) & within(d, bins.sizes[2].value):
            cell = _cell(bins, image, d, h, w)
            turn = claim(bins.counts + cell, 1)
        store(tickets + int64(number) * 2, join(fill(_Index, cell), fill(_Index, turn)))

    return kernel


def allot(threads: int) -> Callable[..., None]:
    """A warp claims room for the points of its cells. Where that is does not change any result."""

    @cuda.jit
    def kernel(bins: Bins, items: int) -> None:
        item, lane = cuda.blockIdx.x * threads + cuda.threadIdx.x, cuda.threadIdx.x % WARP
        if item >= items:
            return
        counts, starts, start = load(_Counts, bins.counts + item * CELLS_EACH), zeros(_Starts), 0
        end = own = scalar(lane_sum(counts))
        for bit in unroll(5):
            earlier = cuda.shfl_up_sync(FULL_MASK, end, 1 << bit)
            end += earlier if lane >= 1 << bit else 0
        if lane == WARP - 1:
            start = claim(bins.cursors, end)
        start = cuda.shfl_sync(FULL_MASK, start, WARP - 1) + end - own
        for k in unroll(CELLS_EACH):
            cell, size = item * CELLS_EACH + k, scalar(counts[k])
            starts[k] = start
            if size > CROWD:
                crowd = claim(bins.cursors + 1, 1) if size <= THRONG else bins.room - 1 - claim(bins.cursors + 2, 1)
                _put(bins.crowds, crowd, cell)
                _put(bins.arrivals, start, crowd)
            start += size
        store(bins.starts + item * CELLS_EACH, gather(starts))

    return kernel


def enlist(threads: int) -> Callable[..., None]:
    @cuda.jit
    def kernel(bins: Bins, tickets: Pointer, items: int) -> None:
        number = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if number < items:
            cell, turn = _ticket(tickets, number)
            if cell >= 0 and 1 < _get(bins.counts, cell) <= CROWD:
                _put(bins.arrivals, _get(bins.starts, cell) + turn, number)

    return kernel


def rank(wide: str, mode: str, axes: int, threads: int) -> Callable[..., None]:
    """A point finds its place in its cell by counting those with lower numbers."""
    locate = point_access(wide, mode, axes)[0]

    @cuda.jit
    def kernel(points: Points, bins: Bins, tickets: Pointer, items: int) -> None:
        number = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if number >= items:
            return
        cell, turn = _ticket(tickets, number)
        if cell < 0:
            return
        (image, point), start, size = divmod(number, points.each), _get(bins.starts, cell), _get(bins.counts, cell)
        w, h, d = locate(points, image, point)
        if 1 < size <= CROWD:
            turn = 0
            for other in range(start, start + size):
                turn += 1 if _get(bins.arrivals, other) < number else 0
        _put(bins.members, start + turn, point)
        if axes == 2:
            store(bins.fractions + int64(start + turn) * 2, join(w[0], h[0]))
        else:
            store(bins.fractions + int64(start + turn) * 4, join(w[0], h[0], d[0], d[0]))

    return kernel


def crowds(style: Style, team: int, threads: int) -> Callable[..., None]:
    """A team sums one tap of one crowded cell, for a group of channels.

    Adding a large number and taking it off again rounds each term to a multiple of one unit, and such terms add up
    without any rounding. What that left over is summed likewise. The unit follows the largest of these very terms.
    """
    weigh, read = point_access(*style[:3])[2], channel_access(style)[1]
    (wide, mode, rank, lanes, _), teams, places = style, threads // team, 2 * style.rank - 2
    taps, first, all_taps = TAPS[mode], -((TAPS[mode] - 1) // 2), TAPS[mode] ** rank
    V, Exact, Fractions = vector(wide, lanes), vector("float64", lanes), vector(wide, places)
    greatest, summed = team_reducer(wide, team, _larger, lanes), team_reducer("float64", team, lanes=lanes)

    @cuda.jit(device=True)
    def term(bins: Bins, dy: Images, image: int, group: int, tap: int, member: int) -> Vector:
        fractions = load(Fractions, bins.fractions + int64(member) * places)
        values = read(dy, image, group, _get(bins.members, member), True)
        weight = weigh(fractions[0], first + tap % taps)[0] * weigh(fractions[1], first + tap // taps % taps)[0]
        return values * (weight * weigh(fractions[2], first + tap // (taps * taps))[0] if rank == 3 else weight)

    @cuda.jit
    def kernel(bins: Bins, dy: Images, parts: Pointer) -> None:
        number, lane = _get(bins.cursors, 1 if team == WARP else 2), cuda.threadIdx.x % team
        each, lowest = all_taps * dy.groups.value, 0 if team == WARP else bins.room - number
        own = lowest * each + cuda.blockIdx.x * teams + cuda.threadIdx.x // team
        for item in range(own, (lowest + number) * each, cuda.gridDim.x * teams):
            rest, group = divmod(item, dy.groups)
            cell, tap = _get(bins.crowds, rest // all_taps), rest % all_taps
            image = cell // _cell(bins, 1, 0, 0, 0)
            start, size, largest = _get(bins.starts, cell), _get(bins.counts, cell), zeros(V)
            for member in range(start + lane, start + size, team):
                largest = maximum(largest, abs(term(bins, dy, image, group, tap, member)))
            large = convert("float64", greatest(largest)) * size * 3.0
            finite, high, low = large < math.inf, zeros(Exact), zeros(Exact)
            large = where(finite, large, 0.0)
            small = large * size * (3.0 * _EPSILON)
            for member in range(start + lane, start + size, team):
                exact = convert("float64", term(bins, dy, image, group, tap, member))
                coarse = (exact + large) - large
                high, low = high + coarse, low + (((exact - coarse) + small) - small)
            store(parts + int64(item) * lanes, summed(high) + where(finite, summed(low), 0.0), lane == 0)

    return kernel


@cuda.jit(device=True)
def _larger(x: Vector, y: Vector) -> Vector:
    return maximum(x, y)


def collect(style: Style, threads: int) -> Callable[..., None]:
    """A thread makes a group of channels of one pixel."""
    (_, index, weigh), (unravel, read, write) = point_access(*style[:3]), channel_access(style)
    (wide, mode, rank, lanes, _), places = style, 2 * style.rank - 2
    taps, first, lead, all_taps = TAPS[mode], -((TAPS[mode] - 1) // 2), TAPS[mode] // 2, TAPS[mode] ** rank
    One, V, Fractions, cubic = vector(wide), vector(wide, lanes), vector(wide, places), mode == "cubic"
    planes = taps if rank == 3 else 1

    @cuda.jit(device=True)
    def hits(side: Side, position: int, beyond: int) -> int:
        """A bit for each tap that reads a pixel, of the cell so far beyond the first that does."""
        bits = 1 << taps - 1 - beyond
        if cubic:
            for k in unroll(taps):
                tap = index(side, fill(One, position + beyond - lead + first + k))
                bits |= 1 << k if int32(scalar(tap)) == position else 0
        return bits

    @cuda.jit(device=True)
    def share(fraction: Vector, bits: int) -> Vector:
        weight = zeros(One)
        for k in unroll(taps):
            weight += where(bits >> k & 1 != 0, weigh(fraction, first + k)[0], 0.0)
        return weight

    @cuda.jit(device=True)
    def of_cell(bins: Bins, dy: Images, parts: Pointer, image: int, group: int, cell: int, bits: Any) -> Vector:
        start, size, sums = _get(bins.starts, cell), _get(bins.counts, cell), zeros(V)
        if size > CROWD:
            part = parts + int64(_get(bins.arrivals, start) * all_taps * dy.groups.value + group) * lanes
            for tap in range(all_taps):
                hit = bits[0] >> tap % taps & bits[1] >> tap // taps % taps & bits[2] >> tap // (taps * taps) & 1
                sums += load(V, part + int64(tap * dy.groups.value) * lanes, hit != 0)
            return sums
        for member in range(start, start + size):
            fractions = load(Fractions, bins.fractions + int64(member) * places)
            weight = share(fractions[0], bits[0]) * share(fractions[1], bits[1])
            values = read(dy, image, group, _get(bins.members, member), True)
            sums += values * (weight * share(fractions[2], bits[2]) if rank == 3 else weight)
        return sums

    @cuda.jit
    def kernel(sides: Any, extents: Any, bins: Bins, dy: Images, parts: Pointer, dx: Images, items: int) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if item >= items:
            return
        (image, group, pixel), sums = unravel(item, dx), zeros(V)
        row, w = divmod(pixel, extents[0])
        d, h = divmod(row, extents[1])
        for i in range(planes):
            for j in range(taps):
                for k in range(taps):
                    bits = hits(sides[0], w, k), hits(sides[1], h, j), hits(sides[2], d, i) if rank == 3 else int32(1)
                    sums += of_cell(bins, dy, parts, image, group, _cell(bins, image, d + i, h + j, w + k), bits)
        write(dx, image, group, pixel, sums)

    return kernel
