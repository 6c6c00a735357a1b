"""Convolution and its gradients on the plain kernels. Further launches add what follows the sum."""

from __future__ import annotations

from numdnn.backend import IDENTITY, Planner, Tensor, Tensors, expr
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Map, Transform

from ...gpu import gpu_of
from ...skeletons.blocking import ceil_div
from ...skeletons.plain import launch_plainly
from .roles import AnyPass, sum_over_parts

_BUSY_THREADS = 2048  # For each multiprocessor.
_FEWEST_PIXELS = 32  # That make a part of a weight gradient worth adding up.
_MOST_PARTS = 1024  # One block adds them up, and a longer sum would drift.


def build(problem: AnyPass, plan: Planner) -> None:
    if isinstance(problem, ConvBackwardWeight):
        _correlate(problem, plan)
        return
    if isinstance(problem, Conv):
        name, source, target = "convolve", problem.x, problem.y
        residual, activation = problem.residual, problem.activation
    else:
        name, source, target = "input_gradient", problem.dy, problem.dx
        residual, activation = None, IDENTITY
    is_in_use = problem.accumulate or residual is not None  # The target may be the residual.
    sums = plan.scratch(target.shape, target.dtype, target.order) if is_in_use else target
    launch_plainly(plan, f"conv.plain.{name}", sums, source, problem.weight, sums, problem.window)
    if scales := getattr(problem, "scales", None):
        factors = Tensors([sums, scales.reshape(scales.size, 1, 1, 1).broadcast(sums.shape)])
        product = expr.operand(0, sums.dtype) * expr.operand(1, sums.dtype)
        plan.run(Map(inputs=factors, results=Tensors([sums]), expr=product))
    bias = problem.bias and problem.bias.reshape(problem.bias.size, 1, 1, 1).broadcast(sums.shape)
    for term in filter(None, (bias, residual)):
        plan.run(Transform(x=term, y=sums, accumulate=True))
    if activation != IDENTITY:
        function = expr.activated(activation, expr.operand(0, sums.dtype))
        plan.run(Map(inputs=Tensors([sums]), results=Tensors([sums]), expr=function))
    if is_in_use:
        plan.run(Transform(x=sums, y=target, accumulate=problem.accumulate))


def _correlate(problem: ConvBackwardWeight, plan: Planner) -> None:
    pixels, busy = problem.dy.size // problem.dy.shape[1], _BUSY_THREADS * gpu_of(plan).multiprocessors
    count = max(min(ceil_div(busy, problem.dweight.size), pixels // _FEWEST_PIXELS, _MOST_PARTS), 1)

    def write(first: Tensor) -> None:
        parts = first.view((count, *first.shape), (first.size, *first.strides))
        launch_plainly(plan, "conv.plain.weight_gradient", parts, problem.dy, problem.x, parts, problem.window)

    sum_over_parts(plan, problem, None, count, write)
