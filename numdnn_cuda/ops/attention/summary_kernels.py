"""What the gradient knows of each query. The kernel that owns queries writes it, and the others read it.

Sixteen queries lie together, part after part, in such an order that a thread's four columns of a block are adjacent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int64

from ...language import WARP, Pointer, Vector, join, load, recast, scalar, store, vector, where, zeros
from ...skeletons.contraction.fragments import BLOCK
from .dropout_kernels import words_of
from .geometry import SUMMARY, Attending
from .score_kernels import HUGE, LOG2_E, Head, Index, head_number, my_rows, quad_sum, row_number, thread

_WORDS, _TWO_WORDS = vector("int32", 4), vector("int32", 2)


class Summary(NamedTuple):
    """A weight is `2 ** ((score - peak) * LOG2_E - offset)`."""

    peak: Vector
    offset: Vector
    delta: Vector  # `sum(dy * y)`.
    word: Vector  # Dropout's.


class Summaries(NamedTuple):
    find: Callable[..., Summary]  # Of a thread's two queries of a block.
    write: Callable[..., None]
    of_rows: Callable[[Pointer], Summary]  # The same, of the block that lies there.
    of_columns: Callable[[Pointer], Summary]  # Of its four, where queries are columns.


@cuda.jit(device=True)
def summaries_at(g: Attending, summaries: Pointer, head: Head, query: int) -> Pointer:
    """Of the block that starts with that query."""
    padded = (g.band.rows + BLOCK - 1) // BLOCK * BLOCK
    return summaries + (int64(head_number(g, head)) * padded + query) * SUMMARY


@cuda.jit(device=True)
def _upper() -> int:
    """The place of a thread's first row. That of its second is two further."""
    row = thread() % WARP // 4
    return row // 2 * 4 + row % 2


@functools.cache
def summariser(dtype: str, drops: bool, folds: bool = False) -> Summaries:
    """If it `folds`, a peak that is not HUGE goes into the offset, and leaves 0."""
    One, Four = vector(dtype), vector(dtype, 4)

    @cuda.jit(device=True)
    def put(place: Pointer, two: Vector, wanted: bool) -> None:
        store(place + _upper(), two[0], wanted)
        store(place + _upper() + 2, two[1], wanted)

    @cuda.jit(device=True)
    def stats_of(g: Attending, head: Head, query: int) -> Vector:
        place, inside = g.stats + 2 * row_number(g, head, query), query < g.band.rows
        return join(load(One, place, inside), load(One, place + 1, inside))

    @cuda.jit(device=True)
    def find(g: Attending, head: Head, first: int, terms: Vector) -> Summary:
        """`terms` are its part of the deltas."""
        rows = my_rows(first)
        upper, lower = stats_of(g, head, scalar(rows[0])), stats_of(g, head, scalar(rows[1]))
        peak, logarithm = join(upper[0], lower[0]), join(upper[1], lower[1])
        if folds:
            is_huge = abs(peak) > HUGE
            peak, logarithm = where(is_huge, peak, 0.0), where(is_huge, logarithm, logarithm + peak)
        return Summary(
            peak, logarithm * LOG2_E, quad_sum(terms), words_of(g, head, first) if drops else zeros(_TWO_WORDS)
        )

    @cuda.jit(device=True)
    def write(g: Attending, summaries: Pointer, head: Head, first: int, own: Summary, writes: bool) -> None:
        block = summaries_at(g, summaries, head, first)
        wanted = writes & (first < g.band.rows) & (cuda.threadIdx.x % 4 == 0)
        put(block, own.peak, wanted)
        put(block + BLOCK, own.offset, wanted)
        put(block + 2 * BLOCK, own.delta, wanted)
        put(recast("int32", block + 3 * BLOCK), own.word, wanted)

    @cuda.jit(device=True)
    def get(kind: Vector, place: Pointer) -> Vector:
        return join(load(kind, place + _upper()), load(kind, place + _upper() + 2))

    @cuda.jit(device=True)
    def of_rows(block: Pointer) -> Summary:
        words = get(Index, recast("int32", block + 3 * BLOCK))
        return Summary(get(One, block), get(One, block + BLOCK), get(One, block + 2 * BLOCK), words)

    @cuda.jit(device=True)
    def of_columns(block: Pointer) -> Summary:
        place = cuda.threadIdx.x % 4 * 4
        mine, words = block + place, load(_WORDS, recast("int32", block + 3 * BLOCK) + place)
        return Summary(load(Four, mine), load(Four, mine + BLOCK), load(Four, mine + 2 * BLOCK), words)

    return Summaries(find, write, of_rows, of_columns)


@cuda.jit(device=True)
def spread(summary: Summary, over: Callable[[Vector], Vector]) -> Summary:
    """For each score of a block, `by_row` or `by_column`."""
    return Summary(over(summary.peak), over(summary.offset), over(summary.delta), over(summary.word))
