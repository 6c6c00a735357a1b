"""Builder: the copies, Maps and sums in which the compile backend and the ONNX importer both say their ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from .._ops.elementwise.problems import Map, Reduce
from .._runtime.choosing import Task
from .._runtime.options import Options
from ..backend import FLOATS, Expr, Order, Problem, Tensor, Tensors
from ..backend.expr import apply, cast, number, operand, type_for
from ..backend.planner import scratch


class Builder:
    """A method that is given a result writes it, and returns it."""

    def __init__(self, options: Options) -> None:
        self.tasks: list[Task] = []
        self._options = options

    def run(self, problem: Problem) -> None:
        self.tasks.append(Task(problem, self._options))

    def map(self, result: Tensor, function: Callable[..., Expr | float], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which broadcast."""
        term = function(*(operand(place, x.dtype) for place, x in enumerate(inputs)))
        term = cast(term, type_for(result.dtype)) if isinstance(term, Expr) else number(term, result.dtype)
        self.run(Map(inputs=Tensors(x.broadcast(result.shape) for x in inputs), results=Tensors([result]), expr=term))
        return result

    def sum(self, total: Tensor, function: Callable[..., Expr], *inputs: Tensor) -> Tensor:
        """As `map`, but summed over the axes on which `total` is shorter than the first input."""
        if total.shape == inputs[0].shape:
            return self.map(total, function, *inputs)
        term = function(*(operand(place, x.dtype) for place, x in enumerate(inputs)))
        whole = Tensors(x.broadcast(inputs[0].shape) for x in inputs)
        self.run(Reduce(inputs=whole, results=Tensors([total]), expr=cast(term, type_for(total.dtype))))
        return total

    def copy(self, x: Tensor, result: Tensor) -> Tensor:
        return self.map(result, lambda x: x, x) if result.size else result

    def fill(self, value: Tensor | float, result: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return self.copy(value, result)
        return self.map(result, lambda: value) if result.size else result

    def dense(self, x: Any, dtype: str | None = None, order: Order | None = None) -> Any:
        """`x`, or a copy if it has gaps, another order or another dtype. None stays None."""
        if x is None or (x.is_dense(order) and dtype in (None, x.dtype)):
            return x
        return self.copy(x, scratch(x.shape, dtype or x.dtype, order))

    def concatenate(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor:
        start = 0
        for part in (part for part in parts if part.size):
            self.copy(part, result.slice(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return result

    def pad(self, x: Tensor, sides: Sequence[tuple[int, int]], value: Tensor | float, result: Tensor) -> Tensor:
        """`sides` are before and after each of the last axes. A negative one crops, and must leave something."""
        inside = result
        for axis, (before, after) in zip(range(-1, -x.ndim - 1, -1), reversed(sides), strict=False):
            count = x.shape[axis] + min(before, 0) + min(after, 0)
            self.fill(value, inside.slice(axis, 0, max(before, 0)))
            self.fill(value, inside.slice(axis, max(before, 0) + count, max(after, 0)))
            x, inside = x.slice(axis, max(-before, 0), count), inside.slice(axis, max(before, 0), count)
        self.copy(x, inside)
        return result

    def repeat(self, x: Tensor, counts: Sequence[int], result: Tensor) -> Tensor:
        sizes = (1,) * (len(counts) - x.ndim) + x.shape
        tiles = result.reshape(*(n for pair in zip(counts, sizes, strict=True) for n in pair))
        self.copy(x.reshape(*(n for size in sizes for n in (1, size))), tiles)
        return result


def clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    """With plain numbers for bounds it is an activation, which a layer can take in."""
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    if x.type in FLOATS and not any(isinstance(bound, Expr) for bound in bounds) and bounds[0] <= bounds[1]:
        return apply("activate", x, *bounds, detail="clamp")
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Expr) or abs(exponent) not in (0.5, 1, 2, 3):
        return apply("power", x, exponent)
    raised = apply("sqrt", x) if abs(exponent) == 0.5 else reduce(operator.mul, [x] * int(abs(exponent)))
    return raised if exponent > 0 else 1.0 / raised
