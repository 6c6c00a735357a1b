"""The bound of the matrix product."""

from __future__ import annotations

from ..._numbers import Values, magnitude
from ...testing._terms import Terms
from ..conv.bounds import after_activation
from .problems import Matmul
from .reference import before_activation


def matmul(problem: Matmul, terms: Terms) -> Values:
    error = before_activation(terms.doubts("a", "bias", "residual") | {"b": abs(terms.values["b"])})
    if terms.errors["b"].any():
        error = error + magnitude(terms.values["a"]) @ terms.errors["b"]
    if problem.activation.kind != "identity":
        error = after_activation(problem.activation, before_activation(terms.values), error, problem.y.dtype, terms)
    return {"y": error}
