"""The fully connected layer, which is a matrix product."""

from __future__ import annotations

from typing import Any

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ..arguments import activation_named, check_float, check_given, check_matches, check_per_channel, traced_activation
from ..gradients import Form, LayerGradients, with_gradient
from ..matmul import layer
from ..registry import register


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    residual: Any = None,
    activation: Any = None,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`activation(x @ weight.T + bias + residual)`, in one pass.

    x: `(..., in)`.
    weight: `(out, in)`, of the dtype of `x`.
    bias: None, or `(out,)`.
    residual: None, or an array like the result. `out` may be exactly it.
    activation: None, or a `kind` of `activation`, which may be a function.
    """
    activation = traced_activation(activation, "linear: activation")
    return execute(_LINEAR, (x, weight, bias, residual), (activation,), out, accumulate, save)


def check_shapes(x: Tensor, weight: Tensor) -> None:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not weight.size:
        raise ArgumentError(f"x has shape {x.shape} and weight {weight.shape}; they must be (..., in) and (out, in)")


def _describe(
    call: Description, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Any
) -> None:
    check_float(x)
    check_shapes(x, check_given("weight", weight, x))
    check_per_channel(bias, weight.shape[0], x.dtype)
    y = Form((*x.shape[:-1], weight.shape[0]), x.dtype, x.order)
    check_matches(residual, y.shape, x.dtype)
    product = layer.Product.of(x, weight, y, activation_named(activation, x.dtype), is_linear=True)
    call.stackable((x, residual), activation)
    layer.forward(call, product, x, weight, bias, residual)


_LINEAR = with_gradient(
    Op("linear", _describe, ("x", "weight", "bias", "residual")),
    layer.describe_backward,
    "x weight result",
    LayerGradients,
)

register(linear, _LINEAR)
