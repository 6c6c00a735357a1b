"""Reduce: sums of an Expr over any axes, in a fixed order. Memory bounds the speed.

A team of threads sums one part of the terms of one vector of results. If the innermost axis is summed, its members are
neighbours, and a vector's lanes are added at the end. If it is kept, neighbours belong to different teams.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import FULL_MASK, WARP, Vector, convert, lane_sum, load, store, vector, where, zeros
from ...language.expressions import evaluate
from ...language.tuples import added, digits_of, each, picked
from ...language.vectors import stretched
from .access_kernels import cursor_of, visitor, writer
from .geometry import THREADS, Body, Span, Teams

_WARP_BITS = WARP.bit_length() - 1


@functools.cache
def _team_total(dtype: str, lanes: int, across_lanes: bool) -> Callable[..., Vector]:
    """Makes `total(value, teams, member)`, which the whole block calls. A team's first member gets the result."""
    V = vector(dtype, 1 if across_lanes else lanes)
    width = V.lanes

    @cuda.jit(device=True)
    def total(terms: Vector, teams: Teams, member: int) -> Vector:
        value = lane_sum(terms) if across_lanes else terms
        for bit in range(teams.low, min(teams.high, _WARP_BITS)):
            value = added(value, cuda.shfl_xor_sync(FULL_MASK, value, 1 << bit))
        if teams.high > max(teams.low, _WARP_BITS):
            own, gap = cuda.shared.array(0, dtype) + cuda.threadIdx.x * width, max(1 << teams.low, WARP)
            cuda.syncthreads()
            store(own, value)
            cuda.syncthreads()
            for other in range(gap, 1 << teams.high if member == 0 else 0, gap):
                value = added(value, load(V, own + other * width))
        return value

    return total


def sums(body: Body, kinds: tuple[str | None, ...], across_lanes: bool) -> Callable[..., None]:
    """`kinds` has the type that each result is summed in, or None for one of the full shape."""
    lanes, depth, turns = body.lanes, body.depth, tuple(range(body.depth))
    (starts, reads, writes), structure = visitor(body), body.structure
    whole, summed = (tuple(n for n, kind in enumerate(kinds) if bool(kind) == is_sum) for is_sum in (False, True))
    dtypes = tuple(filter(None, kinds))
    Totals, write_whole = tuple(vector(dtype, lanes) for dtype in dtypes), tuple(writes[n] for n in whole)
    team_totals = tuple(_team_total(dtype, lanes, across_lanes) for dtype in dtypes)
    write_sums = tuple(writer(body.writes[n], 1 if across_lanes else lanes) for n in summed)

    @cuda.jit(device=True)
    def locate(k: int, first: int, team: int, end: int, terms: Span) -> Any:
        return digits_of(first + k * team, terms.radices), first + k * team < end

    @cuda.jit(device=True)
    def fetch(place: Any, sources: Any) -> Any:
        return each(reads, (sources,), place[0], place[1])

    @cuda.jit(device=True)
    def term(dtype: str, value: Vector, inside: bool) -> Vector:
        return where(inside, stretched(lanes, convert(dtype, value)), 0)

    @cuda.jit(device=True)
    def finish(place: Any, operands: Any, targets: Any, numbers: Any) -> Any:
        values = evaluate(structure, operands, numbers)
        each(write_whole, (picked(targets, whole), picked(values, whole)), place[0], place[1])
        return each(term, (dtypes, picked(values, summed)), place[1])

    @cuda.jit
    def kernel(operands: Any, results: Any, numbers: Any, kept: Span, terms: Span, teams: Teams) -> None:
        thread, (part, group) = cuda.threadIdx.x, divmod(cuda.blockIdx.x, teams.groups)
        team = 1 << teams.high - teams.low
        member = thread >> teams.low & team - 1
        item = group * (THREADS // team) + (thread >> teams.high << teams.low | thread & (1 << teams.low) - 1)
        digits, start = digits_of(min(item, kept.items - 1), kept.radices), part * teams.span
        sources, targets = each(starts, (operands,), digits), each(cursor_of, (results,), digits)
        totals, end = each(zeros, (Totals,)), start + min(teams.span, terms.items - start) if item < kept.items else 0
        for first in range(start + member, end, team * depth):
            places = each(locate, (turns,), first, team, end, terms)
            held = each(fetch, (places,), sources)
            totals = each(added, (totals, each(added, each(finish, (places, held), targets, numbers))))
        values = each(team_totals, (totals,), teams, member)
        each(write_sums, (picked(targets, summed), values), (part,), member == 0 and item < kept.items)

    return kernel
