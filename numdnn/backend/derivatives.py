"""The gradients of an Expr, as Exprs. At a corner they are PyTorch's."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from .expr import Expr, apply, cast, number, where
from .tensor import FLOATS

_Share = tuple[Expr, Expr | None]  # Of a term's gradient, and where it counts if that is not everywhere.


def _arctan2(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return g * b / (a * a + b * b), -g * a / (a * a + b * b)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    by_base = where(apply("equal", b, 0), 0.0, g * (b * apply("power", a, b - 1.0)))
    return by_base, where(apply("equal", a, 0) & (b >= 0), 0.0, g * (y * apply("log", a)))


# From the gradient `g` of the value `y`, those of its first arguments. The others, and other ops, have none.
_RULES: dict[str, Callable[..., Sequence[Expr]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * (y / b)),
    "negative": lambda g, y, x: (-g,),
    "absolute": lambda g, y, x: (g * apply("sign", x),),
    "copysign": lambda g, y, a, b: (g * (apply("sign", a) * apply("sign", y)),),
    "remainder": lambda g, y, a, b: (g, -g * apply("floor_divide", a, b)),
    "fmod": lambda g, y, a, b: (g, -g * apply("rint", (a - y) / b)),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * apply("exp", x),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda g, y, x: (g / (x + 1.0),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "erf": lambda g, y, x: (g * (apply("exp", -x * x) * (2 / math.sqrt(math.pi))),),
    "arctan2": _arctan2,
    "power": _power,
    "cast": lambda g, y, x: (cast(g, x.type),),
    "activate": lambda g, y, *arguments: (apply("slope", g, *arguments, detail=y.detail),),
}


def gradients(expr: Expr, dy: Expr, operands: Sequence[Expr]) -> list[Expr]:
    """That of each operand, from that of the result.

    What is not chosen, by `where` or by a maximum, gives nothing, even if its own slope is NaN or infinite.
    """
    shares: dict[Expr, list[_Share]] = defaultdict(list)
    shares[expr].append((cast(dy, expr.type), None))
    for term in reversed(expr.terms()):
        if term.type in FLOATS and shares[term]:
            g, counts = _merged(shares[term])
            for argument, (share, chosen) in _shares_of(term, g):
                shares[argument].append((share, chosen & counts if chosen and counts else chosen or counts))
    return [_total(shares[x]) if shares[x] else number(0, x.type) for x in operands]


def _shares_of(term: Expr, g: Expr) -> list[tuple[Expr, _Share]]:
    if term.op == "where":
        condition, a, b = term.arguments
        return [(a, (g, condition)), (b, (g, ~condition))]
    if term.op in ("maximum", "minimum"):
        (a, b), loses = term.arguments, operator.lt if term.op == "maximum" else operator.gt
        share = where(apply("equal", a, b), g * 0.5, g)
        return [(a, (share, ~loses(a, b))), (b, (share, ~loses(b, a)))]
    found = _RULES[term.op](g, term, *term.arguments) if term.op in _RULES else ()
    return [(argument, (share, None)) for argument, share in zip(term.arguments, found, strict=False)]


def _total(shares: list[_Share]) -> Expr:
    terms = (share if counts is None else where(counts, share, 0.0) for share, counts in shares)
    return functools.reduce(operator.add, terms)


def _merged(shares: list[_Share]) -> _Share:
    places = [counts for _, counts in shares if counts is not None]
    if len(shares) == 1 or len(places) < len(shares):
        return shares[0] if len(shares) == 1 else (_total(shares), None)
    return _total(shares), functools.reduce(operator.or_, dict.fromkeys(places))
