"""PyTorch's autocast rules, with the small weights of consecutive layers cast by one kernel in each direction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from ._pass import this_pass

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_WIDENED = [
    op
    for op in ("group_norm", "layer_norm", "rms_norm", "upsample_nearest2d", "upsample_bilinear2d")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")
]
# The gradients of weights that are cast together arrive together. This many elements fit one of
# DistributedDataParallel's buckets, so that they delay no communication.
_MOST_TOGETHER = 1 << 22


def _device_type(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype is not dtype and x.dtype in _CASTABLE else x


def narrowed(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """For a convolution or a linear layer. A float32 bias is not cast, since the kernels take it as it is."""
    device_type = _device_type(x)
    if not torch.is_autocast_enabled(device_type):
        return x, weight, bias
    dtype = torch.get_autocast_dtype(device_type)
    if not is_compiling():
        weight = this_pass.casts.pop(id(weight), weight)
    if bias is not None and bias.dtype is not torch.float32:
        bias = _cast(bias, dtype)
    return _cast(x, dtype), _cast(weight, dtype), bias


def narrowed_weight(x: Tensor, weight: Tensor) -> Tensor | None:
    """As `narrowed`, or None if that would cast `x`."""
    device_type = _device_type(x)
    if not torch.is_autocast_enabled(device_type):
        return weight
    dtype = torch.get_autocast_dtype(device_type)
    return _cast(this_pass.casts.pop(id(weight), weight), dtype) if x.dtype is dtype else None


def narrowed_recurrent(x: Tensor, weights: Any, state: Any) -> tuple[Tensor, Any, Any]:
    """As `narrowed`, for each entry of a recurrent layer's `all_weights`, and for the parts of its state."""
    if not torch.is_autocast_enabled(_device_type(x)):
        return x, weights, state
    dtype = torch.get_autocast_dtype(_device_type(x))
    weights = [[p if p.dim() == 1 and p.dtype is torch.float32 else _cast(p, dtype) for p in ps] for ps in weights]
    return _cast(x, dtype), weights, [part if part is None else _cast(part, dtype) for part in state]


def widened(x: Tensor, device_type: str) -> Tensor:
    """For an op that autocast runs in float32 on one type of device."""
    widens = _device_type(x) == device_type and torch.is_autocast_enabled(device_type)
    return _cast(x, torch.float32) if widens else x


def widened_for(op: str, x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """The arguments of an ATen op that this PyTorch's autocast may run in float32 on a GPU."""
    return [widened(t, "cuda") if t is not None and op in _WIDENED else t for t in (x, *parameters)]


def may_cast_ahead() -> bool:
    return not is_compiling() and torch._C._is_any_autocast_enabled() and not this_pass.casts


def cast_ahead(weights: Iterable[Tensor]) -> None:
    """Cast the first of the `weights` that are about to be used, for `narrowed` to pick up."""
    group: dict[int, Tensor] = {}
    room = _MOST_TOGETHER
    for weight in weights:
        room -= weight.numel()
        if room < 0:
            break
        if weight.dtype is torch.float32 and torch.is_autocast_enabled(_device_type(weight)):
            group[id(weight)] = weight
    if len(group) > 1:
        this_pass.casts = dict(zip(group, NumdnnCast.apply(*group.values()), strict=True))


def _copies(tensors: list[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    torch._foreach_copy_(copies, tensors)
    return copies


class NumdnnCast(Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        casts = _copies(list(weights), [torch.get_autocast_dtype(_device_type(weight)) for weight in weights])
        ctx.mark_non_differentiable(*[c for c, needed in zip(casts, ctx.needs_input_grad, strict=True) if not needed])
        ctx.set_materialize_grads(False)
        return tuple(casts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if torch.is_grad_enabled() or not given:
            return gradients  # Autograd casts them one by one, which can be differentiated.
        copies = iter(_copies(given, [torch.float32] * len(given)))
        return tuple([None if gradient is None else next(copies) for gradient in gradients])
