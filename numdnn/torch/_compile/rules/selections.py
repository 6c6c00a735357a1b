"""The gradient of `qkv[0], qkv[1], qkv[2]`, which PyTorch traces as a sum of arrays that are mostly zeros."""

from __future__ import annotations

from typing import Any

import torch

from ....backend import Tensor
from ..site import RULES, Site, rule
from ..traced import value_of

aten = torch.ops.aten

_MOST_PARTS = 8


def _filled(node: Any, depth: int = _MOST_PARTS) -> set[tuple[int, int]] | None:
    """If it is zeros but for some indices of an axis, each of those with that axis."""
    target = getattr(node, "target", None)
    if target is aten.select_backward.default:
        axis, index = node.args[2:]
        size = value_of(node).shape[axis] if type(axis) is type(index) is int else None
        return {(axis % value_of(node).ndim, index % size)} if type(size) is int and size <= _MOST_PARTS else None
    if target is not aten.add.Tensor or node.kwargs or not depth:
        return None
    first = _filled(node.args[0], depth - 1)
    second = first and _filled(node.args[1], depth - 1)
    if not first or not second or first & second or len({axis for axis, _ in first | second}) > 1:
        return None
    layouts = [(value_of(part).dtype, str(value_of(part).shape)) for part in node.args]  # Comparing sizes would guard.
    return first | second if layouts[0] == layouts[1] else None


@rule("add.Tensor")
def add(site: Site, *arguments: Any) -> None:
    """Where no two parts meet, each is copied, so that the passes can have it made in its place."""
    if not (parts := _filled(site.node)):
        RULES[aten.add](site, *arguments)
        return
    (axis, _), y, first = min(parts), site.result, _filled(site.node.args[0]) or ()
    for index in range(y.shape[axis]):
        source: Tensor = arguments[(axis, index) not in first]
        site.fill(source.slice(axis, index, 1) if (axis, index) in parts else 0, y.slice(axis, index, 1))
