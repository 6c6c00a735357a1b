"""Definitions of the 8-bit problems. Float64 holds their sums exactly."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._numbers import Values, per_channel, rounded
from ...backend import FLOAT8
from ..conv.reference import sums_of
from ..elementwise import activations
from .problems import Dequantize, Quantize, QuantizedConv, Rescale


def quantize(problem: Quantize, values: Values) -> Values:
    scale, zero_point = parameters(problem, values)
    return {"y": nearest(values["x"] / scale, zero_point, problem.y.dtype)}


def dequantize(problem: Dequantize, values: Values) -> Values:
    scale, zero_point = parameters(problem, values)
    return {"y": (values["x"] - zero_point) * scale}


def quantized_conv(problem: QuantizedConv, values: Values) -> Values:
    y = activations.value(problem.activation, sums(problem, values) * gains(problem, values) + biases(values))
    return {"y": stored(problem, y)}


def parameters(problem: Rescale, values: Values) -> tuple[Any, Any]:
    return problem.scale * values.get("scales", 1.0), problem.zero_point + values.get("zero_points", 0)


def nearest(steps: np.ndarray, zero_point: Any, dtype: str) -> np.ndarray:
    if dtype == FLOAT8:
        return rounded(steps, dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.nan_to_num(steps)) + zero_point, limits.min, limits.max)


def sums(problem: QuantizedConv, values: Values) -> np.ndarray:
    return sums_of(problem, values["x"] - problem.x_zero_point, values["weight"])


def gains(problem: QuantizedConv, values: Values) -> np.ndarray:
    return per_channel(problem.scale * values.get("scales", np.ones(1)))


def biases(values: Values) -> np.ndarray:
    return per_channel(values.get("bias", np.zeros(1)))


def stored(problem: QuantizedConv, y: np.ndarray) -> np.ndarray:
    return y if problem.y.dtype == "float32" else nearest(y / problem.y_scale, problem.y_zero_point, problem.y.dtype)
