"""The forward and backward passes that `matmul` and `linear` share."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._runtime.description import Description
from ...backend import IDENTITY, Activation, Tensor
from ...backend.planner import scratch
from ..arguments import check_matches
from ..conv.layer import suits_an_epilogue
from ..elementwise.mapping import sloping, sum_into
from ..elementwise.problems import Transform
from ..gradients import Form, accumulating_gradient, activate_saving, can_fuse, gradient, wanted
from .problems import swapped
from .product import multiply, multiply_summing


class Product(NamedTuple):
    """One call, apart from its arrays. Its methods give them as stacks of matrices."""

    a: Form
    b: Form
    y: Form
    activation: Activation
    is_linear: bool  # `b` is a weight, which is stored transposed.

    @classmethod
    def of(cls, a: Tensor, b: Tensor, y: Form, activation: Activation, is_linear: bool = False) -> Product:
        return cls(Form(a.shape, a.dtype, a.order), Form(b.shape, b.dtype, b.order), y, activation, is_linear)

    def left(self, a: Tensor) -> Tensor:
        return _with_axis(a, 0) if a.ndim == 1 else a

    def right(self, b: Tensor) -> Tensor:
        return _with_axis(b, 1) if b.ndim == 1 else swapped(b) if self.is_linear else b

    def result(self, y: Tensor) -> Tensor:
        y = _with_axis(y, y.ndim) if len(self.b.shape) == 1 else y
        return _with_axis(y, y.ndim - 1) if len(self.a.shape) == 1 else y


def _with_axis(tensor: Tensor, axis: int) -> Tensor:
    shape, strides = tensor.shape, tensor.strides
    return tensor.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))


def forward(
    call: Description, product: Product, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None
) -> None:
    y, accumulate = call.accumulating_result(*product.y, may_be=("residual",))
    fused = product.activation
    if not can_fuse(call, fused, y, accumulate) or not suits_an_epilogue(fused):
        y, accumulate, fused = activate_saving(call, product.y, y, fused, accumulate), False, IDENTITY
    added = residual and product.result(residual.broadcast(y.shape))
    multiply(call, product.left(a), product.right(b), product.result(y), accumulate, bias, added, fused)
    gate = None if product.activation == IDENTITY else y
    is_whole = residual is not None and residual.shape == y.shape
    call.save((a, b, gate), product, Form.of(bias), product.y if is_whole else Form.of(residual))


def describe_backward(
    call: Description,
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    gate: Tensor | None,
    needs: Any,
    product: Product,
    bias: Form | None,
    residual: Form | None,
) -> None:
    """`gate` is the activation's input, or its output if that shows the slope as well."""
    check_matches(dy, product.y.shape, product.y.dtype)
    forms = wanted(needs, **dict(zip(call.op.fields, (product.a, product.b, bias, residual), strict=True)))
    da, add_da = accumulating_gradient(call, forms[0])
    db, add_db = accumulating_gradient(call, forms[1])
    dbias, dresidual = gradient(call, forms[2]), gradient(call, forms[3])
    whole = dresidual if dresidual and dresidual.shape == dy.shape else None
    if gate is not None:
        dz = whole or scratch(*product.y)
        call.run(sloping(product.activation, dy, gate, dz))
        dy = dz
    elif whole:
        call.run(Transform(x=dy, y=whole))
    if da is not None:
        multiply_summing(call, product.result(dy), swapped(product.right(b)), product.left(da), add_da)
    if db is not None:
        left, right, target = swapped(product.left(a)), product.result(dy), product.right(db)
        operands = (swapped(right), swapped(left), db) if product.is_linear else (left, right, target)
        multiply_summing(call, *operands, add_db)
    if dbias is not None:
        sum_into(call, product.result(dy), dbias)
    if dresidual and not whole:
        sum_into(call, dy, dresidual)
