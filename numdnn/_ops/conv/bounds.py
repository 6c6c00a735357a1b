"""The bounds of convolution and its gradients."""

from __future__ import annotations

import numpy as np

from ..._numbers import FORMATS, Values
from ..._runtime.reference import solve
from ...backend import Activation, Problem
from ...testing._terms import Terms, activated
from ..elementwise.bounds import errors_of
from ..norm.bounds import moment_errors
from . import reference as convolutions
from .problems import Conv, ConvBackwardInput, ConvBackwardWeight


def conv(problem: Conv, terms: Terms) -> Values:
    factors = {name: abs(terms.values[name]) for name in ("weight", "scales") if name in terms.values}
    error = convolutions.before_activation(problem, terms.doubts("x", "bias", "residual") | factors)
    if problem.activation.kind != "identity":
        z = convolutions.before_activation(problem, terms.values)
        error = after_activation(problem.activation, z, error, problem.y.dtype, terms)
    if not problem.moments:
        return {"y": error}
    y = terms.results["y"]
    return {"y": error, "moments": moment_errors(y, error + FORMATS[problem.y.dtype].spacing(y), terms.unit)}


def after_activation(activation: Activation, z: np.ndarray, error: np.ndarray, dtype: str, terms: Terms) -> np.ndarray:
    if function := activation.function:  # A backend may store `z`, and leave the function to a Map.
        return errors_of(function, [z], [error + FORMATS[dtype].spacing(z) / 2], z.shape, terms)[0]
    return activated(activation, z, error, terms)


def conv_backward_input(problem: ConvBackwardInput, terms: Terms) -> Values:
    return solve(problem, terms.doubts("dy", "bias") | {"weight": abs(terms.values["weight"])})


def conv_backward_weight(problem: ConvBackwardWeight, terms: Terms) -> Values:
    return solve(problem, terms.doubts("dy") | {"x": abs(terms.values["x"])})


def left_open(problem: Problem, values: Values) -> Values:
    """Masks of the results that have padding times a NaN or an infinity as a term, which may be left out or not."""
    if not isinstance(problem, ConvBackwardWeight) or np.isfinite(values["dy"]).all():
        return {}
    wild = ~np.isfinite(values["dy"])
    inside = solve(problem, {"dy": wild * 1.0, "x": np.ones_like(values["x"])})["dweight"]
    return {"dweight": inside < wild.sum((0, 2, 3, 4)).reshape(*inside.shape[:2], 1, 1, 1, 1)}
