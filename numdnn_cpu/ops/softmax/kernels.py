"""Softmax over the middle axis of `(outer, reduced, inner)`, and its gradient.

With nothing inside the reduced axis, vectors run `along` it and their lanes are combined at the end.
Otherwise each lane has a softmax of its own. An item is a block of `outer` with a tile of `inner`.
Sums are kept in float64. The exponential bounds the forward kernel, and memory the backward one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cast,
    exp,
    first_columns,
    full,
    largest,
    load,
    log,
    maximum,
    prefetch,
    prefetch_to_write,
    store,
    total,
    where,
)
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import Logits, Softmaxes

_LOWEST = -math.inf


class _Walk(NamedTuple):
    steps: Callable[..., tuple[int, int]]  # The end and the step of the offsets from a softmax's first element.
    count: Callable[..., int]  # The columns in use at such an offset.
    peak: Callable[..., Values]  # From the maxima and sums of the lanes, those of each lane's softmax.
    sum: Callable[..., Values]


def _walk(T: Tile, along: bool) -> _Walk:
    columns = T.columns
    if along:
        return _Walk(
            njit(lambda g: (g.reduced, columns)),
            njit(lambda g, i, width: g.reduced - i),
            njit(lambda maxima: full(T, largest(maxima))),
            njit(lambda sums: full(T, total(sums))),
        )
    return _Walk(
        njit(lambda g: (g.reduced * g.inner.size, g.inner.size)),
        njit(lambda g, i, width: width),
        njit(lambda maxima: maxima),
        njit(lambda sums: cast(T, sums)),
    )


def forward(shape: Shape, dtype: str, along: bool, keeps_exponentials: bool) -> Kernel:
    """If `y` has the precision to keep the exponentials, they are computed only once."""
    T, WIDE, columns = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns
    steps, count_at, peak_of, sum_of = _walk(T, along)

    @njit
    def with_tail(values: Values, count: int, filler: float) -> Values:
        """The branch spares a whole tile the making of a mask."""
        return where(first_columns(T, count), values, filler) if count < columns else values

    @njit
    def kernel(item: int, g: Softmaxes, x: Pointer, y: Pointer) -> None:
        block, left, right = peel(item, g.inner)
        _, first, last = peel(block, g.outer)
        (end, step), following = steps(g), g.reduced if along else columns  # The next softmax is that far on.
        for outer in range(first, last):
            start = outer * g.reduced * g.inner.size + left
            source, target, maxima, sums = x + start, y + start, full(T, _LOWEST), full(WIDE, 0.0)
            for i in range(0, end, step):
                count = count_at(g, i, right - left)
                maxima = maximum(maxima, with_tail(load(T, source + i, count), count, _LOWEST))
            peak = peak_of(maxima)
            for i in range(0, end, step):
                count = count_at(g, i, right - left)
                prefetch(source + (i + following), T)
                prefetch_to_write(target + (i + following), T)
                exponentials = exp(load(T, source + i, count) - peak)
                sums += cast(WIDE, with_tail(exponentials, count, 0.0))
                if keeps_exponentials and not g.log:
                    store(target + i, exponentials, count)
            if g.log:
                logarithm = log(sum_of(sums))
                for i in range(0, end, step):
                    count = count_at(g, i, right - left)
                    store(target + i, load(T, source + i, count) - peak - logarithm, count)
            else:
                scale = 1.0 / sum_of(sums)
                for i in range(0, end, step):
                    count = count_at(g, i, right - left)
                    kept = load(T, target + i, count) if keeps_exponentials else exp(load(T, source + i, count) - peak)
                    store(target + i, kept * scale, count)

    return kernel


def backward(shape: Shape, dtype: str, along: bool) -> Kernel:
    T, WIDE, columns = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns
    steps, count_at, _, sum_of = _walk(T, along)

    @njit
    def kernel(item: int, g: Softmaxes, dy: Pointer, y: Pointer, dx: Pointer) -> None:
        block, left, right = peel(item, g.inner)
        _, first, last = peel(block, g.outer)
        (end, step), following = steps(g), g.reduced if along else columns  # The next softmax is that far on.
        for outer in range(first, last):
            start, sums = outer * g.reduced * g.inner.size + left, full(WIDE, 0.0)
            for i in range(0, end, step):
                count = count_at(g, i, right - left)
                prefetch_to_write(dx + (start + i), T)
                gradient = load(T, dy + (start + i), count)
                sums += cast(WIDE, gradient if g.log else gradient * load(T, y + (start + i), count))
            common = sum_of(sums)
            for i in range(0, end, step):
                count = count_at(g, i, right - left)
                prefetch(dy + (start + i + following), T)
                prefetch(y + (start + i + following), T)
                gradient, result = load(T, dy + (start + i), count), load(T, y + (start + i), count)
                store(
                    dx + (start + i), gradient - exp(result) * common if g.log else result * (gradient - common), count
                )

    return kernel


def cross_entropy(shape: Shape, dtype: str) -> Kernel:
    """An item is a block of rows. The second pass over a row finds it in the cache."""
    T, WIDE, columns = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns

    @njit
    def kernel(
        item: int, g: Logits, x: Pointer, indices: Pointer, loss: Pointer, peaks: Pointer, logs: Pointer
    ) -> None:
        _, first, last = peel(item, g.rows)
        for number in range(first, last):
            row, maxima, sums = x + number * g.pitch, full(T, _LOWEST), full(WIDE, 0.0)
            for i in range(0, g.classes, columns):
                inside = first_columns(T, g.classes - i)
                maxima = maximum(maxima, where(inside, load(T, row + i, g.classes - i), _LOWEST))
            peak = largest(maxima)
            for i in range(0, g.classes, columns):
                inside = first_columns(T, g.classes - i)
                sums += cast(WIDE, where(inside, exp(load(T, row + i, g.classes - i) - peak), 0.0))
            logarithm = largest(log(full(T, total(sums))))
            loss[number] = logarithm - (row[min(max(indices[number], 0), g.classes - 1)] - peak)
            peaks[number], logs[number] = peak, logarithm

    return kernel
