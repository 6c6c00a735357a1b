"""PyTorch's autocast rules, with the small weights of consecutive layers cast by one kernel in each direction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._autograd import needs_pytorch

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


def narrow_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast's dtype on the device of `x`, if it is on."""
    device_type = _device_type(x)
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def cast(x: Any, dtype: torch.dtype | None) -> Any:
    return x if x is None or dtype is None or x.dtype is dtype or x.dtype not in _CASTABLE else x.to(dtype)


def cast_bias(bias: Any, dtype: torch.dtype | None) -> Any:
    """The kernels take a float32 bias as it is."""
    return bias if bias is None or bias.dtype is torch.float32 else cast(bias, dtype)


def widened(x: Tensor, device_type: str) -> Tensor:
    """For an op that autocast runs in float32 on one type of device."""
    widens = _device_type(x) == device_type and torch.is_autocast_enabled(device_type)
    return cast(x, torch.float32) if widens else x


def widened_for(op: str, x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """The arguments of an ATen op that this PyTorch's autocast may run in float32 on a GPU."""
    return [widened(t, "cuda") if t is not None and op in _WIDENED else t for t in (x, *parameters)]


def cast_together(weights: Iterable[Tensor]) -> dict[int, Tensor]:
    """The casts of the first of the `weights` that are about to be used, by the identity of each."""
    group: dict[int, Tensor] = {}
    room = _MOST_TOGETHER
    for weight in weights:
        room -= weight.numel()
        if room < 0:
            break
        if weight.dtype is torch.float32 and narrow_dtype(weight):
            group[id(weight)] = weight
    return dict(zip(group, NumdnnCast.apply(*group.values()), strict=True)) if len(group) > 1 else {}


def _copies(tensors: list[Tensor], dtypes: list[Any]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    torch._foreach_copy_(copies, tensors)
    return copies


class NumdnnCast(Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        casts = _copies(list(weights), [narrow_dtype(weight) for weight in weights])
        ctx.mark_non_differentiable(*[c for c, needed in zip(casts, ctx.needs_input_grad, strict=True) if not needed])
        ctx.set_materialize_grads(False)
        return tuple(casts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given or needs_pytorch(given[0]) or not all(map(torch._C._has_storage, given)):
            return gradients  # Autograd casts them one by one.
        copies = iter(_copies(given, [torch.float32] * len(given)))
        return tuple([None if gradient is None else next(copies) for gradient in gradients])
