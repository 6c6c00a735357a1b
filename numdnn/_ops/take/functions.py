"""Gathering along an axis by indices, as an embedding does."""

from __future__ import annotations

import math
from typing import Any

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ...backend.tensor import Shape
from ..arguments import axis_index, check_float, check_matches, refuse_float8
from ..elementwise.problems import Zero
from ..gradients import Form, accumulating_gradient, wanted, with_gradient
from ..registry import register
from .problems import INDEX_DTYPES, Take, TakeBackward


def take(x: Any, indices: Any, axis: int = 0, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """The parts of `x` at `indices` along an axis, as NumPy's `take`. An embedding is `take(table, tokens)`.

    x: an array of any dtype.
    indices: an array of int64 or int32, whose axes replace that one. A negative index counts from the end.
        One that is out of range is an error on the CPU. On a GPU it gives NaN, or 0 if `x` is not of floats.
    axis: the axis of `x` that they index.
    """
    return execute(_TAKE, (x, indices), (axis, True, -1), out, accumulate, save)


def _three(shape: Shape, axis: int, middle: int) -> Shape:
    return math.prod(shape[:axis]), middle, math.prod(shape[axis + 1 :])


def _read(call: Description, tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.try_reshape(shape) or call.copy(tensor).reshape(*shape)


def _written(call: Description, tensor: Tensor, shape: Shape, accumulate: bool = False) -> Tensor:
    return tensor.try_reshape(shape) or call.staged(tensor, read=accumulate).reshape(*shape)


def _describe(call: Description, x: Tensor, indices: Tensor | None, axis: Any, from_end: bool, frozen: int) -> None:
    """The index `frozen`, if it is not -1, gets no gradient."""
    if indices is None:
        raise ArgumentTypeError("indices must be an array, not None")
    if indices.dtype not in INDEX_DTYPES:
        raise ArgumentTypeError(f"indices is {indices.dtype}, and must be {' or '.join(INDEX_DTYPES)}")
    refuse_float8(x)
    if not x.ndim:
        raise ArgumentError("x has shape (), and must have an axis")
    axis = axis_index(axis, x.ndim)
    if indices.size and not x.shape[axis]:
        raise ArgumentError(f"x has shape {x.shape}, so no indices are in range of axis {axis}")
    y = call.result((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if y.size:
        source, flat = _read(call, x, _three(x.shape, axis, x.shape[axis])), _read(call, indices, (indices.size,))
        target = _written(call, y, _three(x.shape, axis, indices.size))
        call.run(Take(x=source, indices=flat, y=target, from_end=from_end))
    call.stackable([x if axis else indices], axis and axis + 1, from_end, frozen)
    call.save([indices], Form.of(x), axis, from_end, frozen)


def _describe_backward(
    call: Description, dy: Tensor, indices: Tensor, needs: Any, x: Form, axis: int, from_end: bool, frozen: int
) -> None:
    check_matches(dy, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    check_float(dy)
    dx, accumulate = accumulating_gradient(call, *wanted(needs, x=x))
    if dx is None or not dy.size:
        if dx is not None and not accumulate:
            call.run(Zero(y=dx))
        return
    source, flat = _read(call, dy, _three(x.shape, axis, indices.size)), _read(call, indices, (indices.size,))
    target = _written(call, dx, _three(x.shape, axis, x.shape[axis]), accumulate)
    call.run(TakeBackward(dy=source, indices=flat, dx=target, from_end=from_end, frozen=frozen, accumulate=accumulate))


_TAKE = with_gradient(Op("take", _describe, ("x", "indices")), _describe_backward, "indices")

register(take, _TAKE)
