"""The fusions that move a batch norm's work into the convolution beside it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._ops.conv.problems import Conv
from .._ops.elementwise.problems import Map
from .._ops.norm.problems import BatchNorm
from ..backend import IDENTITY, Tensor, Tensors
from ..backend.expr import apply, operand, together
from ..backend.planner import scratch
from .draft import Draft, Node
from .fusions import Fusion
from .views import coincide, innermost


def into_scales(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Outside training, a norm is a scale and a bias for the convolution before it."""
    conv, norm = first.problem, then.problem
    is_bare = conv.activation == IDENTITY and not (conv.scales or conv.residual or conv.accumulate)
    if norm.training or not is_bare or type(conv) is not Conv or not coincide(conv.y, norm.x):
        return None
    if (
        not norm.eps
        or innermost(norm.y) != innermost(conv.y)
        or (norm.residual and norm.residual.buffer == norm.x.buffer)
    ):
        return None  # Without eps a scale may be infinite, and the bias then NaN.
    if not all(draft.is_private(t, first, then) for t in (conv.y, norm.mean, norm.rstd)):
        return None
    factors = _factors(conv, norm)
    scales, bias = factors.results
    fused = replace(conv, scales=scales, bias=bias, residual=norm.residual, activation=norm.activation, y=norm.y)
    if node := draft.allows(factors, then.options) and draft.fuse([first, then], fused):
        draft.add_before(factors, node)
    return node


def _factors(conv: Conv, norm: BatchNorm) -> Map:
    present = [tensor for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias, conv.bias) if tensor]
    mean, variance, *rest = (operand(place, tensor.dtype) for place, tensor in enumerate(present))
    weight, shift, bias = (
        rest.pop(0) if t else absent for t, absent in ((norm.weight, 1), (norm.bias, 0), (conv.bias, 0))
    )
    scale = weight / apply("sqrt", variance + norm.eps)
    results = Tensors(scratch(norm.mean.shape, norm.mean.dtype) for _ in range(2))
    return Map(inputs=Tensors(present), results=results, expr=together(scale, (bias - mean) * scale + shift))


NORM_FUSIONS = [Fusion(Conv, BatchNorm, into_scales)]
