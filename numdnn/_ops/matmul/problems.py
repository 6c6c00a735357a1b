"""The matrix product. `linear` and the gradients of both are cases of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ...backend._rules import check_function, or_wider, require
from ...backend.activations import IDENTITY, Activation
from ...backend.expr import activated, number, operand
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor, Tensors
from ...backend.window import Window
from ..conv.problems import Conv, ConvBackwardInput, ConvBackwardWeight
from ..elementwise.problems import Map

MAX_BATCH_AXES = 3

_DEEP, _DEEP_RATIO = 8192, 8  # An inner axis so long, and so many times the others, is summed in parts.


@dataclass(frozen=True, kw_only=True)
class Matmul(Problem):
    """`y = activation(a @ b + bias + residual)`, or `y +=` that. `y` may be exactly `residual`.

    `a` is `(*batch, rows, depth)` and `b` is `(*batch, depth, columns)`, with up to three batch axes, along which
    strides of 0 broadcast. `bias` is `(columns,)`, of the data's dtype or its accumulator's. The activation may be a
    function.
    """

    op = "matmul"
    outputs = ("y",)

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    y: Tensor
    activation: Activation = IDENTITY
    accumulate: bool = False
    precision: str = "default"

    @property
    def flops(self) -> int:
        return 2 * self.y.size * self.a.shape[-1]

    @property
    def is_bare(self) -> bool:
        """Whether nothing follows the sums, but for accumulating."""
        return self.bias is None and self.residual is None and self.activation == IDENTITY

    def transposed(self) -> Matmul:
        """The same work as `y.T = b.T @ a.T`. There must be no bias."""
        assert self.bias is None
        residual = self.residual and swapped(self.residual)
        return replace(self, a=swapped(self.b), b=swapped(self.a), residual=residual, y=swapped(self.y))

    def epilogue(self, sums: Tensor | None) -> Map:
        """All that follows the product, if that is in `sums`. None stands for zeros."""
        terms = [tensor for tensor in (sums, self.bias, self.residual) if tensor]
        inputs = Tensors(tensor.broadcast(self.y.shape) for tensor in (*terms, *[self.y] * self.accumulate))
        operands = [operand(place, tensor.dtype) for place, tensor in enumerate(inputs)]
        total = sum(operands[1 : len(terms)], operands[0]) if terms else number(0, self.y.dtype)
        total = total if self.activation == IDENTITY else activated(self.activation, total)
        return Map(inputs=inputs, results=Tensors([self.y]), expr=total + operands[-1] if self.accumulate else total)

    def as_convolution(self) -> Conv | ConvBackwardWeight | None:
        """The same work as the 1×1 convolution or weight gradient that suits its strides, unless `b` has a batch."""
        return next((form for form in self.restatements() if not isinstance(form, ConvBackwardInput)), None)

    def restatements(self) -> list[Any]:
        a, b, y = self.a, self.b, self.y
        if any(b.strides[:-2]):
            return []
        shared: dict[str, Any] = {"window": Window(), "accumulate": self.accumulate, "precision": self.precision}
        x, result, residual = as_pixels(a), as_pixels(y), self.residual and as_pixels(self.residual)
        weight = as_filters(swapped(b))
        conv = Conv(
            x=x, weight=weight, bias=self.bias, residual=residual, y=result, activation=self.activation, **shared
        )
        if not self.is_bare:
            return [conv]
        forms = [conv, ConvBackwardInput(dy=x, weight=as_filters(b), dx=result, **shared)]
        if y.ndim > 2:
            return forms
        gradient = ConvBackwardWeight(dy=as_pixels(swapped(a)), x=as_pixels(b), dweight=as_filters(y), **shared)
        depth = a.shape[1]
        is_deep = depth > max(_DEEP, _DEEP_RATIO * max(y.shape))
        lies_so = not runs_along(a, 1) and not runs_along(b, 0)
        return [gradient, *forms] if is_deep or lies_so else [*forms, gradient]

    def _check(self) -> None:
        require(2 <= self.y.ndim <= 2 + MAX_BATCH_AXES, f"y={self.y} must have 2 to {2 + MAX_BATCH_AXES} axes")
        *batch, rows, columns = self.y.shape
        self._expect("a", (*batch, rows, None), FLOATS)
        self._expect("b", (*batch, self.a.shape[-1], columns), [self.a.dtype])
        self._expect("y residual", self.y.shape, [self.a.dtype])
        self._expect("bias", (columns,), or_wider(self.a.dtype))
        check_function(self.activation, self.a.dtype)


def swapped(matrices: Tensor) -> Tensor:
    """Each matrix transposed."""
    return matrices.permute(*range(matrices.ndim - 2), -1, -2)


def runs_along(matrices: Tensor, side: int) -> bool:
    """Whether the elements lie closer along a matrix's axis `side`, which is 0 or 1, than along its other."""
    own, other = abs(matrices.strides[side - 2]), abs(matrices.strides[-1 - side])
    return own > 0 and not 0 < other < own


def as_pixels(tensor: Tensor) -> Tensor:
    """The images whose channels are its last axis, and whose pixels are its one to four others."""

    def five(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
        batch, *spatial, channel = values if len(values) > 2 else (filler, *values)
        return (batch, channel, *(filler,) * (3 - len(spatial)), *spatial)

    return tensor.view(five(tensor.shape, 1), five(tensor.strides, 0))


def as_filters(matrix: Tensor) -> Tensor:
    """The 1×1 filters of an `(out, in)` matrix."""
    return matrix.view((1, *matrix.shape[-2:], 1, 1, 1), (0, *matrix.strides[-2:], 0, 0, 0))
