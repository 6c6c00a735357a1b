"""The gradients of `qkv[0], qkv[1], qkv[2]` and of `x[0::2], x[1::2]`.

PyTorch traces them as sums of arrays that are mostly zeros.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any, NamedTuple

import torch

from ....backend import Tensor
from ..site import RULES, Site, rule
from ..traced import value_of
from .movement import MOST_PARTS, every

aten = torch.ops.aten


class _Cells(NamedTuple):
    """An array is zeros but for these. In each, the index along each axis leaves a remainder by that axis's period."""

    periods: dict[int, int]
    remainders: set[tuple[int, ...]]


def _filled(node: Any, depth: int = MOST_PARTS) -> _Cells | None:
    target = getattr(node, "target", None)
    if target is aten.select_backward.default:
        axis, index = node.args[2:]
        size = value_of(node).shape[axis] if type(axis) is type(index) is int else None
        if type(size) is not int or size > MOST_PARTS:
            return None
        return _Cells({axis % value_of(node).ndim: size}, {(index % size,)})
    if target is aten.slice_backward.default:
        return _sliced(node, depth)
    if target is not aten.add.Tensor or node.kwargs or not depth:
        return None
    first = _filled(node.args[0], depth - 1)
    second = first and _filled(node.args[1], depth - 1)
    if not first or not second or first.remainders & second.remainders:
        return None
    # Comparing sizes would guard.
    layouts = [
        (value_of(part).dtype, str(value_of(part).shape), list(cells.periods.items()))
        for part, cells in zip(node.args, (first, second), strict=True)
    ]
    return first._replace(remainders=first.remainders | second.remainders) if layouts[0] == layouts[1] else None


def _sliced(node: Any, depth: int) -> _Cells | None:
    """Of `x[start::step]`, whose own gradient may be that of such a slice along one other axis."""
    source, _, *numbers = node.args
    if any(type(number) is not int for number in numbers):
        return None
    axis, start, stop, step = numbers
    if not 0 <= start < step <= MOST_PARTS or step == 1 or stop != sys.maxsize:
        return None
    axis, inner = axis % value_of(node).ndim, depth and source.target is node.target and _sliced(source, 0)
    inner = inner if inner and axis not in inner.periods else _Cells({}, {()})
    return _Cells(inner.periods | {axis: step}, {(*cell, start) for cell in inner.remainders})


@rule("add.Tensor")
def add(site: Site, *arguments: Any) -> None:
    """Where no two parts meet, each is copied, so that the passes can have it made in its place."""
    if not (cells := _filled(site.node)) or not (first := _filled(site.node.args[0])):
        RULES[aten.add](site, *arguments)
        return

    def part(x: Tensor, cell: tuple[int, ...]) -> Tensor:
        for (axis, period), remainder in zip(cells.periods.items(), cell, strict=True):
            x = every(x, axis, remainder, period)
        return x

    for cell in itertools.product(*map(range, cells.periods.values())):
        source = part(arguments[cell not in first.remainders], cell)
        site.fill(source if cell in cells.remainders else 0, part(site.result, cell))
