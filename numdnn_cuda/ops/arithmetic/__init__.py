"""Sums and products of whole tensors."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.arithmetic import Sum

from ...arguments import Long
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.reduction import THREADS, Reduction, sum_channels, sum_in_parts
from ...skeletons.sweep.geometry import DEPTH, ceil_div
from ...target import WARP
from .. import elementwise

_SHORT_ROW = 2048  # A longer one keeps a whole block busy.
_SHORT_COLUMN = 32  # One thread sums it.
_LONG_COLUMN = 1 << 16  # A longer one is worth launches of its own, which sum it in parts.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    if not isinstance(problem, Sum):
        yield from elementwise.propose(problem, gpu)
    elif problem.x.shape[2] == 1:
        yield Candidate("sum/rows", partial(_sum_rows, problem))
    else:
        yield Candidate("sum/columns", partial(_sum_columns, problem))


def _sum_rows(p: Sum, plan: Planner) -> None:
    count, length, _ = p.x.shape
    if length > _SHORT_ROW:
        sum_channels(plan, p.x, p.y, (1, count, length))
        return
    lanes = Reduction.of((1, length, 1), p.x).lanes
    team = WARP if length > WARP * lanes else WARP // DEPTH
    kernel = Kernel("arithmetic.row_sums", (p.x.dtype, lanes, team, THREADS), THREADS)
    launch(plan, kernel, ceil_div(count, THREADS // team), p.x, p.y, Long(count), length)


def _sum_columns(p: Sum, plan: Planner) -> None:
    outer, reduced, inner = p.x.shape
    if reduced <= _SHORT_COLUMN:
        lanes = Reduction.of((1, inner, 1), p.x, p.y).lanes
        kernel = Kernel("arithmetic.column_sums", (p.x.dtype, lanes, THREADS), THREADS)
        launch(plan, kernel, ceil_div(p.y.size, THREADS * lanes), p.x, p.y, Long(p.y.size), reduced, Long(inner))
    elif outer > 1 and reduced <= _LONG_COLUMN:
        sum_in_parts(plan, p.x, p.y, (outer * reduced, inner, 1))
    else:
        for index in range(outer):
            sum_channels(plan, p.x.slice(0, index, 1), p.y.slice(0, index, 1), (reduced, inner, 1))
