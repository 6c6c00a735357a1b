"""Planning Reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from numdnn.backend import FLOATS, ITEMSIZES, Planner, Tensor, Tensors, expr
from numdnn.backend.problems.elementwise import Map, Reduce, Zero

from ...arguments import Divisor, Long
from ...gpu import gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.sweep.geometry import width_for
from ...target import WARP
from .geometry import THREADS, Span, Strided, Teams, steps_of
from .work import Work, in_one_order, in_vectors, strided

Kinds = tuple[str | None, ...]  # The type that each result is summed in, or None for one of the full shape.

_RANK = 2  # Of the kept axes, and of the summed ones.
_DEPTH, _BYTES = 8, 64  # The most vectors of an array, and bytes of all, that a thread has under way.
_RESIDENT = 3  # Blocks that keep a multiprocessor's loads under way.
_FEW_ROUNDS = 4  # A second launch takes as long as so many waits for memory.
_MOST_ROUNDS = 128  # Of sums in a row, beyond which float32 would drift.
_RUN = 64  # Bytes. Memory is slow to give shorter runs.


def plan_reduce(problem: Reduce, work: Work, plan: Planner) -> None:
    shape = problem.inputs[0].shape
    kinds = tuple(
        None if result.shape == shape else _kind(term.type, result.dtype)
        for term, result in zip(problem.expr.results, problem.results, strict=True)
    )
    if any(kind and result.dtype == "bool" for kind, result in zip(kinds, problem.results, strict=True)):
        _plan_counts(problem, kinds, plan)
    elif math.prod(shape):
        _plan(work, kinds, plan)
    else:
        for result in (result for result in problem.results if result.size):
            plan.run(Zero(y=result))


def _plan_counts(problem: Reduce, kinds: Kinds, plan: Planner) -> None:
    """A sum that is stored as a boolean says whether any term is true."""
    results, terms = list(problem.results), list(problem.expr.results)
    places = [place for place, kind in enumerate(kinds) if kind and results[place].dtype == "bool"]
    for place in places:
        results[place], terms[place] = plan.scratch(results[place].shape, "int64"), expr.cast(terms[place], "int64")
    plan.run(replace(problem, results=Tensors(results), expr=expr.together(*terms)))
    for place in places:
        some = expr.cast(expr.operand(0, "int64"), "bool")
        plan.run(Map(inputs=Tensors([results[place]]), results=Tensors([problem.results[place]]), expr=some))


def _kind(term: str, stored: str) -> str:
    return "int64" if stored not in FLOATS else "float64" if "float64" in (term, stored) else "float32"


def _plan(work: Work, kinds: Kinds, plan: Planner) -> None:
    with in_one_order(plan, work) as ordered:
        _launch(ordered, kinds, plan)


def _launch(work: Work, kinds: Kinds, plan: Planner) -> None:
    kept, summed = _axes(work, kinds)
    lanes, across_lanes = work.lanes(), len(work.shape) - 1 in summed
    sizes = in_vectors(work.shape, lanes, of_sizes=True)
    results, terms = ([sizes[axis] for axis in axes] for axes in (kept, summed))
    count, length = math.prod(results), math.prod(terms)
    if cut := work.cut(max(count, length)):
        _launch_pieces(work, kinds, *cut, plan)
        return
    depth = work.body(lanes, summed, _BYTES, _DEPTH).depth
    narrowest = 0 if across_lanes else _RUN // (lanes * max(tensor.itemsize for tensor in work.streams()))
    teams = _teams(count, length, depth, narrowest, gpu_of(plan).multiprocessors)
    parts, width = ceil_div(length, teams.span), 1 if across_lanes else lanes
    partials = _partials(work, kinds, parts, plan) if parts > 1 else []
    first = _with_part(work, partials, 0) if partials else work

    def array(tensor: Tensor, kind: str | None = None) -> Strided:
        """The one inner step of a sum is that between its parts."""
        steps = in_vectors(tensor.strides, lanes)
        outer, inner = (steps_of([steps[axis] for axis in axes], _RANK) for axes in (kept, summed))
        return strided(tensor, outer, (Long(count * width),) if kind else inner)

    options = first.body(lanes, summed, _BYTES, _DEPTH), kinds, across_lanes
    shared = THREADS * width * max(ITEMSIZES[kind] for kind in kinds if kind)
    kernel = Kernel("elementwise.reduce.sums", options, THREADS, shared_bytes=shared)
    arrays = tuple(map(array, first.operands)), tuple(map(array, first.results, kinds))
    spans = Span.of(results, _RANK), Span.of(terms, _RANK)
    launch(plan, kernel, parts * teams.groups.value, *arrays, work.numbers, *spans, teams)
    if partials:
        _add_parts(work, partials, plan)


def _axes(work: Work, kinds: Kinds) -> tuple[list[int], list[int]]:
    """Those that are kept, and those that are summed."""
    steps = next(result.strides for result, kind in zip(work.results, kinds, strict=True) if kind)
    return [axis for axis, step in enumerate(steps) if step], [axis for axis, step in enumerate(steps) if not step]


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _teams(count: int, length: int, depth: int, narrowest: int, multiprocessors: int) -> Teams:
    """For `count` sums of `length` terms. If the innermost axis is kept, at least `narrowest` threads lie along it."""
    wanted, useful = _RESIDENT * multiprocessors, _power_of_two(ceil_div(length, depth))
    least = 1 if narrowest else min(WARP, useful)
    most = THREADS // min(narrowest or 1, WARP, _power_of_two(count))
    team = min(max(_power_of_two(ceil_div(wanted * THREADS, count)), least), useful, most)
    parts, rounds = 1, ceil_div(length, team * depth)
    if rounds > _MOST_ROUNDS or (rounds > _FEW_ROUNDS and count * team < multiprocessors * THREADS):
        team = min(team, THREADS // width_for(count)) if narrowest else team
        parts = max(wanted // ceil_div(count, THREADS // team), 1)
    span = team * depth * min(ceil_div(length, parts * team * depth), _MOST_ROUNDS)
    low = (THREADS // team).bit_length() - 1 if narrowest else 0
    return Teams(low, low + team.bit_length() - 1, Divisor.of(ceil_div(count, THREADS // team)), span)


def _partials(work: Work, kinds: Kinds, parts: int, plan: Planner) -> list[Tensor | None]:
    """For each sum, scratch with a first axis for its parts."""
    return [
        plan.scratch((parts, *_unstretched(result).shape), kind) if kind else None
        for result, kind in zip(work.results, kinds, strict=True)
    ]


def _unstretched(total: Tensor) -> Tensor:
    return total.view(
        [size if step else 1 for size, step in zip(total.shape, total.strides, strict=True)], total.strides
    )


def _with_part(work: Work, partials: Sequence[Tensor | None], part: int) -> Work:
    """The work with its sums going to one of the parts."""
    results = (
        result if parts is None else parts.view(work.shape, parts.strides[1:], part * parts.strides[0])
        for result, parts in zip(work.results, partials, strict=True)
    )
    return work._replace(results=tuple(results))


def _add_parts(work: Work, partials: Sequence[Tensor | None], plan: Planner) -> None:
    pairs = [(parts, _unstretched(total)) for parts, total in zip(partials, work.results, strict=True) if parts]
    operands, totals = zip(*pairs, strict=True)
    each = expr.together(*(expr.operand(place, parts.dtype) for place, parts in enumerate(operands)))
    _plan(Work.of(each, operands, totals), tuple(parts.dtype for parts in operands), plan)


def _launch_pieces(work: Work, kinds: Kinds, axis: int, pieces: Sequence[Work], plan: Planner) -> None:
    if axis in _axes(work, kinds)[0]:
        for piece in pieces:
            _launch(piece, kinds, plan)
        return
    partials = _partials(work, kinds, len(pieces), plan)
    for part, piece in enumerate(pieces):
        _launch(_with_part(piece, partials, part), kinds, plan)
    _add_parts(work, partials, plan)
