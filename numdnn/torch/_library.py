"""Operators as PyTorch custom ops, for `torch.compile` and whatever else traces or intercepts.

`numdnn::<name>(*inputs, call, save)` returns the results and then the arrays kept for the gradient,
with empty ones for those that this call does without. `call` spells the attributes and the options.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd import Function

from .._errors import ArgumentError, UnsupportedError
from .._integration import Layout, describe, execute_with, pull
from .._runtime.description import Description, Fresh, Pullback
from .._runtime.options import Options, current
from ..backend.tensor import dense_strides
from ._description import examples, layouts
from ._operators import OPERATORS, Attributes, Inputs, Operator, needs_gradient, options_for, wanted

_LIBRARY = torch.library.Library("numdnn", "DEF")


def run(operator: Operator, inputs: Inputs, attributes: Attributes) -> Any:
    call = _spell((attributes, tuple(current.options)))
    outputs = getattr(torch.ops.numdnn, operator.name)(*inputs, call, needs_gradient(inputs))
    if operator.results + operator.kept == 1:
        return outputs
    return outputs[0] if operator.results == 1 else tuple(outputs[: operator.results])


def _spell(value: Any) -> str:
    """`repr`, which also pins down any number that the compiler has made a symbol."""
    if isinstance(value, tuple):
        return "(" + "".join([_spell(entry) + "," for entry in value]) + ")"
    if value is None or isinstance(value, str):
        return repr(value)
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # It imports SymPy, which is slow.

    return repr(guard_scalar(value.item() if isinstance(value, torch.Tensor) else value))


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> Any:
    return ast.literal_eval(text)


def _outputs(operator: Operator, arrays: list[Any], like: torch.Tensor) -> Any:
    arrays += [like.new_empty(0) for _ in range(operator.results + operator.kept - len(arrays))]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _made(description: Description) -> list[Fresh]:
    """The results, and then what is kept, in the order in which it is saved."""
    fresh: dict[Any, Fresh] = {entry.buffer: entry for entry in description.fresh}
    buffers = (*description.results, *(description.saved if description.saving else ()))
    return [fresh[buffer] for buffer in dict.fromkeys(buffers) if buffer in fresh]


def _empty(fresh: Fresh, shape: Sequence[Any], like: torch.Tensor) -> torch.Tensor:
    """An array ordered in memory as `fresh` is, of a shape that may be symbolic."""
    axes = sorted(range(len(shape)), key=lambda axis: (-fresh.strides[axis], fresh.shape[axis] == 1))
    assert examples(shape) == fresh.shape and dense_strides(fresh.shape, tuple(axes)) == fresh.strides
    return torch.empty_permuted(shape, axes, dtype=getattr(torch, fresh.dtype), device=like.device)


def _forward(operator: Operator, *arguments: Any) -> Any:
    *inputs, call, save = arguments
    attributes, options = _read(call)
    with torch.no_grad():
        options = options_for(operator.bilinear, inputs[0], Options(*options))
        result = execute_with(options, operator.op, tuple(inputs), attributes, save)
    result, saved = (result[0], result[1]._arrays) if save else (result, ())
    results = [result] if operator.results == 1 else list(result)
    known = {id(array) for array in (None, *inputs, *results)}
    return _outputs(operator, results + [array for array in saved if id(array) not in known], inputs[0])


def _fake_forward(operator: Operator, *arguments: Any) -> Any:
    *inputs, call, save = arguments
    attributes = _read(call)[0]
    description = describe(operator.op, layouts(inputs), attributes, save)
    made, own_shape = _made(description), operator.statistics_shape
    shapes = dict.fromkeys(made, operator.shape(inputs, attributes))
    if save and operator.statistics:
        shapes[description.fresh[-1]] = own_shape(inputs, attributes) if own_shape else description.fresh[-1].shape
    arrays = [_empty(fresh, shapes[fresh], inputs[0]) for fresh in made]
    return _outputs(operator, arrays, inputs[0])


def _autograd(operator: Operator, *arguments: Any) -> Any:
    *inputs, call, save = arguments
    if not needs_gradient(inputs):
        return _below_autograd(operator, *arguments)
    if not save:
        raise ArgumentError(f"{operator.op.name}: this call was traced without gradients, and now needs them")
    return NumdnnOp.apply(operator, call, *inputs)


def _below_autograd(operator: Operator, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.numdnn, operator.name)(*arguments)


class NumdnnOp(Function):
    """Written out, because `torch.library.register_autograd` refuses an op that updates running statistics."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, call: str, *inputs: Any) -> Any:
        result = _below_autograd(operator, *inputs, call, True)
        outputs = result if isinstance(result, tuple) else (result,)
        given = layouts(inputs)
        description = describe(operator.op, given, _read(call)[0], True)
        arrays: dict[Any, Any] = dict(zip(operator.op.inputs, inputs, strict=True))
        arrays.update(zip([fresh.buffer for fresh in _made(description)], outputs, strict=False))
        ctx.save_for_backward(*(inputs if operator.saves_inputs else map(arrays.get, description.saved)))
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        ctx.operator, ctx.call = operator, call
        ctx.kinds = tuple(layout and (len(layout.shape), layout.dtype) for layout in given)
        ctx.geometry = [n for x in inputs if x is not None for n in (*x.shape, *x.stride())]
        return result

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
        operator = ctx.operator
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{operator.op.name}: numdnn.torch has no double backward in traced code")
        names, passes = wanted(operator, _read(ctx.call)[0], ctx.needs_input_grad[2:])
        gradients = {"residual": dy} if passes else {}
        if names and dy is not None:
            saved = [array for array in ctx.saved_tensors if array is not None]
            backward = getattr(torch.ops.numdnn, f"{operator.name}_backward")
            arrays = backward(dy, saved, ctx.geometry, ctx.call, repr((ctx.kinds, names)))
            gradients.update(zip(names, arrays, strict=True))
        return None, None, *map(gradients.get, operator.op.inputs)


