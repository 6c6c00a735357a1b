"""Boolean masks that Dynamo's graph makes from none of its inputs.

Hugging Face's models spell one out under compilation, where they would otherwise give none, or say `is_causal`.
Any other causal mask has to stay: a NaN passes through a mask, and `is_causal` stops it.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import functional as F

from .nodes import Words, example, is_written, memory, named

_NAMES = """arange ones zeros full new_ones new_zeros tril triu add sub diff cumsum eq ne le lt ge gt and_ or_ invert
__eq__ __ne__ logical_not getitem expand unsqueeze view reshape to bool""".split()  # noqa: SIM905
_PURE = Words({name: name for name in _NAMES})
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HUGGING_FACE = os.path.join("transformers", "masking_utils.py")


def _may_change(node: Node) -> bool:
    """Not every write counts as a version, so a call that is made only for its effect is taken for one."""
    is_given = any(user.op != "output" and not user.users and example(user) is None for user in node.users)
    return is_given or is_written(node)


def _recipe(module: GraphModule, mask: Node) -> list[Node] | None:
    """Its nodes in order, if pure ops make it from nothing, and nothing writes to their results."""
    nodes, sources = set(), [mask]
    while sources:
        if not _PURE(node := sources.pop()):
            return None
        nodes.add(node)
        sources += set(node.all_input_nodes) - nodes
    read, tensors = set(map(memory, nodes)), (node for node in module.graph.nodes if example(node) is not None)
    return None if any(memory(node) in read and _may_change(node) for node in tensors) else sorted(nodes)


def _causality(module: GraphModule, mask: Node) -> bool | None:
    """False if it hides nothing, True if it stands for `is_causal`, and otherwise None."""
    if example(mask).ndim < 2 or not (nodes := _recipe(module, mask)):
        return None
    interpreter: Any = Interpreter(module)
    with unset_fake_temporarily():
        for node in nodes:
            interpreter.env[node] = interpreter.run_node(node)
        if (kept := interpreter.env[mask]).all():
            return False
        if kept.shape[-2] != kept.shape[-1] or not any(_HUGGING_FACE in (node.stack_trace or "") for node in nodes):
            return None
        return True if (kept == kept.new_ones(kept.shape[-2:]).tril()).all() else None


def _fits(mask: Any, q: Any, k: Any) -> bool:
    """Whether PyTorch would take it. Sizes that are symbols do not count, since comparing them would fix them."""
    if mask is None or q is None or k is None or mask.dtype != torch.bool or mask.device != q.device:
        return False
    scores = (*q.shape[:-1], k.shape[-2]) if k.ndim > 1 else ()
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    return mask.ndim <= len(scores) and all(
        type(own) is int and (own == 1 or (type(size) is int and own == size)) for own, size in pairs
    )


def drop_masks(module: GraphModule) -> None:
    verdicts = dict[Node, bool | None]()
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: Any = named(node, _PARAMETERS)
        mask = given.get("attn_mask")
        if given.get("is_causal") or not _fits(*(example(given.get(name)) for name in ("attn_mask", "query", "key"))):
            continue
        if mask not in verdicts:
            verdicts[mask] = _causality(module, mask)
        if verdicts[mask] is not None:
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": verdicts[mask]}
