"""Which calls of `scaled_dot_product_attention` the core takes, and its attention in PyTorch's own ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops.attention.problems import DRAW_BITS, KEY_MIXING, KEY_RUN, KEY_STEP, ROW_MIXING, ROW_STEP

SEEDS = 2**62
WIDEST_ON_GPU = 256  # Larger heads have only a slow kernel there.


def unsuited(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: Any, grouped: Any) -> str | None:
    """Why a call of PyTorch's is not one for the core, which would take it."""
    if type(causal) is not bool or type(grouped) is not bool:
        return "is_causal and enable_gqa must be True or False"
    if mask is not None and (causal or mask.ndim < 2):
        return "it has both a mask and is_causal" if causal else "its mask has fewer than two axes"
    if min(q.ndim, k.ndim, v.ndim) < 2 + grouped:
        return "a tensor has too few axes"
    if not grouped and q.ndim > 2 and k.ndim > 2 and k.shape[-3] not in (1, q.shape[-3]):
        return "its heads differ, without enable_gqa"
    if q.is_cuda and max(q.shape[-1], v.shape[-1]) > WIDEST_ON_GPU:
        return f"its heads are larger than {WIDEST_ON_GPU}"
    return None


def _draw(words: Any, mixing: Any, width: int) -> Tensor:
    """Odd words of 32 bits. In int64, whose shifts keep the sign."""

    def top(words: Tensor, count: int) -> Tensor:
        return words >> width - count & (1 << count) - 1

    for shift, factor in mixing:
        words = (words ^ top(words, width - shift)) * _signed(factor)
    return top(words, 32) | 1


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, in the type that is computed in."""
    x = x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if min(q.ndim, x.ndim) > 2 else x
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scores_of(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    keys = for_each_head(k, q)
    scores = q.to(keys.dtype) @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], for_each_head(v, q).shape[:-2]), -1, -1)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores


def dropped(x: Tensor, seed: Tensor | None, dropout: float) -> Tensor:
    """The core's dropout, of an array like the scores."""
    if seed is None or not dropout:
        return x
    rows, keys = (torch.arange(count, device=x.device) for count in (x.shape[:-1].numel(), x.shape[-1]))
    run, place = (_draw(count * KEY_STEP, KEY_MIXING, 32) for count in (keys // KEY_RUN + KEY_RUN, keys % KEY_RUN))
    words = _draw((rows + 1) * _signed(ROW_STEP) + seed, ROW_MIXING, 64)[:, None] * (run * place)
    kept = words % 2**32 >> 32 - DRAW_BITS >= round(dropout * 2**DRAW_BITS)
    return x * kept.view(x.shape) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def written_out(q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *attributes: Any) -> Tensor:
    """For the calls that stand for PyTorch's. It stores the scores."""
    causal, scale, _, dropout, _, unguarded = attributes
    with torch.autocast(q.device.type, enabled=False):
        scores = scores_of(q, k, v, mask, causal, scale)
        is_empty = (scores == -torch.inf).all(-1, keepdim=True) & (not unguarded)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return (dropped(weights, seed, dropout) @ for_each_head(v, q)).to(q.dtype)
