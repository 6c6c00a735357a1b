"""The arguments that the norms' kernels share."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Long, real
from ..epilogue.geometry import PerChannel


class Runs(NamedTuple):
    """The values that share a mean: `number` runs, `step` apart, each of `length` adjacent ones."""

    number: Long
    step: Long
    length: Long
    share: float  # Of one value in their mean.

    @classmethod
    def of(cls, number: int, step: int, length: int) -> Runs:
        return cls(Long(number), Long(step), Long(length), 1 / (number * length))


class Affine(NamedTuple):
    """All that takes `x` to `y`."""

    mean: Any
    rstd: Any
    weight: PerChannel
    bias: PerChannel
    a: float  # The activation's run-time arguments.
    b: float

    @classmethod
    def of(cls, problem: Any, arguments: tuple[float, float]) -> Affine:
        dtype = problem.x.dtype
        weight, bias = (PerChannel.of(parameter, dtype) for parameter in (problem.weight, problem.bias))
        return cls(problem.mean, problem.rstd, weight, bias, real(arguments[0], dtype), real(arguments[1], dtype))
