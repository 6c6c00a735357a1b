"""Sums and products of two arrays, with broadcasting, and sums over axes."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor, accumulator_dtype
from ...backend.planner import scratch
from ..arguments import axis_index, check_float, check_given, check_matches, real
from ..dense import read_dense, write_dense
from ..elementwise.problems import Transform, Zero
from ..gradients import Form, accumulating_gradient, gradient, wanted, with_gradient
from ..registry import register
from .problems import Add, Multiply, Sum


class PairGradients(NamedTuple):
    """The gradients of two operands: None for one that is not needed."""

    a: Any
    b: Any


def add(a: Any, b: Any, *, alpha: float = 1.0, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """`a + alpha * b`.

    a, b: arrays of one dtype, which broadcast as in NumPy. `out` may be exactly either.
    alpha: a number.
    """
    return execute(_ADD, (a, b), (alpha,), out, accumulate, save)


def multiply(a: Any, b: Any, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """`a * b`.

    a, b: arrays of one dtype, which broadcast as in NumPy. Unless the call saves them, `out` may be exactly either.
    """
    return execute(_MULTIPLY, (a, b), (), out, accumulate, save)


def sum(x: Any, axis: Any, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """The sum over some axes, which the result lacks.

    x: an array with any number of axes.
    axis: an axis, a tuple of axes, or None for all.
    """
    return execute(_SUM, (x,), (axis,), out, accumulate, save)


def _result_form(a: Tensor, b: Tensor) -> Form:
    """Its memory order is that of the first operand which has its shape."""
    check_float(a)
    check_given("b", b, a)
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}, which do not broadcast together")
    shape = tuple(second if first == 1 else first for first, second in pairs)
    return Form(shape, a.dtype, next((operand.order for operand in (a, b) if operand.shape == shape), None))


def _describe_add(call: Description, a: Tensor, b: Tensor, alpha: Any) -> None:
    form, alpha = _result_form(a, b), real("alpha", alpha)
    y = call.result(*form, may_be=("a", "b"))
    call.run(Add(a=a.broadcast(form.shape), b=b.broadcast(form.shape), y=y, alpha=alpha))
    call.stackable((a, b), alpha)
    call.save((), form, Form.of(a), Form.of(b), alpha)


def _describe_add_backward(call: Description, dy: Tensor, needs: Any, y: Form, a: Form, b: Form, alpha: float) -> None:
    check_matches(dy, y.shape, y.dtype)
    for form, scale in zip(wanted(needs, a=a, b=b), (1.0, alpha), strict=True):
        if (target := gradient(call, form)) is None:
            continue
        if scale == 1:
            sum_into(call, dy, target)
        elif target.shape == dy.shape:
            call.run(Transform(x=dy, y=target, scale=scale))
        else:
            shape = (1,) * (dy.ndim - target.ndim) + target.shape
            total = scratch(shape, accumulator_dtype(y.dtype), dy.order)
            sum_into(call, dy, total)
            call.run(Transform(x=total, y=target.broadcast(shape), scale=scale))


def _describe_multiply(call: Description, a: Tensor, b: Tensor) -> None:
    form = _result_form(a, b)
    y = call.result(*form, may_be=() if call.saving else ("a", "b"))
    call.run(Multiply(a=a.broadcast(form.shape), b=b.broadcast(form.shape), y=y))
    call.stackable((a, b))
    call.save((a, b), form)


def _describe_multiply_backward(call: Description, dy: Tensor, a: Tensor, b: Tensor, needs: Any, y: Form) -> None:
    check_matches(dy, y.shape, y.dtype)
    for form, other in zip(wanted(needs, a=Form.of(a), b=Form.of(b)), (b, a), strict=True):
        if (target := gradient(call, form)) is None:
            continue
        products = target if target.shape == y.shape else scratch(y.shape, accumulator_dtype(y.dtype), y.order)
        call.run(Multiply(a=dy, b=other.broadcast(y.shape), y=products))
        if products is not target:
            sum_into(call, products, target)


def sum_into(call: Description, x: Tensor, y: Tensor) -> None:
    """Plan to sum `x` over the axes along which `y` would be broadcast. It is rounded once, at the end."""
    order, y = x.order, y.broadcast((1,) * (x.ndim - y.ndim) + y.shape)
    if not x.size or x.shape == y.shape:
        call.run(Transform(x=x, y=y) if x.size else Zero(y=y))
        return
    source, target = (tensor.permute(*order) for tensor in (read_dense(call, x, order), write_dense(call, y, order)))
    moving = [(size, kept == 1) for size, kept in zip(source.shape, target.shape, strict=True) if size > 1]
    runs = [(math.prod(n for n, _ in run), summed) for summed, run in itertools.groupby(moving, lambda axis: axis[1])]
    sizes = [size for size, _ in runs]
    places = sorted((place for place, (_, summed) in enumerate(runs) if summed), key=lambda place: -sizes[place])
    for place in places:  # The longest first, which leaves the least for the others.
        outer, inner = math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
        total = target if place == places[-1] else scratch((outer, inner), accumulator_dtype(x.dtype))
        call.run(Sum(x=source.reshape(outer, sizes[place], inner), y=total.reshape(outer, inner)))
        source, sizes[place] = total, 1


def _describe_sum(call: Description, x: Tensor, axis: Any) -> None:
    check_float(x)
    named = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    summed = {axis_index(entry, x.ndim) for entry in named}
    if len(summed) < len(named):
        raise ArgumentError(f"axis={axis!r} names an axis twice")
    kept = [other for other in range(x.ndim) if other not in summed]
    order = tuple(kept.index(other) for other in x.order if other in kept)
    y = call.result(tuple(x.shape[other] for other in kept), x.dtype, order)
    full = tuple(size if other in kept else 1 for other, size in enumerate(x.shape))
    sum_into(call, x, y.reshape(*full))
    call.stackable([x], tuple(other - x.ndim for other in summed if x.ndim))
    call.save((), Form.of(x), y.shape, full)


def _describe_sum_backward(call: Description, dy: Tensor, needs: Any, x: Form, shape: Any, full: Any) -> None:
    check_matches(dy, shape, x.dtype)
    dx, accumulate = accumulating_gradient(call, wanted(needs, x=x)[0])
    if dx is not None:
        call.run(Transform(x=dy.reshape(*full).broadcast(x.shape), y=dx, accumulate=accumulate))


_ADD = with_gradient(Op("add", _describe_add, ("a", "b")), _describe_add_backward, "", PairGradients)
_MULTIPLY = with_gradient(
    Op("multiply", _describe_multiply, ("a", "b")), _describe_multiply_backward, "a b", PairGradients
)
_SUM = with_gradient(Op("sum", _describe_sum, ("x",)), _describe_sum_backward)

register(add, _ADD)
register(multiply, _MULTIPLY)
register(sum, _SUM)
