"""Boolean masks that Dynamo's graph makes from none of its inputs.

Hugging Face's models spell one out under compilation, where they would otherwise give none, or say `is_causal`.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import functional as F

from .idioms import example

_METHODS = """arange ones zeros full new_ones new_zeros tril triu add sub diff cumsum eq ne le lt ge gt and_ or_ invert
__eq__ __ne__ logical_not getitem expand unsqueeze view reshape to bool""".split()  # noqa: SIM905
_FUNCTIONS = {getattr(owner, name) for name in _METHODS for owner in (operator, torch) if hasattr(owner, name)}
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _is_pure(node: Node) -> bool:
    known: Any = {"call_method": _METHODS, "call_function": _FUNCTIONS}.get(node.op, ())
    return node.target in known and example(node) is not None and "out" not in node.kwargs


def _may_change(node: Node) -> bool:
    """Not every write counts as a version, so a call that is made only for its effect is taken for one."""
    is_given = any(user.op != "output" and not user.users and example(user) is None for user in node.users)
    return is_given or example(node).is_inference() or example(node)._version > 0


def _constant(module: GraphModule, mask: Node) -> Tensor | None:
    """Its value, if pure ops make it from nothing, and nothing writes to their results."""
    nodes, sources = set(), [mask]
    while sources:
        if not _is_pure(node := sources.pop()):
            return None
        nodes.add(node)
        sources += set(node.all_input_nodes) - nodes
    memory = {example(node).untyped_storage()._cdata for node in nodes}
    tensors = (node for node in module.graph.nodes if example(node) is not None)
    if any(example(node).untyped_storage()._cdata in memory and _may_change(node) for node in tensors):
        return None
    interpreter = Interpreter(module)
    with unset_fake_temporarily():
        for node in filter(nodes.__contains__, module.graph.nodes):
            interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[mask]


def _causality(module: GraphModule, mask: Node) -> bool | None:
    """False if it hides nothing, True if it hides just the later keys, and otherwise None."""
    if (kept := _constant(module, mask)) is None or kept.ndim < 2:
        return None
    with unset_fake_temporarily():
        if kept.all():
            return False
        is_square = kept.shape[-2] == kept.shape[-1]
        return True if is_square and (kept == kept.new_ones(kept.shape[-2:]).tril()).all() else None


def _fits(mask: Any, q: Any, k: Any) -> bool:
    """Whether PyTorch would take it. Sizes that are symbols do not count, since comparing them would fix them."""
    if mask is None or q is None or k is None or mask.dtype != torch.bool or mask.device != q.device:
        return False
    scores = (*q.shape[:-1], k.shape[-2]) if k.ndim > 1 else ()
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    return mask.ndim <= len(scores) and all(
        type(own) is int and (own == 1 or (type(size) is int and own == size)) for own, size in pairs
    )


def drop_plain_masks(module: GraphModule) -> bool:
    """Whether any call has changed."""
    verdicts, changed = dict[Node, bool | None](), False
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: Any = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask = given.get("attn_mask")
        if given.get("is_causal") or not _fits(*(example(given.get(name)) for name in ("attn_mask", "query", "key"))):
            continue
        if mask not in verdicts:
            verdicts[mask] = _causality(module, mask)
        if verdicts[mask] is not None:
            node.args, node.kwargs, changed = (), given | {"attn_mask": None, "is_causal": verdicts[mask]}, True
    return changed
