"""Operators under eager autograd. This goes round PyTorch's dispatcher, which costs more than a small kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling

from .._errors import UnsupportedError
from .._integration import describe
from .._runtime.description import Pullback
from .._runtime.options import Options, current
from . import _library
from ._description import layouts
from ._operators import Attributes, Operator, needs_gradient, options_for, wanted
from ._shortcuts import PLAIN, execute, pull

Call = tuple[Operator, Attributes, Options]

_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_transforming = torch._C._are_functorch_transforms_active


def run(operator: Operator, inputs: tuple[Any, ...], attributes: Attributes) -> Any:
    """An operator's results, recorded for autograd and for whatever is tracing."""
    x = inputs[0]
    if _is_traced(x):
        return _library.run(operator, inputs, attributes)
    if _is_transformed():
        raise UnsupportedError(
            f"{operator.op.name}: numdnn.torch supports neither torch.func nor forward-mode autograd"
        )
    options = options_for(operator.bilinear, x, current.options)
    if needs_gradient(inputs):
        return _record((operator, attributes, options), *inputs)
    return execute(options, operator.op, inputs, attributes)


def _is_traced(x: torch.Tensor) -> bool:
    return is_compiling() or type(x) not in PLAIN or x.is_meta or _dispatch_modes() > 0 or _jit_tracing()


def _is_transformed() -> bool:
    return _transforming() or forward_ad._current_level >= 0


def is_eager(x: torch.Tensor) -> bool:
    return not _is_traced(x) and not _is_transformed()


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, without its preparing of the arguments for torch.func, which the caller has ruled out."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


class Numdnn(Function):
    """Any operator. Profiles and `grad_fn` show this name."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        operator, attributes, options = ctx.call = call
        result, saved = execute(options, operator.op, inputs, attributes, True)
        arrays = inputs if operator.saves_inputs else saved._arrays
        if operator.bilinear == "matmul" and not ctx.needs_input_grad[2] and attributes[0] in (None, "relu"):
            arrays = (None, *arrays[1:])  # As in PyTorch, a frozen linear layer lets go of its input.
        ctx.save_for_backward(*arrays)
        ctx.pullback = saved._pullback
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
        operator, attributes = ctx.call[:2]
        names, passes = wanted(operator, attributes, ctx.needs_input_grad[1:])
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        differentiate = differentiable if torch.is_grad_enabled() else gradients_of
        gradients = differentiate(ctx.call, ctx.pullback, names, dy, ctx.saved_tensors)
        if passes:
            gradients["residual"] = dy
        return None, *map(gradients.get, operator.op.inputs)


_record = direct_apply(Numdnn)


def gradients_of(call: Call, pullback: Pullback, names: tuple[str, ...], dy: Any, saved: Any) -> dict[str, Any]:
    """The gradients in `names`, in that order."""
    operator, _, options = call
    if not names:
        return {}
    gradients = pull(options, pullback, names, dy, saved)
    if operator.bilinear and gradients.weight is not None:
        _match_strides(gradients.weight, saved[1])
    return {name: getattr(gradients, name) for name in names}


def _match_strides(gradient: torch.Tensor, weight: torch.Tensor) -> None:
    """DistributedDataParallel and fused optimizers compare the strides of axes of size 1 too."""
    ours, theirs = gradient.stride(), weight.stride()
    if ours != theirs:
        shape = weight.shape
        for size, a, b in zip(shape, ours, theirs, strict=True):
            if a != b and size != 1:
                return
        gradient.as_strided_(shape, theirs)


def differentiable(call: Call, pullback: Pullback, names: tuple[str, ...], dy: Any, saved: Any) -> dict[str, Any]:
    """As `gradients_of`, for `create_graph=True`."""
    operator, attributes, options = call
    activation = None if operator.activation_at is None else attributes[operator.activation_at]
    dz = _through_activation(activation, dy, saved[2]) if operator.bilinear else None
    if dz is None:
        subject = operator.op.name + (f" fused with {activation}" if activation else "")
        return dict(zip(names, _Final.apply(subject, call, pullback, names, dy, *saved), strict=True))
    plain = operator, operator.activated(attributes, None), options
    x, weight = saved[:2]
    if x is None:  # A frozen linear layer's. Only its shape is read.
        x = dz.new_empty((*dz.shape[:-1], weight.shape[1]))
    dx, dweight = _Bilinear.apply(plain, tuple([name for name in names if name in ("x", "weight")]), dz, x, weight)
    gradients = {"x": dx, "weight": dweight, "residual": dz}
    if "bias" in names:
        channels = dz.movedim(_channel_axis(operator, attributes), -1)
        gradients["bias"] = channels.reshape(-1, channels.shape[-1]).sum(0)
    return {name: gradients[name] for name in names}


def _channel_axis(operator: Operator, attributes: Attributes) -> int:
    return -1 if operator.bilinear == "matmul" else attributes[-1 if operator.activation_at is None else -2]


def _through_activation(activation: Any, dy: torch.Tensor, gate: Any) -> torch.Tensor | None:
    """The gradient before a piecewise linear activation, whose slope has no derivative. None for a curved one."""
    if activation is None:
        return dy
    if activation in ("relu", "relu6"):
        return dy.masked_fill(gate <= 0 if activation == "relu" else (gate <= 0) | (gate >= 6), 0)
    return torch.where(gate > 0, dy, dy * activation[1]) if activation[0] == "leaky_relu" else None


def _plain_inputs(operator: Operator, x: torch.Tensor, weight: torch.Tensor) -> tuple[Any, ...]:
    return (x, weight, *(None,) * (len(operator.op.inputs) - 2))


class _Bilinear(Function):
    """The gradients of `x` and `weight`. They are bilinear again, so this has derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, call: Any, names: tuple[str, ...], dy: Any, x: Any, weight: Any) -> tuple[Any, Any]:
        operator, attributes, _ = ctx.call = call
        ctx.save_for_backward(dy, x, weight)
        ctx.set_materialize_grads(False)
        pullback = describe(operator.op, layouts(_plain_inputs(operator, x, weight)), attributes, True).pullback
        assert pullback is not None
        gradients = gradients_of(call, pullback, names, dy, (x, weight, None))
        return gradients.get("x"), gradients.get("weight")

    @staticmethod
    def backward(ctx: Any, ddx: Any, ddweight: Any) -> tuple[Any, ...]:
        dy, x, weight = ctx.saved_tensors
        needs_dy, needs_x, needs_weight = ctx.needs_input_grad[2:]
        pairs = [(a, b) for a, b in ((ddx, weight), (x, ddweight)) if needs_dy and a is not None and b is not None]
        terms = [_record(ctx.call, *_plain_inputs(ctx.call[0], a, b)) for a, b in pairs]
        names = ("x",) * (needs_x and ddweight is not None) + ("weight",) * (needs_weight and ddx is not None)
        gradients = _Bilinear.apply(
            ctx.call, names, dy, x if ddx is None else ddx, weight if ddweight is None else ddweight
        )
        return None, None, sum(terms[1:], terms[0]) if terms else None, *gradients


class _Final(Function):
    """Gradients that may be used, but not differentiated."""

    @staticmethod
    def forward(ctx: Any, subject: str, call: Any, pullback: Pullback, names: Any, dy: Any, *saved: Any) -> Any:
        ctx.subject = subject
        return tuple(gradients_of(call, pullback, names, dy, saved).values())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedError(
            f"numdnn.torch has no double backward for {ctx.subject}: only convolutions and linear layers have one, "
            "alone or with relu, relu6 or leaky_relu"
        )
