"""`elementwise`: a user's function of arrays, and its derived gradient."""

from __future__ import annotations

import functools
from typing import Any

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import FLOATS, Expr, Tensor
from ...backend.derivatives import gradients
from ...backend.expr import operand
from ..arguments import check_matches, refuse_float8
from ..gradients import Form, gradient, wanted
from .mapping import compute, operands
from .tracing import trace
from .ufuncs import expression, result_dtype

MAX_ARRAYS = 20


class ArrayGradients(tuple[Any, ...]):
    """The gradient of each array: None for one that is not of floats, or is not needed."""

    @property
    def arrays(self) -> tuple[Any, ...]:
        return tuple(self)


def elementwise(function: Any, *arrays: Any, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """`function` of each element of the arrays, in one pass.

    function: plain Python or `@njit`, over arithmetic, comparisons, NumPy's ufuncs, `np.where` and `np.clip`. It is
        traced on each call, and must not branch on a value.
    arrays: from 1 to 20, of any dtypes, which broadcast as in NumPy. Unless the call saves them, `out` may be exactly
        one of them.
    """
    if not 0 < len(arrays) <= MAX_ARRAYS:
        raise ArgumentError(f"elementwise: arrays has {len(arrays)} arrays, and must have from 1 to {MAX_ARRAYS}")
    steps = trace(function, len(arrays), "elementwise: function")
    return execute(op_of(len(arrays)), arrays, (steps,), out, accumulate, save)


def _describe(call: Description, *arguments: Any) -> None:
    *arrays, steps = arguments
    if None in arrays:
        raise ArgumentTypeError(f"arrays[{arrays.index(None)}] must be an array, not None")
    refuse_float8(*arrays)
    dtypes = [array.dtype for array in arrays]
    expr = expression(steps, dtypes, "function")
    form = Form.spanning(arrays, result_dtype(steps, expr, dtypes))
    alike = [array.buffer for array in arrays if array.dtype == form.dtype]
    y = call.result(*form, may_be=() if call.saving else alike)
    compute(call, form.shape, arrays, (y, expr))
    call.stackable(arrays, steps)
    slopes = gradients(expr, operand(len(arrays), form.dtype), operands(*arrays)) if call.saving else []
    read = {term.detail for slope in slopes for term in slope.terms() if term.op == "operand"}
    kept = [array if place in read else None for place, array in enumerate(arrays)]
    call.save(kept, form, *zip(map(Form.of, arrays), slopes, strict=False))


def _describe_backward(call: Description, dy: Tensor, *arguments: Any) -> None:
    count = len(call.op.fields)
    arrays, (needs, y), slopes = arguments[:count], arguments[count : count + 2], arguments[count + 2 :]
    check_matches(dy, y.shape, y.dtype)
    floats = (form if form.dtype in FLOATS else None for form, _ in slopes)
    forms = dict(zip(call.op.fields, floats, strict=True))
    targets = [gradient(call, form) for form in wanted(_named(needs, call.op.fields), **forms)]
    results: list[tuple[Tensor, Expr]] = [(dx, slope) for dx, (_, slope) in zip(targets, slopes, strict=True) if dx]
    compute(call, y.shape, [*(array or dy for array in arrays), dy], *results)


def _named(needs: Any, names: tuple[str, ...]) -> Any:
    """`needs` may also give the arrays' places, or "arrays" for all."""
    listed = needs if isinstance(needs, tuple | frozenset) else (needs,)
    if needs is None or "arrays" in listed:
        return None
    return tuple(f"arrays[{entry}]" if type(entry) is int else entry for entry in listed)


@functools.cache
def op_of(count: int) -> Op:
    inputs = tuple(f"arrays[{index}]" for index in range(count))
    saved = ("dy", *(f"the saved {name}" for name in inputs))
    # Plans are found by their `describe`, so each count has its own.
    describe, describe_backward = functools.partial(_describe), functools.partial(_describe_backward)
    backward = Op("elementwise_backward", describe_backward, saved, lambda *each: ArrayGradients(each), fields=inputs)
    return Op("elementwise", describe, inputs, backward=backward, itemised=True)
