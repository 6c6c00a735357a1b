"""Attention. What numdnn's does not have runs as the function that ONNX defines it by."""

from __future__ import annotations

from typing import Any

import numdnn

from ...backend import Tensor
from .._lowering import lowering
from .._table import operator
from .._values import joined, reshaped


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)).permute(0, 2, 1, 3)


@operator(without=["nonpad_kv_seqlen"], softcap=[0], softmax_precision=[1])
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Any:
    past = past_key.shape[2] if past_key else 0
    is_usual = not mask or (mask.dtype in ("bool", q.dtype) and mask.shape[-1:] == (past + k.shape[-2],))
    if not is_usual or v.dtype != q.dtype or any(lowering().outputs[3:]) or 0 <= left_window_size < past:
        return NotImplemented
    k, v = _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    k, v = (joined([earlier, x], 2) if earlier else x for earlier, x in ((past_key, k), (past_value, v)))
    right = 0 if is_causal else right_window_size
    window = None if left_window_size < 0 else left_window_size - past, None if right < 0 else right + past
    y = numdnn.attention(_by_head(q, q_num_heads), k, v, mask, scale=scale, window=window)
    return y if q.ndim == 4 else reshaped(y.permute(0, 2, 1, 3), (*q.shape[:2], y.shape[1] * y.shape[3])), k, v
