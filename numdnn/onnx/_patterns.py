"""Recognising what an exporter has spelt out. A pattern is written as the Python that it was traced from.

In a pattern a name stands for any value, a number for a constant that rounds to it, and a call for a node. Both
orders of `+` and `*` match, and a node may have more inputs than its call.
"""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from .._numbers import FORMATS
from ..backend import Tensor
from ._lowering import Origin
from ._table import F
from ._values import origin_of, scalar

Bindings = dict[str, Tensor]

_SIGNS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}

_PATTERNS: dict[str, list[tuple[ast.expr, Callable[..., Tensor | None]]]] = defaultdict(list)


def pattern(*spellings: str) -> Callable[[F], F]:
    """Registers `function(node, **names)`, which gives the node's value another way, or None."""

    def register(function: F) -> F:
        for tree in (ast.parse(spelling, mode="eval").body for spelling in spellings):
            _PATTERNS[_parts(tree)[0]].append((tree, function))
        return function

    return register


def recognise(node: Origin) -> Tensor | None:
    for tree, function in _PATTERNS.get(node.op, ()):
        for names in _node_matches(tree, node, {}):
            if value := function(node, **names):
                return value
    return None


def is_about(value: Any, number: float, dtype: str) -> bool:
    eps = FORMATS[dtype if dtype in ("float16", "bfloat16") else "float32"].eps * (dtype != "float64")
    return isinstance(value, int | float) and math.isclose(value, number, rel_tol=max(eps, 1e-15))


def _parts(tree: Any) -> tuple[str, list[ast.expr]]:
    return (
        (_SIGNS[type(tree.op)], [tree.left, tree.right]) if isinstance(tree, ast.BinOp) else (tree.func.id, tree.args)
    )


def _matches(tree: ast.expr, x: Any, names: Bindings) -> Iterator[Bindings]:
    match tree:
        case _ if x is None:
            pass
        case ast.Name(name) if names.get(name, x) is x:
            yield names | {name: x}
        case ast.NamedExpr(name, inner):
            for more in _matches(inner, x, names):
                yield from _matches(name, x, more)
        case ast.Constant(int(number) | float(number)) if x.size == 1 and is_about(scalar(x), number, x.dtype):
            yield names
        case ast.BinOp() | ast.Call() if node := origin_of(x, _parts(tree)[0]):
            yield from _node_matches(tree, node, names)


def _node_matches(tree: ast.expr, node: Origin, names: Bindings) -> Iterator[Bindings]:
    for inputs in (node.inputs, node.inputs[::-1]) if node.op in ("Add", "Mul") else (node.inputs,):
        found = [names] if len(inputs) >= len(trees := _parts(tree)[1]) else []
        for part, x in zip(trees, inputs, strict=False):
            found = [more for so_far in found for more in _matches(part, x, so_far)]
        yield from found
