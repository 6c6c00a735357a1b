"""Any op as a PyLayer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from .._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from .._integration import Call, backward_inputs, differentiated, execute_with
from .._runtime.nesting import leaves_of


def run(call: Call, inputs: tuple[Any, ...]) -> Any:
    """An op's results, recorded for autograd."""
    op, first = call.op, inputs[0]
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(f"{op.name}: numdnn.paddle runs only in Paddle's dynamic mode")
    if not isinstance(first, paddle.Tensor):
        raise ArgumentTypeError(f"{op.name}: {op.inputs[0]} is a {type(first).__name__}, and must be a paddle.Tensor")
    if np.ndarray in map(type, inputs) and not first.place.is_cpu_place():  # As a list of lengths has become.
        inputs = tuple(paddle.to_tensor(x, place=first.place) if type(x) is np.ndarray else x for x in inputs)
    if paddle.is_grad_enabled():
        tracked = tuple([None if x is None else isinstance(x, paddle.Tensor) and not x.stop_gradient for x in inputs])
        needs, places = differentiated(op, tracked)
        if needs:
            tensors = [inputs[place] for place in places if tracked[place]]
            results = Numdnn.apply(lambda: (call, inputs, needs, [tracked[place] for place in places]), *tensors)
            return results if op.gather is None else op.gather(*results)
    return execute_with(call.options, op, inputs, call.attributes)


def _versions(arrays: Any) -> list[int | None]:
    return [array.inplace_version if isinstance(array, paddle.Tensor) else None for array in arrays]


class Numdnn(PyLayer):
    """Its tensor arguments are the inputs that need gradients. A function hides the rest from PyLayer's search."""

    @staticmethod
    def forward(ctx: Any, hidden: Callable[[], Any], *_: Any) -> Any:
        call, inputs, ctx.needs, ctx.tracked = hidden()
        result, saved = execute_with(call.options, call.op, inputs, call.attributes, True)
        # A saved result would hold the node that holds it, in a cycle that no collector sees.
        arrays = [array.detach() if isinstance(array, paddle.Tensor) else array for array in saved._arrays]
        ctx.save_for_backward(*[array for array in arrays if isinstance(array, paddle.Tensor)])
        ctx.others = {at: array for at, array in enumerate(arrays) if not isinstance(array, paddle.Tensor)}
        ctx.call, ctx.pullback, ctx.versions = call, saved._pullback, _versions(arrays)
        if call.op.gather is None:
            return result
        results = tuple(leaves_of(result))
        ctx.mark_non_differentiable(*[y for y in results if not y.is_floating_point()])
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        name, (op, attributes) = ctx.call.op.name, ctx.pullback
        if paddle.is_grad_enabled():
            raise UnsupportedError(f"{name}: numdnn.paddle has no double backward")
        tensors = iter(ctx.saved_tensor() or ())
        saved = [ctx.others[at] if at in ctx.others else next(tensors) for at in range(len(ctx.versions))]
        if any(now and now != then for now, then in zip(_versions(saved), ctx.versions, strict=True)):
            raise ArgumentError(f"{name}: a tensor that its gradient needs has been modified in place")
        nest = execute_with(ctx.call.options, op, backward_inputs(op, given, saved), (ctx.needs, *attributes))
        gradients = [gradient for gradient in leaves_of(nest) if gradient is not None]
        return tuple([gradient for gradient, tracked in zip(gradients, ctx.tracked, strict=True) if tracked])
