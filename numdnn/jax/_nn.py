"""Functions with the signatures of `jax.nn`'s, which Flax's layers take in place of those."""

from __future__ import annotations

from typing import Any

import jax
from jax import numpy as jnp

from .._errors import ArgumentError, UnsupportedError
from .._integration import lift
from .._ops.attention import functions
from ._primitive import run

_attention = lift(functions.attention, run, __package__)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
) -> Any:
    """`jax.nn.dot_product_attention` on numdnn's kernels, for `(..., length, heads, size)`.

    It also takes the keywords of Flax's `attention_fn`. A query whose keys are all masked gives zeros, where JAX gives
    their mean. The arithmetic follows `numdnn.options`, and not `implementation` or `precision`.
    """
    dropout = 0.0 if deterministic else dropout_rate
    if return_residual or module is not None:
        raise UnsupportedError("dot_product_attention: it gives neither the residual nor the weights")
    if dropout and broadcast_dropout:
        raise UnsupportedError("dot_product_attention: each head has its own dropout, so pass broadcast_dropout=False")
    if dropout and dropout_rng is None:
        raise ArgumentError(f"dot_product_attention: dropout_rate={dropout_rate!r} needs a dropout_rng")
    dtype = dtype or jnp.result_type(query, key, value)
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 3:
        shapes = f"query has shape {q.shape}, key {k.shape} and value {v.shape}"
        raise ArgumentError(f"dot_product_attention: {shapes}; each must be (..., length, heads, size)")
    y = _attention(
        *(jnp.swapaxes(x, -2, -3) for x in (q, k, v)),
        _one_mask(q, k, bias, mask, key_value_seq_lengths),
        causal=is_causal,
        scale=scale,
        window=(local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size,
        dropout=dropout,
        seed=jax.random.bits(dropout_rng, (1,), "uint32").view("int32") if dropout else None,
    )
    y = jnp.swapaxes(y, -2, -3)
    if query_seq_lengths is not None:
        y = jnp.where(_are_within(query_seq_lengths, y.shape[-3], y.ndim - 3)[..., None, None], y, 0)
    return y


def _are_within(lengths: Any, size: int, batch_axes: int) -> Any:
    lengths = jnp.asarray(lengths)
    return jnp.arange(size) < (lengths[..., None] if batch_axes else lengths.reshape(1))


def _one_mask(q: Any, k: Any, bias: Any, mask: Any, lengths: Any) -> Any:
    kept = None if mask is None else jnp.asarray(mask, bool)
    if lengths is not None:
        within = _are_within(lengths, k.shape[-3], k.ndim - 3)[..., None, None, :]
        kept = within if kept is None else kept & within
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias if bias.dtype == q.dtype else bias.astype(jnp.promote_types(q.dtype, "float32"))
        kept = bias if kept is None else jnp.where(kept, bias, -jnp.inf)
    return kept[0] if kept is not None and kept.ndim == q.ndim + 1 and len(kept) == 1 else kept
