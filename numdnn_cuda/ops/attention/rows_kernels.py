"""Attention for any head size and strides, straight from global memory. It is written to be read, and is slow.

A warp owns 32 columns of one row of a result. Its threads find the weights of 32 other rows, and then each adds those
rows' elements in its own column.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...language import FULL_MASK, WARP, Vector, fill, load, maximum, store, unroll, vector, where, zeros
from ...language.chaining import exp2, fused
from ...language.tuples import digits_of
from ...skeletons.sweep.team_kernels import team_reducer
from .dropout_kernels import is_kept, word_of, words_of_keys
from .geometry import Attending, Repeats, Rows
from .score_kernels import (
    HIDDEN,
    LOG2_E,
    Head,
    Index,
    head_at,
    key_head,
    met_by,
    row_number,
    row_of,
    running_softmax,
    turned,
)


class _Pairs(NamedTuple):
    score: Callable[..., Vector]
    differentiate: Callable[..., tuple[Vector, Vector]]
    combine: Callable[..., Vector]


@cuda.jit(device=True)
def _my_place(rows: int, size: int) -> tuple[int, int, int]:
    """A head's number, a row and a column. A block is one warp."""
    slices = (size + WARP - 1) // WARP
    row = cuda.blockIdx.x // slices
    return row // rows, row % rows, cuda.blockIdx.x % slices * WARP + cuda.threadIdx.x


def _pairs(dtype: str, mask: str | None) -> _Pairs:
    One, has_mask, is_boolean = vector(accumulator_dtype(dtype)), bool(mask), mask == "uint8"

    @cuda.jit(device=True)
    def dot(left: Rows, head: Head, row: int, right: Rows, other_head: Head, other: int, size: int) -> Vector:
        a, b, total = row_of(left, head, row), row_of(right, other_head, other), zeros(One)
        for column in range(size):
            total += load(One, a + column * left.column) * load(One, b + column * right.column)
        return total

    @cuda.jit(device=True)
    def score(g: Attending, head: Head, query: int, key: int) -> Vector:
        term = load(One, row_of(g.mask, head, query) + key * g.mask.column) if has_mask else zeros(One)
        term = where(term == 0.0, HIDDEN, zeros(One)) if is_boolean else term
        return fused(dot(g.q, head, query, g.k, key_head(g, head), key, g.size), g.scale, term)

    @cuda.jit(device=True)
    def differentiate(g: Attending, dy: Rows, head: Head, query: int, key: int) -> tuple[Vector, Vector]:
        """A pair's weight after dropout, and its score's gradient."""
        stats = g.stats + 2 * row_number(g, head, query)
        weight = exp2((score(g, head, query, key) - load(One, stats) - load(One, stats + 1)) * LOG2_E)
        factor = where(is_kept(g, word_of(g, head, query), words_of_keys(fill(Index, key))), g.boost, zeros(One))
        slope = dot(dy, head, query, g.v, key_head(g, head), key, g.value_size) * factor
        return weight * factor, weight * (slope - dot(dy, head, query, g.y, head, query, g.value_size))

    @cuda.jit(device=True)
    def combine(weight: Vector, array: Rows, head: Head, first: int, stop: int, column: int, size: int) -> Vector:
        """A column of up to 32 rows, each times the weight that one thread has."""
        total = zeros(One)
        for row in range(first, min(first + WARP, stop)):
            element = load(One, row_of(array, head, row) + column * array.column, column < size)
            total += cuda.shfl_sync(FULL_MASK, weight, row - first) * element
        return total

    return _Pairs(score, differentiate, combine)


def attend(dtype: str, mask: str | None) -> Callable[..., None]:
    (score, _, combine), wide = _pairs(dtype, mask), accumulator_dtype(dtype)
    One, (lowest, _, finish) = vector(wide), running_softmax(wide, 1)
    warp_sum, warp_max = team_reducer(wide, WARP), team_reducer(wide, WARP, maximum)

    @cuda.jit
    def kernel(g: Attending) -> None:
        number, query, column = _my_place(g.band.rows, g.value_size)
        head, (start, stop) = head_at(g, number), met_by(g.band, query, 1)
        peak, total, result = fill(One, lowest), zeros(One), zeros(One)
        for key in range(start + cuda.threadIdx.x, stop, WARP):
            peak = maximum(peak, score(g, head, query, key))
        peak = warp_max(peak)
        for first in range(start, stop, WARP):
            key = min(first + cuda.threadIdx.x, stop - 1)
            weight = exp2((score(g, head, query, key) - peak) * LOG2_E)
            total += where(first + cuda.threadIdx.x < stop, weight, 0.0)
            weight = where(is_kept(g, word_of(g, head, query), words_of_keys(fill(Index, key))), weight, 0.0)
            result += combine(weight, g.v, key_head(g, head), first, stop, column, g.value_size)
        result *= finish(g, head, query, peak, 0.0, warp_sum(total), column == 0)
        store(row_of(g.y, head, query) + column * g.y.column, result, column < g.value_size)

    return kernel


