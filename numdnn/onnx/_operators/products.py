"""Matrix products."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter

import numdnn

from ...backend import Tensor
from .._table import operator
from .._values import broadcast, computed, converted, require, reshaped, summed

Labelled = tuple[str, Tensor]  # With a letter for each axis.


@operator()
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return numdnn.matmul(a, b)


def transposed(x: Tensor) -> Tensor:
    return x if x.ndim < 2 else x.permute(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


@operator()
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(b.ndim == 2, f"B has the shape {b.shape}")
    y = numdnn.matmul(transposed(a) if transA else a, transposed(b) if transB else b)
    y = y if alpha == 1 else computed(lambda y: y * alpha, y)
    if c is None or beta == 0:
        return y
    return computed(lambda y, c: y + c, y, broadcast(c if beta == 1 else computed(lambda c: c * beta, c), y.shape))


@operator()
def Einsum(*inputs: Tensor, equation: str) -> Tensor:
    """Products from left to right."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    extra = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, inputs, strict=True)]
    dots = "".join(map(chr, range(max(extra), 0, -1)))  # Letters that no equation has.
    if not arrow:
        result = "..." + "".join(sorted(k for k, n in Counter(re.sub("[.,]", "", left)).items() if n == 1))
    result = result.replace("...", dots)
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, extra, strict=True)]
    first, *others = map(_diagonal, terms, inputs)
    for place, other in enumerate(others, 2):
        first = _contracted(first, other, result + "".join(terms[place:]))
    letters, y = _summed(first, result)
    require(sorted(letters) == sorted(result), f"the equation {equation!r} is invalid")
    return y.permute(*map(letters.index, result))


def _diagonal(term: str, x: Tensor) -> Labelled:
    sizes = dict(zip(term, x.shape, strict=True))
    require(x.shape == tuple(map(sizes.get, term)), f"the shape {x.shape} does not suit {term!r}")
    strides = [sum(step for other, step in zip(term, x.strides, strict=True) if other == letter) for letter in sizes]
    return "".join(sizes), x.view(list(sizes.values()), strides)


def _summed(operand: Labelled, wanted: str) -> Labelled:
    letters, x = operand
    kept = [(letter, size) for letter, size in zip(letters, x.shape, strict=True) if letter in wanted]
    if len(kept) < x.ndim:
        shape = tuple(size if letter in wanted else 1 for letter, size in zip(letters, x.shape, strict=True))
        x = reshaped(converted(summed(lambda x: x, shape, x), x.dtype), [size for _, size in kept])
    return "".join(letter for letter, _ in kept), x


def _contracted(first: Labelled, second: Labelled, wanted: str) -> Labelled:
    (left, a), (right, b) = _summed(first, wanted + second[0]), _summed(second, wanted + first[0])
    batch, inner = ([k for k in left if k in right and (k in wanted) == kept] for kept in (True, False))
    rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]
    pairs = [*zip(left, a.shape, strict=True), *zip(right, b.shape, strict=True)]
    sizes = {letter: 1 for letter, _ in pairs} | {letter: size for letter, size in pairs if size != 1}

    def matrices(letters: str, x: Tensor, *sides: list[str]) -> Tensor:
        order = functools.reduce(list.__add__, sides, batch)
        x = broadcast(x.permute(*map(letters.index, order)), [sizes[k] for k in order])
        return reshaped(x, [*x.shape[: len(batch)], *(math.prod(sizes[k] for k in side) for side in sides)])

    y = numdnn.matmul(matrices(left, a, rows, inner), matrices(right, b, inner, columns))
    return "".join(batch + rows + columns), reshaped(y, [sizes[k] for k in batch + rows + columns])
