"""The definition of an Expr, in NumPy. Every float is a float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..._numbers import FORMATS, rounded
from ...backend import Activation, Expr
from . import activations

_HELD_AS = {"bool": "bool", "int64": "int64", "float32": "float64", "float64": "float64"}


def evaluate(expr: Expr, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Each result, over all of `shape`."""
    values = values_of(expr, inputs, shape)
    return [np.broadcast_to(values[result], shape) for result in expr.results]


def values_of(expr: Expr, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> dict[Expr, np.ndarray]:
    """Of each term, after those of its arguments."""
    values: dict[Expr, np.ndarray] = {}
    for term in expr.terms():
        if term.op == "operand":
            values[term] = np.asarray(inputs[term.detail], _HELD_AS[term.type])
        elif term.op == "index":
            values[term] = np.arange(math.prod(shape)).reshape(shape)
        elif term.op != "together":
            value = value_of(term, [values[argument] for argument in term.arguments])
            values[term] = np.asarray(value, _HELD_AS[term.type])
    return values


def value_of(term: Expr, arguments: list[np.ndarray]) -> np.ndarray:
    match term.op:
        case "named":
            return arguments[0]
        case "number":
            return rounded(np.asarray(term.detail), term.type) if term.type in FORMATS else term.detail
        case "cast":
            return _cast(arguments[0], term.detail)
        case "erf":
            return np.vectorize(math.erf, [float])(arguments[0])
        case "activate" if term.detail == "clamp":
            x, low, high = arguments
            return np.where(x < low, low, np.where(x > high, high, x))
        case "slope" if term.detail == "clamp":
            dy, x, low, high = arguments
            return np.where((x <= low) | (x >= high), 0.0, dy)
        case "activate":
            return activations.value(Activation(term.detail, arguments[1]), arguments[0])
        case "slope":
            return activations.gradient(Activation(term.detail, arguments[2]), *arguments[:2])
    return getattr(np, term.op)(*arguments)


def _cast(x: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in FORMATS:
        return x.astype(dtype) if dtype == "float32" else rounded(x * 1.0, dtype)
    if dtype != "bool" and x.dtype == float:
        x = np.where(abs(x) < 2.0**63, x, -(2.0**63)).astype("int64")
    return x.astype(dtype)
