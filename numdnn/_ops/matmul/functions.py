"""The matrix product."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ...backend.tensor import Shape
from ..arguments import activation_named, check_float, check_given, check_per_channel, traced_activation
from ..gradients import Form, with_gradient
from ..registry import register
from . import layer


class MatmulGradients(NamedTuple):
    """The gradients of a product's arguments: None for one that was absent or is not needed."""

    a: Any
    b: Any
    bias: Any
    residual: Any


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    residual: Any = None,
    activation: Any = None,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`activation(a @ b + bias + residual)`, in one pass. The leading axes broadcast, as in NumPy.

    a: `(..., rows, inner)`, or a vector `(inner,)`.
    b: `(..., inner, columns)`, or a vector `(inner,)`, of the dtype of `a`.
    bias: None, or `(columns,)`.
    residual: None, or an array that broadcasts to the result. `out` may be exactly it.
    activation: None, or a `kind` of `activation`, which may be a function.
    """
    activation = traced_activation(activation, "matmul: activation")
    return execute(_MATMUL, (a, b, bias, residual), (activation,), out, accumulate, save)


def _result_shape(a: Tensor, b: Tensor) -> Shape:
    shapes = f"a has shape {a.shape} and b {b.shape}"
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ArgumentError(f"{shapes}; they must be (..., rows, inner) and (..., inner, columns), or (inner,)")
    try:
        batch = Form.spanning([t.view(t.shape[:-2], t.strides[:-2]) for t in (a, b)], a.dtype).shape
    except ArgumentError:
        raise ArgumentError(f"{shapes}, whose leading axes do not broadcast together") from None
    return (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def _describe(
    call: Description, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Any
) -> None:
    check_float(a)
    shape = _result_shape(a, check_given("b", b, a))
    check_per_channel(bias, b.shape[-1] if b.ndim > 1 else 1, a.dtype)
    if residual is not None:
        sizes = zip(check_given("residual", residual, a).shape[::-1], shape[::-1], strict=False)
        if residual.ndim > len(shape) or any(size not in (1, own) for size, own in sizes):
            raise ArgumentError(f"residual has shape {residual.shape}, which does not broadcast to {shape}")
    is_stack = a.ndim == b.ndim > 2 and a.shape[0] == b.shape[0]
    if (b.ndim <= max(a.ndim - 1, 2) or is_stack) and (residual is None or residual.shape == shape):
        call.stackable((a, b if is_stack else None, residual), activation)
    product = layer.Product.of(a, b, Form(shape, a.dtype), activation_named(activation, a.dtype))
    layer.forward(call, product, a, b, bias, residual)


_MATMUL = with_gradient(
    Op("matmul", _describe, ("a", "b", "bias", "residual")), layer.describe_backward, "a b result", MatmulGradients
)

register(matmul, _MATMUL)
