"""RMS norm and cross-entropy as single ops with gradients of their own, which ATen has only in pieces.

The bodies of the custom ops serve where no backend has a kernel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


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


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Two inputs, and the numbers for each row."""
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _pull_norm(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    x, weight, rstd = ctx.saved_tensors
    dx, dweight = RMS_NORM_BACKWARD(dy, x, rstd, weight)
    return dx, dweight if ctx.needs_input_grad[1] else None, None


def _pull_losses(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor, None]:
    """One elementwise pass."""
    x, *vectors = ctx.saved_tensors
    target, largest, logarithm = (vector[:, None] for vector in vectors)
    shares, is_target = (x - largest - logarithm).exp(), torch.arange(x.shape[1], device=x.device) == target
    return (torch.where(is_target, shares - 1, shares) * dy[:, None]).to(x.dtype), None


_rms_norm.register_autograd(_pull_norm, setup_context=_keep)
_cross_entropy.register_autograd(_pull_losses, setup_context=_keep)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """Over the last axis, with a result of `dtype`."""
    x = x.to(torch.promote_types(x.dtype, dtype))
    weight = weight if weight is None or weight.dtype == x.dtype else weight.to(_wide(x))
    return RMS_NORM(x, weight, eps)[0].to(dtype)


def cross_entropy(x: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    """Of rows of logits, and a class for each."""
    counts = target != ignored
    losses = torch.where(counts, CROSS_ENTROPY(x, torch.where(counts, target, 0))[0], 0)
    total = losses if reduction == "none" else losses.sum()
    return (total / counts.to(losses.dtype).sum() if reduction == "mean" else total).to(dtype)
