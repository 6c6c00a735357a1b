"""What happens to a result between the accumulator and memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from numdnn.backend import IDENTITY, Activation
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.matmul import Matmul

P = TypeVar("P", Conv, Matmul)


def formula_of(activation: Activation) -> str:
    """For a kernel that is worth compiling again, to leave out the clamp that does nothing."""
    return "identity" if activation == IDENTITY else activation.formula


def as_own_residual(problem: P) -> P:
    """Where it can, a result that accumulates becomes its own residual."""
    if problem.accumulate and problem.residual is None and problem.activation == IDENTITY:
        return replace(problem, residual=problem.y, accumulate=False)
    return problem
