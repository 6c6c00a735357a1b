"""The bounds of copies and activations."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values
from ...backend import Problem
from ...testing._terms import Terms, activated, sloped
from .problems import Activate, ActivateBackward, Transform


def transform(problem: Transform, terms: Terms) -> Values:
    return {"y": terms.errors["x"] if problem.scale == 1 else terms.doubt("x") * abs(problem.scale)}


def zero(problem: Problem, terms: Terms) -> Values:
    return {name: np.zeros(result.shape) for name, result in terms.results.items()}


def activate(problem: Activate, terms: Terms) -> Values:
    return {"y": activated(problem.activation, terms.values["x"], terms.errors["x"], terms)}


def activate_backward(problem: ActivateBackward, terms: Terms) -> Values:
    return {"dx": sloped(problem.activation, terms.values["x"], terms.errors["x"], terms)}
