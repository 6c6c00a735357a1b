"""Planning Map and MapEach."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from numdnn.backend import Planner
from numdnn.backend.problems.elementwise import MapEach

from ...arguments import PARAMETER_WORDS, Long, Table
from ...gpu import gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div, round_up
from ...target import WARP
from .geometry import THREADS, Bound, Span, steps_of
from .work import Work, in_one_order, in_vectors, is_index, strided

_RANK = 4
_DEPTH, _BYTES = 4, 128  # The most vectors of an array, and bytes of all, that a thread has under way.
_BUSY = 1024  # Threads on each multiprocessor. A smaller Map is quicker with fewer vectors for each.
_NUMBERS = 32  # The most that leave room for tables among the parameters.
_LONGEST = 1 << 24  # Elements of one Map in a table. A longer one hides the cost of a launch.


def plan_map(work: Work, plan: Planner) -> None:
    if math.prod(work.shape):
        with in_one_order(plan, work) as ordered:
            _launch(ordered, plan)


def _walked_axis(work: Work, sizes: Sequence[int]) -> int:
    """That along which the most is broadcast, or else the longest. A warp needs runs of the innermost to itself."""

    def merit(axis: int) -> tuple[int, int]:
        return sum(t.itemsize * (1 + bool(t.strides[-1])) for t in work.operands if not t.strides[axis]), sizes[axis]

    is_long = len(sizes) == 1 or sizes[-1] >= WARP * _DEPTH
    return max(range(len(sizes) - (not is_long)), key=merit)


def _launch(work: Work, plan: Planner) -> None:
    lanes = work.lanes()
    sizes = in_vectors(work.shape, lanes, of_sizes=True)
    if cut := work.cut(math.prod(sizes)):
        for piece in cut[1]:
            _launch(piece, plan)
        return
    axis = _walked_axis(work, sizes)
    body, size = work.body(lanes, [axis], _BYTES, _DEPTH), sizes[axis]
    gap = ceil_div(size, max(1, min(body.depth, math.prod(sizes) // (_BUSY * gpu_of(plan).multiprocessors))))
    sizes[axis] = gap = round_up(gap, WARP) if gap > WARP * WARP else gap  # So that a warp's runs start on cache lines.
    steps = [in_vectors(tensor.strides, lanes) for tensor in work.tensors]
    arrays = [
        strided(t, steps_of(own, _RANK), (Long(own[axis] * gap),)) for t, own in zip(work.tensors, steps, strict=True)
    ]
    bound = Bound(steps_of([int(other == axis) for other in range(len(sizes))], _RANK), Long(gap), Long(size))
    span, count = Span.of(sizes, _RANK), len(work.operands)
    kernel, blocks = Kernel("elementwise.map.strided", (body,), THREADS), ceil_div(span.items, THREADS)
    launch(plan, kernel, blocks, tuple(arrays[:count]), tuple(arrays[count:]), work.numbers, span, bound)


def plan_each(problem: MapEach, plan: Planner) -> None:
    tabled = []
    for work in (Work.of(one.expr, one.inputs, one.results) for one in problem.maps() if one.results[0].size):
        if work.shape[0] > _LONGEST or len(work.numbers) > _NUMBERS or any(map(is_index, work.operands)):
            plan_map(work, plan)
        else:
            tabled.append(work)
    most = (PARAMETER_WORDS - _NUMBERS) // (len(tabled[0].tensors) + 1) if tabled else 1
    for first in range(0, len(tabled), most):
        _launch_table(tabled[first : first + most], most, plan)


def _launch_table(works: Sequence[Work], most: int, plan: Planner) -> None:
    """The tables always have room for `most` Maps, so that any count shares one kernel."""
    lanes = works[0].full_lanes()
    model = works[0].with_tensors([plan.scratch((lanes,), tensor.dtype) for tensor in works[0].tensors])
    body = model.body(lanes, [0], _BYTES, _DEPTH)
    counts = (ceil_div(work.shape[0], THREADS * body.depth * lanes) for work in works)
    *firsts, blocks = itertools.accumulate(counts, initial=0)
    extents = [
        first << 32 | work.shape[0] << 1 | all(t.alignment >= lanes * t.itemsize for t in work.tensors)
        for first, work in zip(firsts, works, strict=True)
    ]
    spare = most - len(works)
    addresses = Table(tuple(tensor for work in (*works, *[works[0]] * spare) for tensor in work.tensors))
    kernel = Kernel("elementwise.map.many", (body, most), THREADS)
    launch(plan, kernel, blocks, addresses, Table((*extents, *[blocks << 32] * spare)), works[0].numbers)
