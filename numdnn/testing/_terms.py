"""What the `bounds` of all families share: how far a problem's outputs may be from exact, before they are rounded.

A bound is `unit` times the sum of the magnitudes of an element's terms, where `unit` is c × eps. To that it adds the
effect of `errors`, which are those that its inputs already have from an earlier problem of the same call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._numbers import Values, magnitude
from .._ops.elementwise import activations
from .._runtime.reference import solve
from ..backend import Activation, Problem


class Terms(NamedTuple):
    values: Values  # Of the inputs.
    errors: Values
    results: Values
    unit: float
    underflow: float  # What a fast exponential may flush to zero.

    def doubt(self, name: str) -> np.ndarray:
        """The error that an input brings into a sum: its own, and that of the arithmetic."""
        return self.unit * abs(self.values[name]) + self.errors[name]

    def doubts(self, *names: str) -> Values:
        return {name: self.doubt(name) for name in names if name in self.values}


def _spread(function: Callable[..., np.ndarray], activation: Activation, x: np.ndarray, error: Any) -> np.ndarray:
    """How much a function changes when its argument is off by `error`."""
    low, middle, high = (function(activation, x + side * error) for side in (-1, 0, 1))
    return np.maximum(abs(low - middle), abs(high - middle))


def activated(activation: Activation, x: np.ndarray, error: np.ndarray, terms: Terms) -> np.ndarray:
    if activation.formula == "clamp":
        return _spread(activations.value, activation, x, error)
    own = terms.unit * abs(activations.value(activation, x)) + terms.underflow * (1 + abs(x))
    return own + _spread(activations.value, activation, x, error + terms.unit * abs(x))


def sloped(activation: Activation, x: np.ndarray, error: np.ndarray, terms: Terms) -> np.ndarray:
    """The error of `dy` times the slope at `x`."""
    own = 0.0 if activation.formula == "clamp" else terms.unit * (1 + magnitude(x))
    slope_error = own + _spread(activations.slope, activation, x, error)
    return magnitude(terms.values["dy"]) * slope_error + terms.errors["dy"] * abs(activations.slope(activation, x))


def positive_sum(problem: Problem, terms: Terms) -> Values:
    """The bound of any problem that adds up its `x` or `dy` with positive weights."""
    return solve(problem, terms.values | terms.doubts("x", "dy"))
