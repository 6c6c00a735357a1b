"""The bounds of the 8-bit problems."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._numbers import Values
from ...backend import FLOAT8
from ...testing._terms import Terms, activated
from ..conv.reference import sums_of
from ..elementwise import activations
from . import reference as integers
from .problems import Dequantize, Quantize, QuantizedConv


def _is_power_of_two(scale: Any) -> Any:
    return np.frexp(scale)[0] == 0.5


def _rounded(nearest: Callable[[np.ndarray], np.ndarray], x: np.ndarray, error: np.ndarray) -> np.ndarray:
    """A quantised value may be off only if its error reaches across a tie."""
    return np.maximum(*(abs(nearest(x + side * error) - nearest(x)) for side in (-1, 1)))


def quantize(problem: Quantize, terms: Terms) -> Values:
    scale, zero_point = integers.parameters(problem, terms.values)
    error = np.where(_is_power_of_two(scale), terms.errors["x"], np.nan_to_num(terms.doubt("x")))
    return {"y": _rounded(lambda x: integers.nearest(x / scale, zero_point, problem.y.dtype), terms.values["x"], error)}


def dequantize(problem: Dequantize, terms: Terms) -> Values:
    scale, _ = integers.parameters(problem, terms.values)
    return {"y": terms.errors["x"] * scale + terms.unit * abs(terms.results["y"]) * ~_is_power_of_two(scale)}


def quantized_conv(problem: QuantizedConv, terms: Terms) -> Values:
    """Integer sums have no error. Nor has what follows, if the scales are powers of two and float32 holds each step."""
    gains, biases = integers.gains(problem, terms.values), integers.biases(terms.values)
    scaled = integers.sums(problem, terms.values) * gains
    total = scaled + biases
    exact = (scaled.astype(np.float32) == scaled) & (total.astype(np.float32) == total)
    exact &= _is_power_of_two(gains) & _is_power_of_two(problem.y_scale)
    error = terms.unit * (abs(scaled) + abs(biases)) * ~exact
    if problem.x.dtype == FLOAT8:
        error += terms.unit * gains * sums_of(problem, abs(terms.values["x"]), abs(terms.values["weight"]))
    error = activated(problem.activation, total, error, terms)
    if problem.y.dtype == "float32":
        return {"y": error}
    return {"y": _rounded(lambda y: integers.stored(problem, y), activations.value(problem.activation, total), error)}
