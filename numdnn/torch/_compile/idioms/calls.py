"""PyTorch's calls that hold attention, and that tracing would not show as `scaled_dot_product_attention`."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from ..attending import attend, is_served, stands_for_softmax
from .nodes import bound, example, named

_FORMS = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention attention_math"
_ATEN = [getattr(torch.ops.aten, f"_scaled_dot_product_{name}") for name in _FORMS.split()]
_MOST_RESULTS = max(len(op.default._schema.returns) for op in _ATEN)


def _has_one_result(node: Node) -> bool:
    """Whether only its first is read."""
    return all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users)


def _in_one_form(q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> tuple[Any, ...]:
    return attend(q, k, v, mask, **settings, unguarded=False), *[None] * _MOST_RESULTS


def _replace_form(node: Node, op: Any) -> None:
    """One of the ops that `scaled_dot_product_attention` chooses among."""
    given = named(node, (entry.name for entry in op.default._schema.arguments))
    inputs = given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias"))
    q, k, v, mask = values = [example(x) for x in inputs]
    causal, dropout = given.get("is_causal", False), given.get("dropout_p", 0.0)
    if any(x is not None and value is None for x, value in zip(inputs, values, strict=True)):
        return
    is_boolean = mask is not None and mask.dtype == torch.bool  # The forms add it as it is.
    if is_boolean or given.get("dropout_mask") or not is_served(q, k, v, mask):
        return
    if causal and q.shape[-2] != k.shape[-2]:  # They differ on the corner.
        return
    order = node.meta["example_value"][0].dim_order()
    settings = {"order": order, "causal": causal, "scale": given.get("scale"), "dropout": dropout}
    node.target, node.args, node.kwargs = _in_one_form, (*inputs, settings), {}


def _without_weights(**arguments: Any) -> Any:
    arguments |= {"need_weights": False, "is_causal": False}  # That is only a hint about the mask.
    token = stands_for_softmax.set(True)
    try:
        return F.multi_head_attention_forward(**arguments)
    finally:
        stands_for_softmax.reset(token)


def _replace_layer(node: Node) -> None:
    """`nn.MultiheadAttention` writes attention out unless it is told that the weights are not needed."""
    if (given := bound(node, F.multi_head_attention_forward))["need_weights"] is True:
        node.target, node.args, node.kwargs = _without_weights, (), given


def _heads(inputs: tuple[Tensor, ...], heads: int, parameters: Any, mask: Tensor | None, kind: int | None) -> Tensor:
    """Of `(batch, length, features)`, with the projections. Any number but 0 in its mask hides a key."""
    (x, key, value), (weight, bias, *projection) = inputs, parameters
    if x is key is value:
        parts = F.linear(x, weight, bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, inputs, weight.chunk(3), bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None:
        mask = (mask[:, None, None] if kind == 1 else mask) == 0
    y = attend(q, k, v, mask, order=[0, 2, 1, 3], causal=False, scale=None, dropout=0.0, unguarded=True)
    return F.linear(y.transpose(1, 2).flatten(2), *projection)


def _native_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *others: Any) -> tuple[Tensor, None]:
    *parameters, mask, _, _, kind = others
    return _heads((q, k, v), heads, parameters, mask, kind), None


def _native_encoder(x: Tensor, size: int, heads: int, *others: Any) -> Tensor:
    parameters, (uses_gelu, norms_first, eps), norms, dense = others[:4], others[4:7], others[7:11], others[11:15]
    activation = F.gelu if uses_gelu else F.relu
    layers = (
        lambda x: _heads((x, x, x), heads, parameters, *others[15:]),
        lambda x: F.linear(activation(F.linear(x, *dense[:2])), *dense[2:]),
    )
    for layer, (weight, bias) in zip(layers, (norms[:2], norms[2:]), strict=True):
        norm = partial(F.layer_norm, normalized_shape=[size], weight=weight, bias=bias, eps=eps)
        x = layer(norm(x)) + x if norms_first else norm(layer(x) + x)
    return x


_NATIVE: Any = {
    torch._native_multi_head_attention: _native_attention,
    torch._transformer_encoder_layer_fwd: _native_encoder,
}


def _replace_native(node: Node, op: Any) -> None:
    """The single ops that PyTorch's layers call in inference."""
    schema = getattr(torch.ops.aten, op.__name__).default._schema
    x, value = example(node.args[0]), node.meta["example_value"]
    if node.kwargs or len(node.args) != len(schema.arguments) or x is None or x.is_nested:
        return
    if isinstance(value, tuple) and not _has_one_result(node):
        return
    head = x[..., : x.shape[-1] // node.args[4 if isinstance(value, tuple) else 2]]
    if is_served(head, head, head, None) and (value[0] if isinstance(value, tuple) else value).dtype == x.dtype:
        node.target = _NATIVE[op]


def replace_calls(module: GraphModule) -> None:
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        op = getattr(node.target, "overloadpacket", node.target)
        if op in _NATIVE:
            _replace_native(node, op)
        elif op in _ATEN and _has_one_result(node):
            _replace_form(node, op)
        elif op is F.multi_head_attention_forward and _has_one_result(node):
            _replace_layer(node)
