"""Sums, extremes and their places, running totals, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numdnn

from ..._ops.scan.problems import DTYPES, Extreme, Scan
from ...backend import FLOATS, Expr, Tensor
from ...backend.expr import apply, cast, type_for, where
from ...backend.planner import scratch
from ...backend.tensor import Shape
from .._lowering import Origin, lowering
from .._patterns import pattern
from .._table import operator
from .._values import (
    Numbers,
    axes_of,
    axis_of,
    computed,
    converted,
    filled,
    flipped,
    require,
    reshaped,
    summed,
    with_size,
)
from .indexing import counting
from .movement import Flatten

_LIKELY = -0.5  # At most one logarithm of a probability is above it.


def _three(x: Tensor, first: int, last: int) -> Tensor:
    """With these neighbouring axes in the middle, and of a dtype that the scans take."""
    x = converted(x, x.dtype if x.dtype in DTYPES else type_for(x.dtype) if x.dtype in FLOATS else "int64")
    return reshaped(x, [math.prod(part) for part in (x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :])])


def _lines(x: Tensor, shape: Shape) -> Tensor:
    """Three axes, whose middle one has all that `shape` reduces."""
    gone = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if math.prod(shape[gone[0] : gone[-1]]) == 1:
        return _three(x, gone[0], gone[-1])
    return _three(x.permute(*(axis for axis in range(x.ndim) if axis not in gone), *gone), x.ndim - len(gone), x.ndim)


def _extreme(lines: Tensor, smallest: bool) -> tuple[Tensor, Tensor]:
    y, indices = (scratch(with_size(lines.shape, 1, 1), dtype) for dtype in (lines.dtype, "int64"))
    lowering().run(Extreme(x=lines, y=y, indices=indices, smallest=smallest))
    return y, indices


def _bound(smallest: bool, x: Tensor, shape: Shape) -> Tensor:
    if not x.size:
        low, high = (-math.inf, math.inf) if x.dtype in FLOATS else (0, 1) if x.dtype == "bool" else _range(x.dtype)
        return filled(high if smallest else low, shape, x.dtype)
    return x if x.shape == shape else reshaped(_extreme(_lines(x, shape), smallest)[0], shape)


def _range(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _product(x: Tensor, shape: Shape) -> Tensor:
    if not x.size or x.shape == shape:
        return x if x.size else filled(1, shape, x.dtype)
    lines = _lines(x, shape)
    lowering().run(Scan(x=lines, y=(y := scratch(lines.shape, lines.dtype)), product=True))
    return reshaped(y.slice(1, y.shape[1] - 1, 1), shape)


def _real(x: Expr) -> Expr:
    return x if x.type in FLOATS else cast(x, "float64")


def mean(x: Tensor, shape: Shape) -> Tensor:
    count = x.size // max(math.prod(shape), 1)
    return computed(lambda total: _real(total) / count, summed(lambda x: x, shape, x), dtype=x.dtype)


def _log_sum_exp(x: Tensor, shape: Shape) -> Tensor:
    x = converted(x, x.dtype if x.dtype in FLOATS else "float64")
    shift = computed(lambda top: where(abs(top) < math.inf, top, 0.0), _bound(False, x, shape))
    totals = summed(lambda x, shift: apply("exp", x - shift), shape, x, shift)
    return computed(lambda total, shift: apply("log", total) + shift, totals, shift)


REDUCTIONS: dict[str, Callable[[Tensor, Shape], Tensor]] = {
    "L1": lambda x, shape: summed(abs, shape, x),
    "L2": lambda x, shape: computed(lambda total: apply("sqrt", _real(total)), summed(lambda x: x * x, shape, x)),
    "LogSum": lambda x, shape: computed(lambda total: apply("log", _real(total)), summed(lambda x: x, shape, x)),
    "LogSumExp": _log_sum_exp,
    "Max": partial(_bound, False),
    "Mean": mean,
    "Min": partial(_bound, True),
    "Prod": _product,
    "Sum": lambda x, shape: summed(lambda x: x, shape, x),
    "SumSquare": lambda x, shape: summed(lambda x: x * x, shape, x),
}


def _reduce(
    reduction: Callable[..., Tensor],
    x: Tensor,
    axes: Numbers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    gone = axes_of(axes or (), x.ndim) or range(0 if noop_with_empty_axes else x.ndim)
    y = converted(reduction(x, tuple(1 if axis in gone else size for axis, size in enumerate(x.shape))), x.dtype)
    return y if keepdims else reshaped(y, [size for axis, size in enumerate(x.shape) if axis not in gone])


def _place(smallest: bool, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    size = x.shape[axis := axis_of(axis, x.ndim)]
    require(size, "its axis is empty")
    lines = _three(x, axis, axis)
    _, indices = _extreme(flipped(lines, 1) if select_last_index else lines, smallest)
    indices = computed(lambda index: size - 1 - index, indices) if select_last_index else indices
    return reshaped(indices, (*x.shape[:axis], *[1] * bool(keepdims), *x.shape[axis + 1 :]))


def running(product: bool, x: Tensor, axis: Numbers, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (at,) = axes_of(axis, x.ndim)
    lines = _three(x, at, at)
    y = scratch(lines.shape, lines.dtype)
    source, target = (flipped(tensor, 1) if reverse else tensor for tensor in (lines, y))
    if exclusive and x.size:
        lowering().fill(int(product), target.slice(1, 0, 1))
        source, target = source.slice(1, 0, x.shape[at] - 1), target.slice(1, 1, x.shape[at] - 1)
    lowering().run(Scan(x=source, y=target, product=product))
    return converted(reshaped(y, x.shape), x.dtype)


for _name, _reduction in REDUCTIONS.items():
    operator(f"Reduce{_name}")(partial(_reduce, _reduction))
operator("ArgMax")(partial(_place, False))
operator("ArgMin")(partial(_place, True))
operator("CumSum")(partial(running, False))
operator("CumProd")(partial(running, True))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = counting(x.shape[axis], axis, x.ndim)
    return computed(partial(apply, "equal"), _place(False, x, axis), places, dtype=x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX wants a result near 0 to be exact in its own digits, so that one is found from the others."""
    y = numdnn.log_softmax(x, axis)
    others = summed(lambda y: where(y > _LIKELY, 0.0, apply("exp", y)), with_size(y.shape, axis, 1), y)
    return computed(lambda y, top: where(y > _LIKELY, top, y), y, computed(lambda p: apply("log1p", -p), others))


