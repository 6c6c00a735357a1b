"""RMS norm and cross-entropy as single ops with gradients of their own, which ATen has only in pieces.

The bodies of the custom ops serve where no backend has a kernel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@torch.library.custom_op("numdnn::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rstd = (x.to(_wide(x)).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd.contiguous()


@torch.library.custom_op("numdnn::rms_norm_backward", mutates_args=())
def _rms_norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    normal, scaled = x * rstd, dy.to(rstd.dtype) * (1 if weight is None else weight)
    dx = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    dweight = (dy * normal).reshape(-1, x.shape[-1]).sum(0)
    return dx.to(x.dtype).contiguous(), dweight.to((x if weight is None else weight).dtype)


@torch.library.custom_op("numdnn::cross_entropy", mutates_args=())
def _cross_entropy(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As the problem CrossEntropy."""
    largest = x.to(_wide(x)).amax(1)
    shifted = x - largest[:, None]
    logarithm = shifted.exp().sum(1).log()
    return logarithm - shifted.gather(1, target[:, None])[:, 0], largest, logarithm


_rms_norm.register_fake(lambda x, weight, eps: (x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=_wide(x))))
_rms_norm_backward.register_fake(
    lambda dy, x, rstd, weight: (x.new_empty(x.shape), (x if weight is None else weight).new_empty(x.shape[-1]))
)
_cross_entropy.register_fake(lambda x, target: tuple(x.new_empty(x.shape[0], dtype=_wide(x)) for _ in range(3)))

RMS_NORM, RMS_NORM_BACKWARD = torch.ops.numdnn.rms_norm.default, torch.ops.numdnn.rms_norm_backward.default
CROSS_ENTROPY = torch.ops.numdnn.cross_entropy.default


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        y, rstd = RMS_NORM(x, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        dx, dweight = RMS_NORM_BACKWARD(dy, *ctx.saved_tensors)
        return dx, dweight if ctx.needs_input_grad[1] else None, None


class _Losses(Function):
    """It keeps the logits and two numbers for each row, and its gradient is one elementwise pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor) -> Tensor:
        losses, *statistics = CROSS_ENTROPY(x, target)
        ctx.save_for_backward(x, target, *statistics)
        return losses

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        x, *vectors = ctx.saved_tensors
        target, largest, logarithm = (vector[:, None] for vector in vectors)
        shares, is_target = (x - largest - logarithm).exp(), torch.arange(x.shape[1], device=x.device) == target
        return (torch.where(is_target, shares - 1, shares) * dy[:, None]).to(x.dtype), None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """Over the last axis, with a result of `dtype`."""
    x = x.to(torch.promote_types(x.dtype, dtype))
    weight = weight if weight is None or weight.dtype == x.dtype else weight.to(_wide(x))
    return _RmsNorm.apply(x, weight, eps).to(dtype)


def cross_entropy(x: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    """Of rows of logits, and a class for each."""
    counts = target != ignored
    losses = torch.where(counts, _Losses.apply(x, torch.where(counts, target, 0)), 0)
    total = losses if reduction == "none" else losses.sum()
    return (total / counts.to(losses.dtype).sum() if reduction == "mean" else total).to(dtype)
