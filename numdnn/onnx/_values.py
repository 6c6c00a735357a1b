"""What the operators are written in, beside numdnn's public functions. Each gives a new value, or a view."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import numdnn

from .._errors import ArgumentError
from .._numbers import AS_BITS, decode
from ..backend import FLOATS, Expr, Order, Tensor, accumulator_dtype
from ..backend.expr import number
from ..backend.planner import scratch
from ..backend.tensor import Shape
from ._lowering import Origin, lowering

Numbers = Tensor | Sequence[Any]  # An input in later opsets, and an attribute in earlier ones.


def require(condition: object, mistake: str) -> None:
    if not condition:
        raise ArgumentError(mistake)


def with_absent(inputs: Sequence[Any], count: int) -> list[Any]:
    """So many of a node's inputs, with None for those that it leaves out."""
    return [*inputs, *[None] * count][:count]


def values(x: Numbers | float) -> np.ndarray:
    """Of something that has to be known when the plan is made."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    stored = lowering().folder.values(x)
    return decode(stored, x.dtype) if x.dtype in AS_BITS else stored


def listed(x: Numbers | None) -> list[Any]:
    return [] if x is None else values(x).ravel().tolist()


def is_constant(x: Tensor) -> bool:
    return lowering().folder.is_constant(x)


def scalar(x: Tensor | float | None) -> Any:
    """The number, if it is a constant with one value throughout. Anything else stays."""
    if isinstance(x, Tensor) and x.size and not any(x.strides) and is_constant(x):
        return values(x.view((), ())).item()
    return x


def origin_of(x: Tensor | None, *ops: str) -> Origin | None:
    """The node that made it, if that is one of these."""
    origin = lowering().origins.get(id(x))
    return origin if origin and origin.op in ops else None


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_of(axes: Numbers, rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in listed(axes)]
    require(len(set(found)) == len(found), f"the axes {listed(axes)} repeat")
    return found


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    sizes = [set(sizes) - {1} or {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    require(all(len(each) == 1 for each in sizes), f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(each.pop() for each in sizes)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    require(common_shape(x.shape, tuple(shape)) == tuple(shape), f"the shape {x.shape} does not broadcast to {shape}")
    return x.broadcast(shape)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shaped to broadcast along one axis."""
    return reshaped(vector, (vector.size, *(1,) * (rank - axis - 1)))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def flipped(x: Tensor, axis: int) -> Tensor:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    require(math.prod(shape) == x.size, f"the shape {x.shape} cannot become {tuple(shape)}")
    return x.try_reshape(shape) or lowering().dense(x).reshape(*shape)


def channels_last(x: Tensor) -> Tensor:
    """Which dense convolutions are quickest on. The order spreads from here, since results follow their inputs."""
    return x if x.ndim < 3 or x.shape[1] == 1 or x.channels_last else lowering().dense(x, None, last_order(x))


def last_order(x: Tensor) -> Order:
    return (0, *range(2, x.ndim), 1)


def computed(function: Callable[..., Expr | float], *inputs: Tensor, dtype: str | None = None) -> Tensor:
    """One Map, of the first input's dtype by default. An axis along which nothing varies stays a broadcast."""
    shape = common_shape(*(x.shape for x in inputs))
    given = [scalar(x) for x in inputs]
    tensors = [x.broadcast(shape) for x in given if isinstance(x, Tensor)]
    distinct = [size if any(x.strides[axis] for x in tensors) else min(size, 1) for axis, size in enumerate(shape)]
    tensors = [x.view(distinct, x.strides) for x in tensors]

    def term(*operands: Expr) -> Expr | float:
        rest = iter(operands)
        pairs = zip(inputs, given, strict=True)
        return function(*(next(rest) if isinstance(value, Tensor) else number(value, x.dtype) for x, value in pairs))

    result = scratch(distinct, dtype or inputs[0].dtype, _order_of(tensors))
    return lowering().map(result, term, *tensors).broadcast(shape)


def _order_of(tensors: Sequence[Tensor]) -> Order | None:
    """That of the one with the most elements of its own."""

    def weight(x: Tensor) -> tuple[int, bool]:
        return math.prod(size for size, step in zip(x.shape, x.strides, strict=True) if step), not is_constant(x)

    return max(tensors, key=weight).order if tensors else None


def converted(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else computed(lambda x: x, x, dtype=dtype)


def filled(value: float, shape: Sequence[int], dtype: str) -> Tensor:
    return lowering().fill(value, scratch((), dtype)).broadcast(shape)


def summed(function: Callable[..., Expr], shape: Shape, *inputs: Tensor) -> Tensor:
    """The sums of `function(*inputs)` that have this shape, in a dtype as wide as they were added in."""
    x = inputs[0]
    dtype = accumulator_dtype(x.dtype) if x.dtype in FLOATS else "int64"
    return lowering().sum(scratch(shape, dtype, x.order), function, *inputs) if x.size else filled(0, shape, dtype)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape != (0,)] or parts  # Exporters join such a placeholder to anything.
    axis = axis_of(axis, parts[0].ndim)
    others = {(part.ndim, with_size(part.shape, axis, 0)) for part in parts}
    require(len(others) == 1, f"the shapes {[part.shape for part in parts]} cannot be joined on axis {axis}")
    if len(parts) == 1:
        return replace(parts[0])
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return lowering().concatenate(parts, axis, scratch(shape, parts[0].dtype, _order_of(parts)))


def taken(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, whose result keeps the memory order of `x`."""
    order, extra = x.order, indices.ndim - 1
    y = numdnn.take(x.permute(*order), indices, order.index(axis))
    spans = (range(axis, axis + indices.ndim) if at == axis else [at + extra * (at > axis)] for at in order)
    return y.permute(*np.argsort([at for span in spans for at in span]).tolist())
