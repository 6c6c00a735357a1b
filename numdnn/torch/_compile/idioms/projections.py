"""Making one product of the linear layers that give an attention its queries, keys and values from the same input.

Each of their gradients is then one product too.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from .nodes import example

_VIEWS = ("view", "reshape", "transpose", "permute", "contiguous", "unflatten", "size")
_PURE = (F.linear, operator.mul, operator.getitem)


def _together(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None, float]], dtype: torch.dtype) -> list[Tensor]:
    """Autocast would copy the parameters anyway, and the graph's passes have those casts write side by side."""

    def narrowed(parameter: Tensor, factor: float) -> Tensor:
        return (parameter if factor == 1 else parameter * factor).to(dtype)

    weights = [narrowed(weight, factor) for weight, _, factor in layers]
    biases = [
        x.new_zeros(len(w), dtype=dtype) if bias is None else narrowed(bias, factor) for w, bias, factor in layers
    ]
    y = F.linear(x, torch.cat(weights), torch.cat(biases) if any(layer[1] is not None for layer in layers) else None)
    return [
        part.clone(memory_format=torch.contiguous_format) for part in y.split([len(weight) for weight in weights], -1)
    ]


def _without_factor(layer: Node) -> tuple[Any, Any, float]:
    """Its weight and bias, and the power of two by which its only user multiplies it. That user is removed.

    In bfloat16, which has float32's range, it rounds nothing, so it may as well scale the parameters.
    """
    (user, *others), (_, weight, bias, *_) = layer.users, (*layer.args, None)
    factor = user.args[1] if user.target is operator.mul and not others else None
    if type(factor) is not float or math.frexp(factor)[0] != 0.5 or example(layer).dtype != torch.bfloat16:
        return weight, bias, 1.0
    if example(user).requires_grad != example(layer).requires_grad:  # It lies under `no_grad`.
        return weight, bias, 1.0
    user.replace_all_uses_with(layer)
    layer.graph.erase_node(user)
    return weight, bias, factor


def _is_step(node: Node) -> bool:
    """Whether it changes no array and no mode."""
    return node.target in _VIEWS if node.op == "call_method" else node.op == "placeholder" or node.target in _PURE


def _source(node: Any) -> Node | None:
    """The linear layer of which it is a view or a multiple, if autocast narrows its weight."""
    while isinstance(node, Node) and node.op != "placeholder" and node.target is not F.linear and _is_step(node):
        node = node.args[0]
    if not isinstance(node, Node) or node.target is not F.linear or node.kwargs:
        return None
    if any(example(tensor) is None for tensor in (node, *node.args) if tensor is not None):
        return None
    _, weight, bias, *_ = map(example, (*node.args, None))
    is_plain = weight.ndim == 2 and (bias is None or str(bias.shape) == str(weight.shape[:1]))  # `==` would guard.
    return node if is_plain and weight.dtype == torch.float32 != example(node).dtype else None


def _lie_together(layers: list[Node]) -> bool:
    """Whether nothing between them could change what they read, or makes a parameter."""
    node, left = layers[0], set(layers)
    while left and _is_step(node):
        left.discard(node)
        node = node.next
    return not left and all(source < layers[0] for layer in layers for source in layer.all_input_nodes)


def join_projections(module: GraphModule) -> None:
    graph = module.graph
    for attention in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        by_input = defaultdict(list)
        for layer in sorted(set(filter(None, map(_source, attention.args[:3])))):
            by_input[layer.args[0], example(layer.args[1]).requires_grad].append(layer)
        for (x, _), layers in by_input.items():
            if len(layers) < 2 or not _lie_together(layers):
                continue
            with graph.inserting_before(layers[0]):
                parts = graph.call_function(
                    _together, (x, list(map(_without_factor, layers)), example(layers[0]).dtype)
                )
            for place, layer in enumerate(layers):
                layer.target, layer.args = operator.getitem, (parts, place)
