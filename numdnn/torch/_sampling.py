"""As `_layers`, for sampling at the points of a grid and for the CTC loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import flag, integer
from ._autocast import cast, narrow_dtype, widened
from ._context import stranger_among
from ._steps import Step, step_of

_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Step | str:
    """The values of `(N, C, [D,] H, W)` at the points of a grid."""
    if reason := stranger_among((grid,)):
        return reason
    if mode not in _MODES or (mode == "bicubic" and input.ndim != 4):
        return f"there is no mode {mode!r} for {input.ndim} axes"
    if (narrow := narrow_dtype(input)) and (input.is_cpu or not input.dtype is grid.dtype is narrow):
        input, grid = cast(input, torch.float32), cast(grid, torch.float32)
    if input.dtype is not grid.dtype or not grid.numel():
        return "its grid is empty, or has another dtype"
    attributes = _MODES[mode], padding_mode, align_corners is not None and flag(align_corners), 1
    return step_of("grid_sample", (input.contiguous(), grid), attributes)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Step | str:
    """The loss of connectionist temporal classification, from `(steps, [batch,] classes)`."""
    x, is_batched = widened(log_probs, "cpu"), log_probs.ndim == 3
    if reason := stranger_among((targets,)):
        return reason
    if x.element_size() < 4 or reduction not in ("none", "mean", "sum"):
        return f"there is no CTC loss of {x.dtype} with reduction={reduction!r}"
    if isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor):
        return "only one of its lengths is a tensor"
    x = x if is_batched else x.unsqueeze(1)
    steps, counts = (_vector(lengths) for lengths in (input_lengths, target_lengths))
    if steps.is_cpu and counts.is_cpu and not is_dynamo_compiling():  # Elsewhere a look would wait for the device.
        most, own = steps.tolist(), counts.tolist()
        fits = sum(own) == len(targets) if targets.ndim == 1 else max(own) <= targets.shape[1]
        if not fits or min(most + own) < 0 or max(most) > len(x):
            return "its lengths do not fit its arrays"
    targets, steps, counts = (tensor.to(x.device) for tensor in (targets, steps, counts))

    def reduced(losses: Tensor) -> Tensor:
        if reduction == "none":
            return losses if is_batched else losses.squeeze(0)
        return losses.sum() if reduction == "sum" else (losses / counts.clamp(min=1)).mean()

    return step_of("ctc_loss", (x, targets, steps, counts), (integer(blank), flag(zero_infinity)), reduced)


def _vector(lengths: Any) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths.reshape(-1)
    return torch.tensor([integer(n) for n in lengths], dtype=torch.int64, device="cpu")
