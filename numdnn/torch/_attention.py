"""Which calls of `scaled_dot_product_attention` the core takes, and its attention in PyTorch's own ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops.attention.problems import DRAW_BITS, KEY_MIXING, KEY_STEP, ROW_MIXING, ROW_STEP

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


def _draw(words: Any, mixing: Any, width: int, bits: int) -> Tensor:
    """In int64, whose shifts keep the sign."""

    def top(words: Tensor, count: int) -> Tensor:
        return words >> width - count & (1 << count) - 1

    for shift, factor in mixing:
        words = (words ^ top(words, width - shift)) * _signed(factor)
    return top(words, bits)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _kept(scores: Tensor, seed: Tensor | None, offset: int | None, dropout: float) -> Tensor:
    rows, keys = (torch.arange(count, device=scores.device) for count in (scores.shape[:-1].numel(), scores.shape[-1]))
    counters = (rows + 1) * _signed(ROW_STEP) + (_signed(offset or 0) if seed is None else seed.reshape(1))
    words = _draw(counters, ROW_MIXING, 64, 32)[:, None] + keys * KEY_STEP
    return (_draw(words, KEY_MIXING, 32, DRAW_BITS) >= round(dropout * 2**DRAW_BITS)).view(scores.shape)


def written_out(q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *attributes: Any) -> Tensor:
    """With the same dropout. It stores the scores, and has no window."""
    causal, scale, _, dropout, offset, unguarded = attributes
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    if q.ndim > 2:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) if t.ndim > 2 else t for t in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], v.shape[:-2]), -1, -1)
        if mask is not None:
            scores = scores + (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
        if causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        is_empty = (scores == -torch.inf).all(-1, keepdim=True) & (not unguarded)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        if dropout:
            weights = weights * _kept(scores, seed, offset, dropout) * (1 / (1 - dropout) if dropout < 1 else 0.0)
        return (weights @ v.to(wide)).to(dtype)
