"""RMS norm, GELU and cross-entropy become single ops.

Models spell the first two by hand, in many ways. So a factor may stand anywhere in a product, and GELU's argument is
read as a polynomial.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numpy.polynomial import Polynomial
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from .. import fused
from .nodes import Words, bound, example, named

_CASTS = ("to", "float", "type_as")
_NAMES = (*_CASTS, "add", "mul", "div", "truediv", "pow", "square", "mean", "sqrt", "rsqrt", "tanh", "erf")
_WORDS = Words({name: name for name in _NAMES})
_SLOPE = math.sqrt(2 / math.pi)
_GELUS = {"tanh": ("tanh", (0, _SLOPE, 0, 0.044715 * _SLOPE)), "erf": ("none", (0, math.sqrt(0.5)))}
_LONGEST = 24  # Nodes of an idiom.


class Found(NamedTuple):
    """`node` is `function(*arguments, dtype)`."""

    node: Node
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


def _word(node: Any) -> str:
    """Its name if it is arithmetic on floats that changes nothing in place."""
    word = _WORDS(node)
    return word if word and example(node).is_floating_point() and (not node.kwargs or word in ("mean", "to")) else ""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_cast(node: Any) -> bool:
    source = example(node.args[0]) if _word(node) in _CASTS else None
    return source is not None and source.is_floating_point() and source.device == example(node).device


def _uncast(node: Any) -> Any:
    """What it was widened from."""
    while (
        _is_cast(node) and torch.promote_types(example(node.args[0]).dtype, example(node).dtype) == example(node).dtype
    ):
        node = node.args[0]
    return node


def _operands(node: Any, *words: str) -> list[tuple[Any, Any]]:
    """Of a commutative op, in both orders."""
    return [node.args, node.args[::-1]] if _word(node) in words and len(node.args) == 2 else []


def _polynomial(node: Any, x: Node, depth: int = 6) -> Any:
    """It as a polynomial of `x`, or None."""
    if node is x or _is_number(node):
        return Polynomial([0, 1] if node is x else [node])
    word = _word(node)
    if word == "square" or not depth or not word or len(node.args) != 2:
        return _polynomial(node.args[0], x, 0) ** 2 if word == "square" and node.args[0] is x else None
    (left, right), number = (_polynomial(argument, x, depth - 1) for argument in node.args), node.args[1]
    if left is None or right is None:
        return None
    if word in ("add", "mul"):
        return getattr(operator, word)(left, right)
    if word in ("div", "truediv") and _is_number(number) and number:
        return left / number
    return left ** int(number) if word == "pow" and _is_number(number) and number in (2, 3) else None


def _equals(polynomial: Any, coefficients: tuple[float, ...], x: Node) -> bool:
    """To within the rounding of `x`'s arithmetic."""
    tolerance = 2.0**-50 if example(x).dtype == torch.float64 else 2.0**-25
    own = [] if polynomial is None else list(polynomial.coef)
    pairs = zip(own, coefficients, strict=False)
    return len(own) == len(coefficients) and all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def _gelu(x: Tensor, approximate: str, dtype: torch.dtype) -> Tensor:
    return F.gelu(x.to(dtype), approximate=approximate)


def gelu(node: Node) -> Iterator[Found]:
    """`0.5 * x * (1 + tanh(...))`, or with `erf`."""
    for inner, outer in _operands(node, "mul"):
        for factors in ((outer, *pair) for pair in _operands(inner, "mul")):
            for half, x, gate in (factors[turn:] + factors[:turn] for turn in range(3)):
                for one, curve in _operands(gate, "add") if half == 0.5 and example(x) is not None else ():
                    approximate, coefficients = _GELUS.get(_word(curve), ("", ()))
                    if one == 1 and approximate and _equals(_polynomial(curve.args[0], x), coefficients, x):
                        yield Found(node, _gelu, (x, approximate))


def _squared(node: Any) -> Node | None:
    x: Any = node.args[0] if _word(node) else None
    return x if example(x) is not None and _equals(_polynomial(node, x, 1), (0, 0, 1), x) else None


