"""What every convolution does with its sums: scales, bias, residual, activation and requantising."""

from __future__ import annotations

from numdnn.backend import Planner, Tensor
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.matmul import Matmul
from numdnn.backend.problems.quantized import QuantizedConv

from ...encoding import number_words
from ...launch import Absent
from ..blocking import channel_vector, strides_of
from .geometry import Epilogue, Scaling


def epilogue(conv: Conv | Matmul) -> Epilogue:
    scaling = Scaling(conv.scale, 1 / conv.y_scale, conv.y_zero_point) if isinstance(conv, QuantizedConv) else Scaling()
    residual = conv.residual is not None, strides_of(conv.residual if isinstance(conv, Conv) else None)
    a, b = conv.activation.arguments
    a, numbers = (0.0, number_words(a)) if conv.activation.function else (a, ())
    return Epilogue(a, b, numbers, conv.accumulate, *residual, scaling)


def ending(conv: Conv) -> tuple[str, ...]:
    """What a kernel compiles in of the epilogue: the activation, and the dtype of an 8-bit convolution's result."""
    return (conv.activation.formula, conv.y.dtype) if isinstance(conv, QuantizedConv) else (conv.activation.formula,)


def operands(plan: Planner, conv: Conv, weights: Tensor | Absent) -> list[Tensor | Absent | list[Tensor | Absent]]:
    """The first pointers of every forward kernel."""
    bias, absent = (channel_vector(plan, vector, conv.x) for vector in (conv.bias, None))
    if isinstance(conv, QuantizedConv):
        return [conv.x, weights, bias, channel_vector(plan, conv.scales, conv.y), conv.y, []]
    first, affine = (absent, [conv.scales, bias]) if conv.scales else (bias, [absent, absent])
    return [conv.x, weights, first, conv.residual or Absent(conv.y.dtype), conv.y, affine]
