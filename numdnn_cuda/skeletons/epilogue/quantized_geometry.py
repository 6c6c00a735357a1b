"""What happens to a sum of bytes between the accumulator and memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import Tensor, accumulator_dtype
from numdnn.backend.problems.quantized import RANGES, QuantizedConv

from ...arguments import Single, optional


def sum_dtype(dtype: str) -> str:
    """The type in which products of `dtype` are added."""
    return "int32" if dtype in RANGES else accumulator_dtype(dtype)


class Scaling(NamedTuple):
    """`activation((sum + corrections) * gain * scales + bias * bias_gain) * after`. Any array may be null."""

    corrections: Any
    scales: Any
    bias: Any
    gain: float
    bias_gain: float
    a: float  # The activation's run-time arguments.
    b: float
    after: float
    zero_point: float  # The result's.

    @classmethod
    def of(cls, problem: QuantizedConv, corrections: Tensor | None = None) -> Scaling:
        """A clamp commutes with the result's scale, which then costs nothing for each element."""
        steps, commutes = 1 / problem.y_scale, problem.activation.formula == "clamp"
        before, after = (steps, 1.0) if commutes else (1.0, steps)
        a, b = (value * before for value in problem.activation.arguments)
        arrays = optional(corrections, "int32"), optional(problem.scales, "float32"), optional(problem.bias, "float32")
        return cls(*arrays, *map(Single, (problem.scale * before, before, a, b, after, problem.y_zero_point)))


class Requantization(NamedTuple):
    """What a kernel compiles in of that, in place of an activation's formula."""

    formula: str  # "identity" if there is neither an activation nor a zero point, "relu" to clamp bytes from 0.
    dtype: str  # The result's.

    @classmethod
    def of(cls, problem: QuantizedConv) -> Requantization:
        activation, dtype = problem.activation, problem.y.dtype
        if activation.kind == "identity" and not problem.y_zero_point:
            return cls("identity", dtype)
        from_zero = activation.formula == "clamp" and activation.arguments[0] == 0 and dtype in RANGES
        return cls("relu" if from_zero else activation.formula, dtype)
