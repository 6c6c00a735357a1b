"""Definitions of sums and products."""

from ..._numbers import Values
from ..softmax.reference import row_sums
from .problems import Add, Multiply, Sum


def add(problem: Add, values: Values) -> Values:
    return {"y": values["a"] + problem.alpha * values["b"]}


def multiply(problem: Multiply, values: Values) -> Values:
    return {"y": values["a"] * values["b"]}


def sum(problem: Sum, values: Values) -> Values:
    return {"y": row_sums(values["x"])[:, 0]}
