"""What every tier of attention does with its scores: the band and the running softmax.

A *block* is 16 × 16 values, laid out as an accumulator of the tensor cores. A thread has two of its rows and four of
its columns, and the four threads of a *quad* have the same rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int64

from ...language import (
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    lane_max,
    lane_sum,
    maximum,
    store,
    unroll,
    vector,
    where,
    within,
)
from ...language.chaining import afresh, exp2
from ...language.elementary import reciprocal, rough_log
from .geometry import Attending, Band, Rows

HIDDEN = -math.inf
LOG2_E = 1 / math.log(2)
HUGE = 256.0  # Beside a smaller score, halves do not notice one more rounding in float32.

Index = vector("int32")


class Head(NamedTuple):
    outer: int
    inner: int
    number: int


@cuda.jit(device=True)
def thread() -> int:
    """Its number in the block. The sums leave no registers for all that LLVM would work out from it before a loop."""
    return afresh(cuda.threadIdx.x)


@cuda.jit(device=True)
def head_at(g: Attending, place: int) -> Head:
    """The query head at a place among all."""
    rest, number = divmod(place, g.heads)
    outer, inner = divmod(rest, g.inner)
    return Head(outer, inner, number)


@cuda.jit(device=True)
def key_head(g: Attending, head: Head) -> Head:
    return Head(head.outer, head.inner, divmod(head.number, g.group)[0])


@cuda.jit(device=True)
def row_of(array: Rows, head: Head, row: int) -> Pointer:
    return array.data + (
        head.outer * array.outer + head.inner * array.inner + head.number * array.head + row * array.row
    )


@cuda.jit(device=True)
def head_number(g: Attending, head: Head) -> int:
    return (head.outer * g.inner.value + head.inner) * g.heads.value + head.number


@cuda.jit(device=True)
def row_number(g: Attending, head: Head, query: int) -> int:
    """A query's place among those of all heads."""
    return int64(head_number(g, head)) * g.band.rows + query


@cuda.jit(device=True)
def turned(band: Band) -> Band:
    """The keys' band, from that of the queries."""
    return Band(band.others, band.rows, band.after, band.before)


@cuda.jit(device=True)
def met_by(band: Band, first: int, count: int) -> tuple[int, int]:
    """The range of the others that some of these rows meet."""
    start, stop = max(first - band.before, 0), min(min(first + count, band.rows) + band.after, band.others)
    return start, where(first < band.rows and start < stop, stop, 0)


@cuda.jit(device=True)
def all_meet(band: Band, first: int, count: int, start: int, stop: int) -> bool:
    """Whether each of these rows meets each of the others from `start` to `stop`."""
    return (start >= min(first + count, band.rows) - 1 - band.before) & (
        stop <= min(first + band.after + 1, band.others)
    )


@cuda.jit(device=True)
def meets(band: Band, rows: Vector, others: Vector) -> Vector:
    start, stop = rows - band.before, where(rows < band.rows, rows + band.after + 1, rows - band.before)
    return within(others - start, max(where(stop < band.others, stop, band.others) - start, 0))


@cuda.jit(device=True)
def my_rows(first: int) -> Vector:
    """A thread's two, of a block that starts at `first`."""
    row = fill(Index, first + thread() % WARP // 4)
    return join(row, row + 8)


@cuda.jit(device=True)
def my_columns(first: int) -> Vector:
    column = fill(Index, first + thread() % 4 * 2)
    return join(column, column + 1, column + 8, column + 9)


@cuda.jit(device=True)
def by_row(two: Vector) -> Vector:
    """A block with a value for each row."""
    return join(two[0], two[0], two[1], two[1], two[0], two[0], two[1], two[1])


@cuda.jit(device=True)
def by_column(four: Vector) -> Vector:
    return join(four[0], four[1], four[0], four[1], four[2], four[3], four[2], four[3])


@cuda.jit(device=True)
def in_row(block: Vector, row: int) -> Vector:
    """The four values of a thread's first or second row."""
    return join(block[2 * row], block[2 * row + 1], block[2 * row + 4], block[2 * row + 5])


@cuda.jit(device=True)
def in_band(band: Band, row: int, other: int) -> Vector:
    """For the block with this corner."""
    return meets(band, by_row(my_rows(row)), by_column(my_columns(other)))


@cuda.jit(device=True)
def quad_sum(values: Vector) -> Vector:
    values += cuda.shfl_xor_sync(FULL_MASK, values, 1)
    return values + cuda.shfl_xor_sync(FULL_MASK, values, 2)


@cuda.jit(device=True)
def quad_max(values: Vector) -> Vector:
    values = maximum(values, cuda.shfl_xor_sync(FULL_MASK, values, 1))
    return maximum(values, cuda.shfl_xor_sync(FULL_MASK, values, 2))


class Softmax(NamedTuple):
    lowest: float  # What a row's largest score starts as. With -inf, a masked tile would make NaN.
    advance: Callable[..., Vector]
    finish: Callable[..., Vector]


@functools.cache
def running_softmax(dtype: str, blocks: int) -> Softmax:
    """For scores that are `blocks` across. `peaks` and `totals` have two lanes for each row of blocks."""
    is_single, One = dtype == "float32", vector(dtype)

    @cuda.jit(device=True)
    def advance(scores: Registers, peaks: Registers, totals: Registers, i: int, rate: Any) -> Vector:
        """Turn row `i` of the blocks into weights, `2 ** (rate * (score - peak))`. It gives how the sums shrink."""
        peak = peaks[i]
        for j in unroll(blocks):
            peak = maximum(peak, join(lane_max(in_row(scores[i, j], 0)), lane_max(in_row(scores[i, j], 1))))
        peak = quad_max(peak)
        shrink = exp2((peaks[i] - peak) * rate)
        peaks[i], total = peak, totals[i] * shrink
        for j in unroll(blocks):
            scores[i, j] = exp2((scores[i, j] - by_row(peak)) * rate)
            total += join(lane_sum(in_row(scores[i, j], 0)), lane_sum(in_row(scores[i, j], 1)))
        totals[i] = total
        return shrink

    @cuda.jit(device=True)
    def finish(g: Attending, head: Head, query: int, peak: Vector, lead: Any, total: Vector, writes: bool) -> Vector:
        """What to multiply one query's sums by. If it `writes`, it saves the statistics.

        The peak has a `lead` over the score from which the weights were measured.
        """
        is_empty, nothing = total == 0.0, fill(One, 0.0)
        factor = reciprocal(total) if is_single else 1.0 / total
        logarithm = where(is_empty, where(g.unguarded | (g.span > 0), HIDDEN, nothing), rough_log(total) - lead)
        place, inside = g.stats + 2 * row_number(g, head, query), writes & bool(g.stats) & (query < g.band.rows)
        store(place, where(is_empty, nothing, peak), inside)
        store(place + 1, logarithm, inside)
        return where(is_empty & (not g.unguarded), nothing, factor * g.boost)

    return Softmax(float(np.finfo(dtype).min), advance, finish)
