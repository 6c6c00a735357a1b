"""Activations, and changes of memory order and dtype."""

from __future__ import annotations

from typing import Any

from ..._arrays.library import dtype_name
from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import FLOATS, Activation, Tensor
from ..arguments import activation_named, check_float, check_matches, real, traced_activation
from ..gradients import Form, accumulating_gradient, can_fuse, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .custom import elementwise, op_of
from .mapping import activating, sloping
from .problems import Transform

_ORDERS = ("channels_first", "channels_last")


def activation(x: Any, kind: Any, *, out: Any = None, accumulate: bool = False, save: bool = False) -> Any:
    """Apply an activation to each element.

    x: an array with any number of axes. `out` may be exactly it, unless the call must save it.
    kind: "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "hardswish",
        "hardsigmoid", "softplus" or "mish". Two take a parameter: `("leaky_relu", 0.1)`, `("elu", 0.5)`.
        Or a function of one value, as `elementwise` takes.
    """
    return execute(_ACTIVATION, (x,), (traced_activation(kind, "activation: kind"),), out, accumulate, save)


def transform(
    x: Any,
    *,
    order: str | None = None,
    dtype: Any = None,
    scale: float = 1.0,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """A dense copy of `x * scale`, in another memory order or dtype. The shape never changes.

    x: an array of floats or integers. `out` may be exactly it.
    order: "channels_first" or "channels_last"; by default, that of `x`.
    dtype: a float type; by default that of `x`, but float32 for scaled integers, such as uint8 images.
    scale: a number.
    """
    return execute(_TRANSFORM, (x,), (order, dtype, scale, channel_axis), out, accumulate, save)


def _describe_activation(call: Description, x: Tensor, kind: Any) -> None:
    check_float(x)
    function, form = activation_named("" if kind is None else kind, x.dtype, "kind"), Form(x.shape, x.dtype, x.order)
    y = call.result(*form, may_be=("x",))
    if not (keeps_result := can_fuse(call, function, y)):
        call.protects("x")
    call.run(activating(function, x, y))
    call.stackable([x], kind)
    call.save((y if keeps_result else x,), function, form)


def _describe_activation_backward(
    call: Description, dy: Tensor, gate: Tensor, needs: Any, function: Activation, form: Form
) -> None:
    check_matches(dy, form.shape, form.dtype)
    if (dx := gradient(call, wanted(needs, x=form)[0], may_be=("dy",))) is not None:
        call.run(sloping(function, dy, gate, dx))


def _describe_transform(call: Description, x: Tensor, order: Any, dtype: Any, scale: Any, channel_axis: Any) -> None:
    scale = real("scale", scale)
    if order not in (None, *_ORDERS):
        raise ArgumentError(f"order={order!r} must be one of {_ORDERS}")
    kept = x.dtype if x.dtype in FLOATS or scale == 1 else "float32"
    form = Form(x.shape, kept if dtype is None else dtype_name(dtype), x.order)
    if form.dtype not in FLOATS and (form.dtype != x.dtype or scale != 1):
        raise ArgumentTypeError(f"dtype={dtype!r} must be one of {', '.join(FLOATS)}")
    if call.saving:
        check_float(x)
    if order is not None:
        form = form._replace(order=Axes.of(x, channel_axis, least=0).memory_order(order == "channels_last"))
    y, accumulate = call.accumulating_result(*form, may_be=("x",))
    call.run(Transform(x=x, y=y, scale=scale, accumulate=accumulate))
    if order is None:
        call.stackable([x], order, dtype, scale, channel_axis)
    else:
        call.batched(x)
    call.save((), Form.of(x), form.dtype, scale)


def _describe_transform_backward(call: Description, dy: Tensor, needs: Any, x: Form, dtype: str, scale: float) -> None:
    check_matches(dy, x.shape, dtype)
    dx, accumulate = accumulating_gradient(call, wanted(needs, x=x)[0])
    if dx is not None:
        call.run(Transform(x=dy, y=dx, scale=scale, accumulate=accumulate))


_ACTIVATION = with_gradient(Op("activation", _describe_activation, ("x",)), _describe_activation_backward, "array")
_TRANSFORM = with_gradient(Op("transform", _describe_transform, ("x",)), _describe_transform_backward)

register(activation, _ACTIVATION, note="`out` may be exactly `dy`.")
register(transform, _TRANSFORM)
register(elementwise, op_of(1), note="They are a tuple, as `out` is, and `needs` may give their places.")
