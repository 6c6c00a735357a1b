"""Softmax and log-softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Order, Tensor
from ..arguments import axis_index, check_float, check_matches
from ..dense import read_dense, write_dense
from ..elementwise.problems import Transform
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from .problems import Softmax, SoftmaxBackward


def softmax(x: Any, axis: int = -1, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """`exp(x) / sum(exp(x))`, without overflow.

    x: an array with any number of axes.
    axis: the one that is summed over.
    """
    return execute(_SOFTMAX, (x,), (axis, False), out, accumulate, save)


def log_softmax(x: Any, axis: int = -1, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """`x - log(sum(exp(x)))`, without overflow.

    x: an array with any number of axes.
    axis: the one that is summed over.
    """
    return execute(_LOG_SOFTMAX, (x,), (axis, True), out, accumulate, save)


class _Rows(NamedTuple):
    """Views arrays of one memory order as `(outer, reduced, inner)`, through a copy if they have another."""

    order: Order
    axis: int

    def read(self, call: Description, tensor: Tensor) -> Tensor:
        return self._fold(read_dense(call, tensor, self.order))

    def write(self, call: Description, tensor: Tensor) -> Tensor:
        return self._fold(write_dense(call, tensor, self.order))

    def _fold(self, tensor: Tensor) -> Tensor:
        stored = tensor.permute(*self.order)
        place = self.order.index(self.axis) if self.order else 0
        parts = stored.shape[:place], stored.shape[place : place + 1], stored.shape[place + 1 :]
        return stored.reshape(*map(math.prod, parts))


def _describe(call: Description, x: Tensor, axis: Any, log: bool) -> None:
    check_float(x)
    rows, form = _Rows(x.order, axis_index(axis, x.ndim)), Form(x.shape, x.dtype, x.order)
    y = call.result(*form)
    if call.saving and not call.outlives(y):
        total, y = y, call.kept(*form)
        call.run_last(Transform(x=y, y=total))
    call.run(Softmax(x=rows.read(call, x), y=rows.write(call, y), log=log))
    if x.ndim:
        call.stackable([x], rows.axis + 1, log)
    call.save((y,), rows, form, log)


def _describe_backward(
    call: Description, dy: Tensor, y: Tensor, needs: Any, rows: _Rows, form: Form, log: bool
) -> None:
    check_matches(dy, form.shape, form.dtype)
    if (dx := gradient(call, wanted(needs, x=form)[0])) is not None:
        call.run(SoftmaxBackward(dy=rows.read(call, dy), y=rows.read(call, y), dx=rows.write(call, dx), log=log))


_SOFTMAX = with_gradient(Op("softmax", _describe, ("x",)), _describe_backward, "result")
_LOG_SOFTMAX = with_gradient(Op("log_softmax", _describe, ("x",)), _describe_backward, "result")

register(softmax, _SOFTMAX)
register(log_softmax, _LOG_SOFTMAX)
