"""Interpolation, in the memory order of `x`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Candidate, Planner, Problem, Proposals, Tensor, sum_dtype
from numdnn.backend.problems.interpolate import Interpolate, InterpolateBackward, Ruler

from ...arguments import check_counts
from ...gpu import Gpu
from ...skeletons.orders import dense_like
from ...skeletons.plain import ending_plainly, launch_plainly
from ...skeletons.resampling import launch_resampling
from .geometry import Axis, Table

_MOST_TERMS = 64  # For one thread to gather. With more, a pass for each axis reads less.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Interpolate | InterpolateBackward)
    last = (problem.x if isinstance(problem, Interpolate) else problem.dx).channels_last
    tiled = Candidate(f"interpolate/{'nhwc' if last else 'nchw'}", partial(_resample, problem, last))
    return ending_plainly(problem, [tiled], _plainly)


def _rulers(problem: Any) -> list[Ruler]:
    source, target = problem.tensors.values()
    check_counts(*source.shape[2:], *target.shape[2:])  # A Ruler multiplies them.
    return problem.rulers(*((source, target) if isinstance(problem, Interpolate) else (target, source)))


def _tabulate(plan: Planner, rulers: list[Ruler], dtype: str, backward: bool) -> tuple[Table, ...]:
    def table(ruler: Ruler) -> Table:
        spans = plan.scratch((ruler.inputs if backward else ruler.outputs, 2), "int32")
        lows, weights = plan.scratch((ruler.outputs,), "int32"), plan.scratch((ruler.outputs, ruler.taps), dtype)
        return Table(ruler, spans, lows, weights)

    tables = tuple(map(table, rulers))
    longest = max((part for table in tables for part in (table.spans, table.lows)), key=lambda part: part.shape[0])
    launch_plainly(plan, "interpolate.plain.tabulate", longest, tables, backward)
    return tables


def _plainly(problem: Interpolate | InterpolateBackward, plan: Planner) -> None:
    (source, target), backward = problem.tensors.values(), isinstance(problem, InterpolateBackward)
    tables = _tabulate(plan, _rulers(problem), "float64", backward)
    launch_plainly(plan, "interpolate.plain.resample", target, source, target, tables, backward)


def _resample(problem: Any, last: bool, plan: Planner) -> None:
    backward = isinstance(problem, InterpolateBackward)
    with dense_like(plan, problem, problem.dx if backward else problem.x) as p:
        (source, target), rulers = p.tensors.values(), _rulers(p)
        terms = [ruler.readers if backward else ruler.taps for ruler in rulers]
        pending = sorted(range(3), key=lambda axis: (terms[axis] == 1, target.shape[2 + axis] > source.shape[2 + axis]))
        while math.prod(terms) > max(_MOST_TERMS, *terms):
            axis = pending.pop(0)
            shape = (*source.shape[: 2 + axis], target.shape[2 + axis], *source.shape[3 + axis :])
            between = plan.scratch(shape, "float32", CHANNELS_LAST if last else CHANNELS_FIRST)
            alone = [ruler if at == axis else _idle(shape[2 + at]) for at, ruler in enumerate(rulers)]
            _pass(plan, source, between, alone, terms[axis], last, backward)
            source, rulers[axis], terms[axis] = between, _idle(shape[2 + axis]), 1
        _pass(plan, source, target, rulers, math.prod(terms), last, backward)


def _idle(size: int) -> Ruler:
    return Ruler.of(size, size, False, False)


def _pass(
    plan: Planner, source: Tensor, target: Tensor, rulers: list[Ruler], terms: int, last: bool, backward: bool
) -> None:
    wide = sum_dtype(source.dtype, terms)
    axes = tuple(Axis(table.ruler.taps, *table[1:]) for table in _tabulate(plan, rulers, wide, backward))
    launch_resampling(plan, "interpolate.resample", (backward,), wide, last, source, target, axes)
