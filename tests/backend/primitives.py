"""Awkward arguments for each primitive, and how near NumPy's result a backend's must be."""

import itertools
import math

import numpy as np

from numdnn._numbers import FORMATS
from numdnn._ops.elementwise.evaluation import evaluate
from numdnn.backend import expr
from numdnn.backend.expr import PRIMITIVES, TYPES

# In units of the last place. Every other primitive is exact.
ALLOWED = {"exp": 2, "expm1": 4, "log": 1.5, "log2": 2, "log1p": 2, "power": 24}
ALLOWED |= {"erf": 3, "sin": 3, "cos": 3, "arctan2": 4}
EVERY = [
    (op, kind)
    for op, (_, lowest, highest, _) in PRIMITIVES.items()
    for kind in TYPES[TYPES.index(lowest) : TYPES.index(highest) + 1]
    if op not in ("activate", "slope")
]


def corners(kind):
    if kind == "bool":
        return np.array([False, True])
    if kind == "int64":
        return np.array([0, 1, -1, 2, -2, 7, -7, 63, 64, 65, 2**53 + 1, 2**63 - 1, -(2**63), -(2**40) - 3])
    info = np.finfo(kind)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, math.pi, 1 / info.eps + 1, 1e30, math.inf, math.nan]
    sizes += [info.max, info.tiny, info.smallest_subnormal * 3]
    return np.array([*sizes, *(-size for size in sizes)], kind)


def drawn(kind, random, count=2000):
    if kind not in FORMATS:
        return (random.integers(-(2**63), 2**63, count) >> random.integers(0, 64, count)).astype(kind)
    widest = FORMATS[kind].exponent - 3
    powers = np.where(
        random.random(count) < 0.3, random.integers(-widest, widest, count), random.integers(-3, 7, count)
    )
    return np.ldexp(random.normal(size=count), powers).astype(kind)


def trial(op, kind):
    """The primitive of operands, and their values."""
    random, kinds = np.random.default_rng(0), ["bool"] * (op == "where") + [kind] * min(PRIMITIVES[op].arity, 2)
    grid = zip(*itertools.product(*map(corners, kinds)), strict=True)
    values = [
        np.concatenate([np.array(column, own), drawn(own, random)]) for column, own in zip(grid, kinds, strict=True)
    ]
    if op in ("sin", "cos"):  # Beside the zeros, all of the angle's digits cancel.
        values = [np.concatenate([*values, (np.arange(1, 4000) ** 2 * (math.pi / 2)).astype(kind)])]
    if op == "floor_divide" and kind == "float32":  # The reference has more digits for a quotient.
        values[0] = np.where(abs(values[0]) / 2**20 > abs(values[1]), values[1], values[0])
    return expr.apply(op, *(expr.operand(*each) for each in enumerate(kinds))), values


def check(term, values, actual):
    with np.errstate(all="ignore"):
        (exact,) = evaluate(term, values, actual.shape)
        nearest = exact.astype(actual.dtype)
        right = (actual == nearest) | ((actual != actual) & (nearest != nearest))
        if term.type in FORMATS:
            allowed = 2 if (term.op, term.type) == ("power", "float32") else ALLOWED.get(term.op, 0)
            right |= (abs(actual - exact) <= allowed * FORMATS[term.type].spacing(exact)) & np.isfinite(exact)
            if term.op not in ("maximum", "minimum"):  # NumPy's choice between zeros depends on the processor.
                right &= (exact != 0) | (np.signbit(actual) == np.signbit(exact))
    wrong = np.flatnonzero(~right)
    assert not len(wrong), [([value[at] for value in values], actual[at], exact[at]) for at in wrong[:4]]
