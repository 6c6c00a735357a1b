"""Sums and products of whole tensors."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype, coalesce
from numdnn.backend.problems.arithmetic import Add, Multiply, Sum

from ...device import CpuDevice
from ...launch import Private, Work, launch
from ...skeletons.blocking import ITEM_ELEMENTS, cut
from ...skeletons.reduction import channel_tile, sum_channels
from ...skeletons.reduction.geometry import Rows
from .geometry import Binary, Columns, Steps

_SUMMED_COLUMNS = 1024  # Their totals stay in the first cache.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Add | Multiply):
        yield Candidate(problem.op, partial(_binary, problem))
    elif isinstance(problem, Sum):
        yield Candidate("sum/rows" if problem.x.shape[2] == 1 else "sum/columns", partial(_sum, problem))


def _steps(matrices: Tensor) -> Steps:
    *outer, row, column = matrices.strides
    return Steps(tuple(outer[::-1]), row, column)


def _binary(problem: Add | Multiply, plan: Planner) -> None:
    order, dtype = problem.y.order, accumulator_dtype(problem.y.dtype)
    last = next((axis for axis in reversed(order) if problem.y.shape[axis] > 1), None)
    apart = [name for name, t in problem.tensors.items() if last is not None and t.strides[last] not in (0, 1)]
    with plan.staged(problem, **dict.fromkeys(apart, order)) as p:
        tensors = coalesce(*(tensor.permute(*order) for tensor in (p.a, p.b, p.y)))
        a, b, y = (tensor.broadcast((1, *tensor.shape)) if tensor.ndim == 1 else tensor for tensor in tensors)
        (*sizes, height, width), shape = y.shape, channel_tile(plan, dtype)
        columns = cut(width, ITEM_ELEMENTS, shape.columns)
        rows, alpha = cut(height, ITEM_ELEMENTS // columns.block), p.alpha if isinstance(p, Add) else 1.0
        g = Binary(rows, columns, len(sizes), tuple(sizes[::-1]), _steps(a), _steps(b), _steps(y), alpha)
        work = Work(math.prod(sizes) * rows.blocks * columns.blocks, p.bytes_moved)
        launch(plan, "arithmetic.binary", (shape, dtype, isinstance(p, Multiply)), work, g, [a, b, y])


def _sum(p: Sum, plan: Planner) -> None:
    (outer, reduced, inner), dtype = p.x.shape, accumulator_dtype(p.x.dtype)
    shape = channel_tile(plan, dtype)
    if outer == 1 and inner > 1:
        sum_channels(plan, p.x.reshape(reduced, inner), False, p.y)
    elif inner == 1 and reduced > ITEM_ELEMENTS:
        sum_channels(plan, p.x.reshape(1, outer, reduced), True, p.y)
    elif inner == 1:
        rows = Rows(cut(outer, ITEM_ELEMENTS // reduced), reduced, 1.0)
        launch(plan, "reduction.row_sums", (shape, dtype), Work(rows.rows.blocks, p.bytes_moved), rows, [p.x, p.y])
    else:
        columns = cut(inner, _SUMMED_COLUMNS, shape.columns)
        g = Columns(cut(outer, ITEM_ELEMENTS // (reduced * columns.block)), reduced, columns)
        work, totals = Work(g.matrices.blocks * columns.blocks, p.bytes_moved), Private(columns.block, "float64")
        launch(plan, "arithmetic.column_sums", (shape, dtype), work, g, [p.x, p.y, totals])
