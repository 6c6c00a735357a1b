"""A batch of products on the plain kernel. A further launch adds what follows the sum."""

from __future__ import annotations

from numdnn.backend import Planner
from numdnn.backend.problems.matmul import Matmul

from ...skeletons.plain import launch_plainly


def build(problem: Matmul, plan: Planner) -> None:
    y, is_last = problem.y, problem.is_bare and not problem.accumulate
    sums = y if is_last else plan.scratch(y.shape, y.dtype, y.order)
    stacks = (tensor.broadcast((1,) * (5 - tensor.ndim) + tensor.shape) for tensor in (problem.a, problem.b, sums))
    launch_plainly(plan, "matmul.plain.multiply", sums, *stacks)
    if not is_last:
        plan.run(problem.epilogue(sums))
