"""Attention as one op with a gradient of its own, in place of whichever of ATen's forms PyTorch would choose.

The bodies of the custom ops serve where no backend has a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ..._runtime.registry import devices
from .._attention import SEEDS, dropped, for_each_head, scores_of, unsuited, written_out
from .._context import FLOATS

PUBLIC = torch.ops.aten.scaled_dot_product_attention.default

stands_for_softmax = ContextVar("stands_for_softmax", default=False)  # Then a row with no finite score gives NaN.

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor)"
_SETTINGS = "bool causal, float? scale, float dropout, bool unguarded"


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = *torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]), *q.shape[-3:-1]
    y = torch.empty_permuted((*rows, v.shape[-1]), others[-1], dtype=q.dtype, device=q.device)
    return y, q.new_empty((*rows, 2), dtype=torch.promote_types(q.dtype, torch.float32))


def _empty_gradients(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, *others: Any) -> tuple[Tensor, ...]:
    return *map(torch.empty_like, (q, k, v)), mask.new_empty(mask.shape) if others[-1] else q.new_empty(0)


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    (causal, scale, dropout, unguarded, order), inputs = settings, (q, k, v, mask, seed)
    (y, stats), scores = _empty_results(q, k, v, order), scores_of(q, k, v, mask, causal, scale)
    largest = scores.amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    total = (scores - largest).exp().sum(-1, keepdim=True)
    stats.copy_(torch.cat([largest, total.clamp(min=not unguarded).log()], -1))
    return y.copy_(written_out(*inputs, causal, scale, None, dropout, None, unguarded)), stats


def _backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *others: Any) -> tuple[Tensor, ...]:
    y, stats, causal, scale, dropout, _, with_mask = others
    weights = (scores_of(q, k, v, mask, causal, scale) - stats[..., :1] - stats[..., 1:]).exp()
    given, scale = dy.to(stats.dtype), q.shape[-1] ** -0.5 if scale is None else scale
    slopes = dropped(given @ for_each_head(v, q).mT, seed, dropout)
    dscores = weights * (slopes - (given * y).sum(-1, keepdim=True))
    dq, dk, dv, dmask = results = _empty_gradients(dy, q, k, v, mask, with_mask)
    dq.copy_((dscores @ for_each_head(k, q) * scale).sum_to_size(q.shape))
    for result, terms in (
        (dk, dscores.mT @ q.to(stats.dtype) * scale),
        (dv, dropped(weights, seed, dropout).mT @ given),
    ):
        terms = terms.unflatten(-3, (result.shape[-3], -1)).sum(-3) if result.ndim > 2 else terms
        result.copy_(terms.sum_to_size(result.shape))
    if with_mask:
        dmask.copy_(dscores.sum_to_size(mask.shape))
    return results


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:-1]


def _pull(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    gradients = BACKWARD(dy, *ctx.saved_tensors, *ctx.settings, needs[3])
    return tuple(gradients[place] if needed else None for place, needed in enumerate(needs))


_attention = torch.library.custom_op(
    "numdnn::attention", _forward, mutates_args=(), schema=f"({_INPUTS}, {_SETTINGS}, int[] order) -> (Tensor, Tensor)"
)
_attention_backward = torch.library.custom_op(
    "numdnn::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor dy, {_INPUTS}, Tensor y, Tensor stats, {_SETTINGS}, bool with_mask) -> {_GRADIENTS}",
)
_attention.register_fake(_empty_results)
_attention.register_autograd(_pull, setup_context=_keep)
_attention_backward.register_fake(_empty_gradients)

FORWARD, BACKWARD = torch.ops.numdnn.attention.default, torch.ops.numdnn.attention_backward.default


def is_served(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool = True) -> bool:
    """Whether the core takes a call that PyTorch does. It has all of the result's axes in `q`."""
    tensors = [x for x in (q, k, v, mask) if x is not None]
    return (
        all(x.layout is torch.strided and not x.is_nested and x.ndim <= q.ndim for x in tensors)
        and q.dtype in FLOATS
        and str(q.device) in devices()
        and k.shape[-3:-1] == v.shape[-3:-1]
        and not unsuited(q, k, v, None, False, grouped and k.ndim > 2)
        and all(x.numel() for x in tensors)
    )


def attend(*inputs: Any, order: Sequence[int], causal: bool, scale: Any, dropout: Any, unguarded: bool) -> Tensor:
    """Of q, k, v and the mask. The result is a copy, which a model may overwrite, and which the graph removes."""
    seed = torch.randint(SEEDS, (1,), device=inputs[0].device) if dropout else None
    return FORWARD(*inputs, seed, causal, scale, dropout, unguarded, order)[0].clone()


def as_step(q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *attributes: Any) -> Tensor:
    """A call of `numdnn.torch.functional`."""
    causal, scale, _, dropout, _, unguarded = attributes
    if not is_served(q, k, v, mask):
        return written_out(q, k, v, mask, seed, *attributes)
    return FORWARD(q, k, v, mask, seed, causal, scale, dropout, unguarded, q.dim_order())[0]


def scaled_dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0.0, causal: bool = False, **keywords: Any
) -> Tensor:
    """PyTorch's own code checks the call, and shows the result's memory order, without being traced."""

    def in_pytorch() -> Tensor:
        return PUBLIC._op_dk(DispatchKey.CompositeImplicitAutograd, q, k, v, mask, dropout, causal, **keywords)

    if not is_served(q, k, v, mask, keywords.get("enable_gqa", False)):
        return in_pytorch()
    for x in (q, k, v, mask):
        if isinstance(x, FunctionalTensor):
            x.sync()  # A view whose base was written to is made again when it is next read, which has to be traced.
    with disable_proxy_modes_tracing():
        order = in_pytorch().dim_order()
    scale, unguarded = keywords.get("scale"), stands_for_softmax.get()
    return attend(q, k, v, mask, order=order, causal=causal, scale=scale, dropout=dropout, unguarded=unguarded)
