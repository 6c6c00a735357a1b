"""Attention that a model writes out becomes one op.

Between the two products there may be only what changes nothing but a rounding: scaling, adding, casts and views before
a softmax along the keys, and casts, views and dropout after it. `masked_fill` is not among them: it would hide a NaN.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..attending import attend, is_served
from .nodes import Words, example, is_written, memory, named

_NAMES = {
    "product": "matmul bmm",
    "add": "add iadd",
    "mul": "mul imul",
    "div": "div truediv itruediv",
    "cast": "to float type type_as contiguous",
    "view": "view reshape",
    "softmax": "softmax",
    "dropout": "dropout",
}
_WORDS = Words({name: word for word, names in _NAMES.items() for name in names.split()})
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_LONGEST = 16  # Steps before the softmax.

Step = tuple[str, Any]  # A word, and its number, its term or its shape.


def _word(node: Any) -> str:
    if not (word := _WORDS(node)) or not node.args or not example(node).is_floating_point():
        return ""
    return word if not node.kwargs or word in ("cast", "softmax", "dropout") else ""


def _carries(node: Node, source: Any) -> bool:
    """Whether it is all that reads `source`, and has the same matrices."""
    value, before = example(node), example(source)
    if before is None or len(source.users) > 1 or node.args.count(source) > 1 or before.device != value.device:
        return False
    if _word(node) == "view":
        return min(value.ndim, before.ndim) > 2 and (value.shape[-2:], value.dtype) == (before.shape[-2:], before.dtype)
    return before.is_floating_point() and value.shape == before.shape


def _step(node: Any, source: Any) -> Step | None:
    """What it does to scores, if that can be a part of attention."""
    word, others = _word(node), [argument for argument in node.args if argument is not source]
    if not word or not _carries(node, source):
        return None
    if word in ("cast", "view") and node.args[0] is source:
        return word, others
    if word in ("mul", "div") and len(others) == 1 and type(others[0]) in (int, float) and 1e-9 < others[0] < 1e9:
        return ("mul", others[0]) if word == "mul" else ("mul", 1 / others[0]) if node.args[0] is source else None
    term = example(others[0]) if word == "add" and len(others) == 1 else None
    is_alike = term is not None and term.is_floating_point() and term.device == example(node).device
    is_own = node.target is not operator.iadd or node.args[0] is source  # Otherwise it changes the term.
    return ("add", others[0]) if is_alike and is_own else None


def _before(node: Any, room: int = _LONGEST) -> list[Node] | None:
    """The nodes from a product to this one."""
    if _word(node) == "product":
        return [node]
    for source in node.args[:2] if room else ():
        if _step(node, source) and (chain := _before(source, room - 1)):
            return [*chain, node]
    return None


def _dropout(node: Node) -> Any:
    given = named(node, ("input", "p", "training"))
    return given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0.0


def _chain(softmax: Node) -> list[Node] | None:
    """From one product to the other."""
    axis = named(softmax, ("input", "dim")).get("dim")
    if axis not in (-1, example(softmax).ndim - 1) or not _carries(softmax, softmax.args[0]):
        return None
    chain = _before(softmax.args[0])
    chain = chain and [*chain, softmax]
    while chain and len(chain[-1].users) == 1 and (user := next(iter(chain[-1].users))).args[:1] == (chain[-1],):
        if _word(user) == "product":
            return [*chain, user] if user.args[1] is not chain[-1] else None
        is_passed = _word(user) in ("cast", "view", "dropout") and _carries(user, chain[-1])
        chain = [*chain, user] if is_passed else None
    return None


def _is_undisturbed(chain: list[Node]) -> bool:
    """Whether what its nodes read is the same at its end. Only memory that was ever written in place can differ."""
    watched, node = set[int](), chain[0]
    while node is not chain[-1]:
        reads = [read for read in node.all_input_nodes if example(read) is not None]
        if node in chain:
            watched.update(memory(read) for read in reads if read not in chain and is_written(read))
        elif watched.intersection(map(memory, reads)) or getattr(node.target, "__name__", "") in _SWITCHES:
            return False
        node = node.next
    return True


def _mask(like: Tensor, shape: Any, steps: list[Step]) -> tuple[Any, float, Tensor | None]:
    """The scores' shape with the most axes, the scale, and the terms' sum. It raises if one cannot repeat so."""
    shapes, terms, scale = [shape], list[tuple[Tensor, Any]](), 1.0
    for word, detail in steps:
        if word == "view":
            shapes.append(like.new_empty(()).expand(shapes[-1]).view(*detail).shape)
        elif word == "mul":
            scale, terms = scale * detail, [(term * detail, own) for term, own in terms]
        elif word == "add":
            terms.append((detail, shapes[-1]))
    finest, total = max(shapes, key=len), None
    for term, own in terms:
        steps_of = like.new_empty(term.shape).expand(own).view(finest).stride()
        term = term.reshape([size if step else 1 for size, step in zip(finest, steps_of, strict=True)])
        total = term if total is None else total + term
    return finest, scale, total


def _written_out(q: Tensor, kt: Tensor, v: Tensor, steps: list[Step], dropout: float, dtype: torch.dtype) -> Tensor:
    finest, scale, mask = _mask(q, (*q.shape[:-1], kt.shape[-1]), steps)
    if mask is not None and mask.dtype != dtype:
        mask = mask.to(torch.promote_types(dtype, torch.float32))
    inputs = (x.to(dtype).reshape(*finest[:-2], *x.shape[-2:]) for x in (q, kt.mT, v))
    y = attend(*inputs, mask, order=[*range(len(finest))], causal=False, scale=scale, dropout=dropout, unguarded=True)
    return y.view(*v.shape[:-2], *y.shape[-2:])


def _is_fusable(chain: list[Node], steps: list[Step], dropouts: list[Any]) -> bool:
    first, last = chain[0], chain[-1]
    (q, kt), v, dtype = first.args, last.args[1], example(last).dtype
    values = [example(node) for node in (q, kt, v)]
    if any(value is None or value.ndim < 2 for value in values) or len(dropouts) > 1 or example(first).dtype != dtype:
        return False
    batches = [x.shape[:-2] for x in (*values, example(chain[-2]))]
    is_plain = batches[0] == batches[1] and batches[2] == batches[3] and all(type(p) is float for p in dropouts)
    is_as_wide = all(example(node).itemsize <= max(dtype.itemsize, 4) for node in chain)
    if not (is_plain and is_as_wide and all(is_served(x, x, x, None) for x in (values[0], values[2]))):
        return False
    try:
        with values[0].fake_mode:
            _mask(values[0], example(first).shape, torch.fx.node.map_arg(steps, lambda n: n.meta["example_value"]))
    except (RuntimeError, ValueError):
        return False
    return _is_undisturbed(chain)


def replace_attention(module: GraphModule) -> None:
    for softmax in list(module.graph.nodes):
        if _word(softmax) != "softmax" or not (chain := _chain(softmax)):
            continue
        steps = [step for source, node in itertools.pairwise(chain) if (step := _step(node, source))]
        dropouts = [p for node in chain if _word(node) == "dropout" and (p := _dropout(node))]
        if _is_fusable(chain, steps, dropouts):
            last = chain[-1]
            last.args = *chain[0].args, last.args[1], steps, math.fsum(dropouts), example(last).dtype
            last.op, last.target = "call_function", _written_out
            for node in chain[-2::-1]:
                module.graph.erase_node(node)