def merge(dtype: str) -> Callable[..., None]:
    """The result from those for up to 32 parts of the keys, and their statistics. A thread weighs one part."""
    wide = accumulator_dtype(dtype)
    One, (lowest, _, finish) = vector(wide), running_softmax(wide, 1)
    warp_sum, warp_max = team_reducer(wide, WARP), team_reducer(wide, WARP, maximum)

    @cuda.jit
    def kernel(g: Attending, parts: int, results: Rows, stats: Rows) -> None:
        number, query, column = _my_place(g.band.rows, g.value_size)
        head, result, is_mine = head_at(g, number), zeros(One), cuda.threadIdx.x < parts
        mine = row_of(stats, head, query) + cuda.threadIdx.x * stats.outer
        logarithm = where(is_mine, load(One, mine + 1, is_mine), HIDDEN)
        own = where(logarithm == HIDDEN, lowest, load(One, mine, is_mine))
        peak = warp_max(own)
        weight = exp2((own - peak + logarithm) * LOG2_E)
        for part in unroll(WARP):
            place = row_of(results, head, query) + (part * results.outer + column)
            result += cuda.shfl_sync(FULL_MASK, weight, part) * load(
                One, place, (part < parts) & (column < g.value_size)
            )
        result *= finish(g, head, query, peak, 0.0, warp_sum(weight), column == 0)
        store(row_of(g.y, head, query) + column, result, column < g.value_size)

    return kernel


def queries(dtype: str, mask: str | None) -> Callable[..., None]:
    (_, differentiate, combine), One = _pairs(dtype, mask), vector(accumulator_dtype(dtype))

    @cuda.jit
    def kernel(g: Attending, dy: Rows, dq: Rows) -> None:
        number, query, column = _my_place(g.band.rows, g.size)
        head, (start, stop), result = head_at(g, number), met_by(g.band, query, 1), zeros(One)
        for first in range(start, stop, WARP):
            _, slope = differentiate(g, dy, head, query, min(first + cuda.threadIdx.x, stop - 1))
            result += combine(slope, g.k, key_head(g, head), first, stop, column, g.size)
        store(row_of(dq, head, query) + column * dq.column, result * g.scale, column < g.size)

    return kernel


def keys(dtype: str, mask: str | None) -> Callable[..., None]:
    (_, differentiate, combine), One = _pairs(dtype, mask), vector(accumulator_dtype(dtype))

    @cuda.jit
    def kernel(g: Attending, dy: Rows, dk: Rows, dv: Rows) -> None:
        number, key, column = _my_place(g.band.others, max(g.size, g.value_size))
        (start, stop), of_key, of_value = met_by(turned(g.band), key, 1), zeros(One), zeros(One)
        for member in range(g.group.value):
            head = head_at(g, number * g.group.value + member)
            for first in range(start, stop, WARP):
                weight, slope = differentiate(g, dy, head, min(first + cuda.threadIdx.x, stop - 1), key)
                of_key += combine(slope, g.q, head, first, stop, column, g.size)
                of_value += combine(weight, dy, head, first, stop, column, g.value_size)
        own = key_head(g, head_at(g, number * g.group.value))
        store(row_of(dk, own, key) + column * dk.column, of_key * g.scale, bool(dk.data) & (column < g.size))
        store(row_of(dv, own, key) + column * dv.column, of_value, bool(dv.data) & (column < g.value_size))

    return kernel


def mask(dtype: str, mask: str | None) -> Callable[..., None]:
    """A warp owns one element, and its threads share the pairs that repeat it."""
    differentiate = _pairs(dtype, mask).differentiate
    Total, warp_sum = vector("float64"), team_reducer("float64", WARP)

    @cuda.jit
    def kernel(g: Attending, r: Repeats, dy: Rows, dmask: Rows) -> None:
        (column, row, number, inner, outer, _), total = digits_of(cuda.blockIdx.x, r.kept), zeros(Total)
        for repeat in range(cuda.threadIdx.x, r.terms, WARP):
            more = digits_of(repeat, r.summed)
            head, query, key = Head(outer + more[4], inner + more[3], number + more[2]), row + more[1], column + more[0]
            if -g.band.before <= key - query <= g.band.after:
                total += differentiate(g, dy, head, query, key)[1]
        place = row_of(dmask, Head(outer, inner, number), row) + column * dmask.column
        store(place, warp_sum(total), cuda.threadIdx.x == 0)

    return kernel
