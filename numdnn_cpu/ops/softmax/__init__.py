"""Softmax, with vectors along the reduced axis if that is the innermost, and otherwise across it."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, accumulator_dtype
from numdnn.backend.problems.softmax import CrossEntropy, Softmax, SoftmaxBackward

from ...device import CpuDevice
from ...launch import Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, ceil_div, cut
from ...skeletons.geometry import Cut
from .geometry import Logits, Softmaxes

_VECTORS = 2
_EXP_FLOPS = 64  # An exponential takes as long as so many in a matrix product.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Softmax | SoftmaxBackward):
        yield Candidate("softmax/rows" if problem.y.shape[2] == 1 else "softmax/columns", partial(_softmax, problem))
    elif isinstance(problem, CrossEntropy):
        yield Candidate("cross_entropy", partial(_cross_entropy, problem))


def _softmax(problem: Softmax | SoftmaxBackward, plan: Planner) -> None:
    (outer, reduced, inner), dtype = problem.y.shape, accumulator_dtype(problem.y.dtype)
    variant = variant_of(plan)
    shape = variant.shape(1, _VECTORS if inner == 1 else variant.tiles[0][1], dtype)
    columns = Cut(inner, shape.columns, ceil_div(inner, shape.columns))
    g = Softmaxes(cut(outer, ITEM_ELEMENTS // (reduced * min(inner, shape.columns))), reduced, columns, problem.log)
    work = Work(g.outer.blocks * columns.blocks, problem.bytes_moved, problem.y.size * _EXP_FLOPS)
    options, tensors = (shape, dtype, inner == 1), list(problem.tensors.values())
    if isinstance(problem, Softmax):
        launch(plan, "softmax.forward", (*options, problem.y.dtype == dtype), work, g, tensors)
    else:
        launch(plan, "softmax.backward", options, work, g, tensors)


def _cross_entropy(problem: CrossEntropy, plan: Planner) -> None:
    x, dtype = problem.x, problem.loss.dtype
    g = Logits(cut(x.shape[0], ITEM_ELEMENTS // x.shape[1]), x.strides[0], x.shape[1])
    shape, work = variant_of(plan).shape(1, _VECTORS, dtype), Work(g.rows.blocks, x.nbytes, x.size * _EXP_FLOPS)
    launch(plan, "softmax.cross_entropy", (shape, dtype), work, g, list(problem.tensors.values()))
