"""Concatenation."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ..arguments import axis_index, check_float, check_given, check_matches
from ..elementwise.problems import Transform
from ..gradients import Form, accumulating_gradient, wanted
from ..registry import register


class ConcatGradients(NamedTuple):
    """A tuple with the gradient of each array, or None if they are not needed."""

    arrays: Any


def concat(arrays: Any, axis: int, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """Join arrays along an axis that they have.

    arrays: a list or tuple of arrays of one dtype, with the same sizes on the other axes.
    axis: the axis, counted from the end if it is negative.
    """
    if not isinstance(arrays, tuple | list):
        raise ArgumentTypeError(f"concat: arrays is a {type(arrays).__name__}, and must be a list or tuple of arrays")
    if not arrays:
        raise ArgumentError("concat: arrays is empty")
    return execute(_concat_of(len(arrays)), tuple(arrays), (axis,), out, accumulate, save)


def _describe(call: Description, first: Tensor, *arguments: Any) -> None:
    *others, axis = arguments
    if call.saving:
        check_float(first)
    if not first.ndim:
        raise ArgumentError("arrays[0] has no axes to join along")
    axis = axis_index(axis, first.ndim)
    arrays = [first, *(check_given(f"arrays[{index}]", other, first) for index, other in enumerate(others, 1))]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for array in arrays:
        if array.ndim != first.ndim or (array.shape[:axis], array.shape[axis + 1 :]) != (before, after):
            raise ArgumentError(
                f"{array.buffer} has shape {array.shape} and arrays[0] has {first.shape}; only axis {axis} may differ"
            )
    order = next((array for array in arrays if array.shape[axis] > 1), first).order  # One of size 1 shows no order.
    shape, start = (*before, sum(array.shape[axis] for array in arrays), *after), 0
    y, accumulate = call.accumulating_result(shape, first.dtype, order)
    for array in arrays:
        call.run(Transform(x=array, y=y.slice(axis, start, array.shape[axis]), accumulate=accumulate))
        start += array.shape[axis]
    call.stackable(arrays, axis - first.ndim)
    call.save((), Form(shape, first.dtype), axis, *map(Form.of, arrays))


def _describe_backward(call: Description, dy: Tensor, needs: Any, y: Form, axis: int, *forms: Form) -> None:
    check_matches(dy, y.shape, y.dtype)
    (needed,), start = wanted(needs, arrays=y), 0
    for form in forms:
        dx, accumulate = accumulating_gradient(call, needed and form)
        if dx is not None:
            call.run(Transform(x=dy.slice(axis, start, form.shape[axis]), y=dx, accumulate=accumulate))
        start += form.shape[axis]


def _gather(*gradients: Any) -> ConcatGradients:
    return ConcatGradients(None if gradients[0] is None else gradients)


@functools.cache
def _concat_of(count: int) -> Op:
    inputs = tuple(f"arrays[{index}]" for index in range(count))
    backward = Op("concat_backward", _describe_backward, ("dy",), _gather, fields=inputs)
    # Plans are found by their `describe`, so each count has its own.
    return Op("concat", functools.partial(_describe), inputs, backward=backward)


register(concat, _concat_of(1), note="`out` has an array for each.")
