"""As `_layers`, for resizing, sampling at the points of a grid, and the CTC loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import Sizes, dense, flag, integer, per_axis
from ._autocast import cast, narrow_dtype, widened, widened_for
from ._context import stranger_among
from ._steps import Step, step_of

_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
_FILTERS = ("linear",), ("bilinear", "bicubic"), ("trilinear",)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Step | str:
    """Resample the spatial axes."""
    spatial, is_nearest = input.ndim - 2, mode == "nearest"
    if not 1 <= spatial <= 3 or mode not in ("nearest", *_FILTERS[spatial - 1]):
        return f"numdnn has no mode {mode!r} for {input.ndim} axes"
    if flag(antialias) and (spatial != 2 or is_nearest):
        return "antialias needs the mode 'bilinear' or 'bicubic'"
    if size is not None and (scale_factor is not None or recompute_scale_factor):
        return "size excludes scale_factor and recompute_scale_factor"
    if align_corners is not None and (is_nearest or type(align_corners) is not bool):
        return f"align_corners={align_corners!r} does not suit mode {mode!r}"
    scales = None
    if size is None:
        factors: Any = scale_factor if isinstance(scale_factor, (tuple, list)) else (scale_factor,) * spatial
        pairs = list(zip(input.shape[2:], factors, strict=True))
        if not (recompute_scale_factor or align_corners) and any(factor % 1 and n * factor % 1 for n, factor in pairs):
            if any(is_unsettled(n, factor, is_nearest) for n, factor in pairs):
                return f"PyTorch's kernels differ on whether scale_factor={scale_factor!r} counts at these sizes"
            scales = tuple([float(factor) for factor in factors])
        size = [torch.sym_int(n * factor) if factor % 1 else n * int(factor) for n, factor in pairs]
    (x,) = widened_for("upsample_nearest2d" if is_nearest else "upsample_bilinear2d", input)
    sizes = tuple([integer(n) for n in size]) if isinstance(size, (tuple, list)) else per_axis(size, spatial)
    mode = "nearest" if is_nearest else "cubic" if mode == "bicubic" else "linear"
    attributes = None if scales else sizes, scales, mode, bool(align_corners), antialias, 1
    return step_of("interpolate", (dense(x),), attributes)


def is_unsettled(size: int, factor: float, is_nearest: bool) -> bool:
    """Some of PyTorch's kernels drop the fraction of a factor that keeps a size, or that doubles it in "nearest"."""
    return size < size * factor < size + 1 or (is_nearest and 2 * size < size * factor < 2 * size + 1)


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
    targets = targets if targets.dtype is torch.int32 else targets.long()  # As PyTorch takes any dtype.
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