def _mean_square(node: Any) -> Node | None:
    """Whose it is, along the last axis."""
    given = named(node, ("input", "dim", "keepdim")) if _word(node) == "mean" else {}
    if given.keys() != {"input", "dim", "keepdim"} or given["keepdim"] is not True:
        return None
    axes = given["dim"] if isinstance(given["dim"], (tuple, list)) else [given["dim"]]
    return _squared(given["input"]) if list(axes) in ([-1], [example(node).ndim - 1]) else None


def _weighted(node: Node, x: Node) -> tuple[Node, Node | None]:
    """The node that multiplies it by a weight, perhaps after a cast, and that weight."""
    cast = next(iter(node.users)) if len(node.users) == 1 and _is_cast(next(iter(node.users))) else node
    for own, weight in _operands(next(iter(cast.users)), "mul") if len(cast.users) == 1 else ():
        value, data = example(weight), example(x)
        if own is cast and value is not None and value.is_floating_point() and value.shape == data.shape[-1:]:
            return next(iter(cast.users)), weight
    return node, None


def rms_norm(node: Node) -> Iterator[Found]:
    """`x * rsqrt(mean(x ** 2) + eps)`, or divided by `sqrt`, and a weight after that."""
    pairs = [pair for pair in _operands(node, "mul") if _word(pair[1]) == "rsqrt"]
    pairs += [pair for pair in _operands(node, "div", "truediv")[:1] if _word(pair[1]) == "sqrt"]
    for scaled, root in pairs:
        for mean, eps in _operands(root.args[0], "add"):
            x = _uncast(_mean_square(mean))
            if x is not None and x is _uncast(scaled) and _is_number(eps) and eps > 0 and example(x).ndim:
                last, weight = _weighted(node, x)
                yield Found(last, fused.rms_norm, (x, weight, eps))


def _called(node: Node) -> Iterator[Found]:
    """The usual forms of PyTorch's own functions."""
    if node.target in (F.rms_norm, torch.rms_norm):
        x, shape, weight, eps = bound(node, F.rms_norm).values()
        is_plain = example(x) is not None and (weight is None or example(weight) is not None)
        if is_plain and isinstance(shape, (tuple, list)) and len(shape) == 1:
            eps = torch.finfo(example(x).dtype).eps if eps is None and example(x).itemsize > 2 else eps
            yield from [Found(node, fused.rms_norm, (x, weight, eps))] * (_is_number(eps) and eps > 0)
    elif node.target is F.cross_entropy:
        x, target, weight, average, ignored, reduce, reduction, smoothing = bound(node, F.cross_entropy).values()
        is_plain = example(x) is not None and example(target) is not None and weight is average is reduce is None
        if is_plain and example(x).ndim == 2 and example(target).dtype == torch.int64 and smoothing == 0:
            yield Found(node, fused.cross_entropy, (x, target, ignored, reduction))


def _parts(found: Found) -> list[Node] | None:
    """The nodes from the idiom's first to its last, or None if something between them could change what they read."""
    pending, parts, node = {found.node}, list[Node](), found.node
    while pending and len(parts) < _LONGEST:
        if node in pending and _word(node):
            pending.update(other for other in node.all_input_nodes if _word(other) and other not in found.arguments)
        elif node is not found.node and node.op not in ("placeholder", "get_attr") and not _word(node):
            return None
        pending.discard(node)
        parts.append(node)
        node = node.prev
    return None if pending else parts


def replace_formulas(module: GraphModule) -> None:
    """The op for RMS norm gives a contiguous result, so only such a norm is replaced."""
    graph = module.graph
    for node in list(graph.nodes):
        is_live = example(node) is not None and example(node).is_floating_point() and node.users
        for found in (found for idiom in (gelu, rms_norm, _called) if is_live for found in idiom(node)):
            value = example(found.node)
            if (found.function is fused.rms_norm and not value.is_contiguous()) or not (parts := _parts(found)):
                continue
            with graph.inserting_after(found.node):
                single = graph.call_function(found.function, (*found.arguments, value.dtype))
            single.meta = found.node.meta
            found.node.replace_all_uses_with(single)
            for part in parts:
                if not part.users and (_word(part) or part is found.node):
                    graph.erase_node(part)
            break
