"""The bounds of sums and products."""

from __future__ import annotations

from ..._numbers import Values
from ...testing._terms import Terms, positive_sum
from .problems import Add, Multiply


def add(problem: Add, terms: Terms) -> Values:
    return {"y": terms.doubt("a") + abs(problem.alpha) * terms.doubt("b")}


def multiply(problem: Multiply, terms: Terms) -> Values:
    return {"y": terms.doubt("a") * abs(terms.values["b"]) + terms.errors["b"] * abs(terms.values["a"])}


sum = positive_sum