def _unflatten(geometry: Sequence[Any], kinds: Any) -> tuple[Layout | None, ...]:
    """The forward inputs' layouts, from their sizes and strides in a row, and each one's rank and dtype."""
    numbers: Iterator[Any] = iter(geometry)
    return tuple(
        kind and Layout(tuple(itertools.islice(numbers, kind[0])), tuple(itertools.islice(numbers, kind[0])), kind[1])
        for kind in kinds
    )


def _pullback(operator: Operator, saved: Inputs, geometry: Any, call: str, kinds: Any) -> tuple[Pullback, list[Any]]:
    """The forward call's Pullback, and `saved` with None for each absent array."""
    description = describe(operator.op, _unflatten(examples(geometry), kinds), _read(call)[0], True)
    assert description.pullback is not None
    arrays = iter(saved)
    return description.pullback, [None if buffer is None else next(arrays) for buffer in description.saved]


def _backward(operator: Operator, dy: Any, saved: Inputs, geometry: Any, call: str, request: str) -> list[Any]:
    kinds, names = _read(request)
    pullback, saved = _pullback(operator, saved, geometry, call, kinds)
    options = options_for(operator.bilinear, dy, Options(*_read(call)[1]))
    gradients = pull(options, pullback, names, dy, saved)
    return [getattr(gradients, name) for name in names]


def _fake_backward(operator: Operator, dy: Any, saved: Inputs, geometry: Any, call: str, request: str) -> list[Any]:
    kinds, names = _read(request)
    pullback, saved = _pullback(operator, saved, geometry, call, kinds)
    description = describe(pullback.op, layouts((dy, *saved)), (names, *pullback.attributes), False)
    inputs: dict[str, Any] = dict(zip(operator.op.inputs, _unflatten(geometry, kinds), strict=True))
    return [_empty(fresh, inputs[name].shape, dy) for name, fresh in zip(names, _made(description), strict=True)]


def _define(operator: Operator) -> None:
    inputs = [
        f"Tensor({name}!)? {name}" if name in operator.updates else f"Tensor? {name}" for name in operator.op.inputs
    ]
    outputs = ", ".join(["Tensor"] * (operator.results + operator.kept))
    backward = "(Tensor dy, Tensor[] saved, SymInt[] geometry, str call, str request) -> Tensor[]"
    forward = f"(Tensor x, {', '.join([*inputs[1:], 'str call', 'bool save'])}) -> ({outputs})"
    # A result's memory order follows its input's, so the compiler must keep the strides that it traced.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    for name, schema, kernel, fake in (
        (operator.name, forward, _forward, _fake_forward),
        (f"{operator.name}_backward", backward, _backward, _fake_backward),
    ):
        _LIBRARY.define(name + schema, tags=(strides, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, functools.partial(kernel, operator), "CompositeExplicitAutograd")
        torch.library.register_fake(f"numdnn::{name}", functools.partial(fake, operator), lib=_LIBRARY)
    _LIBRARY.impl(operator.name, functools.partial(_autograd, operator), "Autograd")


for _operator in OPERATORS:
    _define(_operator)
