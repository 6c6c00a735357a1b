"""Sums and products of two arrays, with broadcasting, and sums over axes."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ..arguments import axis_index, check_float, check_given, check_matches, real
from ..elementwise.mapping import compute, operands, sum_into
from ..elementwise.problems import Transform
from ..gradients import Form, accumulating_gradient, gradient, wanted, with_gradient
from ..registry import register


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
    check_float(a)
    return Form.spanning([a, check_given("b", b, a)], a.dtype)


def _describe_add(call: Description, a: Tensor, b: Tensor, alpha: Any) -> None:
    form, alpha = _result_form(a, b), real("alpha", alpha)
    y = call.result(*form, may_be=("a", "b"))
    first, second = operands(a, b)
    compute(call, form.shape, (a, b), (y, first + (second if alpha == 1 else second * alpha)))
    call.stackable((a, b), alpha)
    call.save((), form, Form.of(a), Form.of(b), alpha)


def _describe_add_backward(call: Description, dy: Tensor, needs: Any, y: Form, a: Form, b: Form, alpha: float) -> None:
    check_matches(dy, y.shape, y.dtype)
    for form, scale in zip(wanted(needs, a=a, b=b), (1.0, alpha), strict=True):
        if (target := gradient(call, form)) is None:
            continue
        if target.shape == dy.shape:
            call.run(Transform(x=dy, y=target, scale=scale))
        else:
            (term,) = operands(dy)
            compute(call, y.shape, [dy], (target, term if scale == 1 else term * scale))


def _describe_multiply(call: Description, a: Tensor, b: Tensor) -> None:
    form = _result_form(a, b)
    y = call.result(*form, may_be=() if call.saving else ("a", "b"))
    first, second = operands(a, b)
    compute(call, form.shape, (a, b), (y, first * second))
    call.stackable((a, b))
    call.save((a, b), form)


def _describe_multiply_backward(call: Description, dy: Tensor, a: Tensor, b: Tensor, needs: Any, y: Form) -> None:
    check_matches(dy, y.shape, y.dtype)
    targets = [gradient(call, form) for form in wanted(needs, a=Form.of(a), b=Form.of(b))]
    given, first, second = operands(dy, a, b)
    results = zip(targets, (given * second, given * first), strict=True)
    compute(call, y.shape, (dy, a, b), *((target, term) for target, term in results if target))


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