@pattern("(shifted := x - (top := ReduceMax(x))) - Log(total := ReduceSum(Exp(shifted)))")
@pattern("(shifted := Exp(x - (top := ReduceMax(x)))) / (total := ReduceSum(shifted))")
def _spelt_softmax(node: Origin, x: Tensor, top: Tensor, total: Tensor, shifted: Tensor) -> Tensor | None:
    gone = [axis for axis, (size, left) in enumerate(zip(x.shape, top.shape, strict=False)) if size != left]
    if len(gone) != 1 or top.ndim != x.ndim or top.shape != total.shape:
        return None
    return (numdnn.softmax if node.op == "Div" else _log_softmax)(x, gone[0])


def _along_axis(function: Callable[..., Tensor], x: Tensor, axis: int = -1) -> Tensor:
    return function(x, axis_of(axis, x.ndim))


def _from_axis_on(function: Callable[..., Any], x: Tensor, axis: int = 1) -> Tensor:
    """Before opset 13, all the axes from that one on count as one."""
    return reshaped(function(Flatten(x, axis_of(axis, x.ndim)), 1), x.shape)


_ROWS: dict[str, Callable[..., Tensor]] = {
    "Softmax": numdnn.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}
for _name, _function in _ROWS.items():
    operator(_name)(partial(_from_axis_on, _function))
    operator(_name, since=13)(partial(_along_axis, _function))
