"""Attention's dropout. A pair draws the product of two odd words, its query's and its key's."""

from __future__ import annotations

from numba import cuda, int32

from numdnn.backend.problems.attention import KEY_MIXING, KEY_RUN, KEY_STEP, ROW_MIXING, ROW_STEP

from ...language import Vector, fill, join, load, scalar, vector, within
from ...language.randomness import generator, times
from .geometry import Attending
from .score_kernels import Head, Index, by_column, by_row, my_rows, row_number

_SEED = vector("int64")
_draw_for_row, _draw_for_key = generator(ROW_STEP, ROW_MIXING, 32), generator(KEY_STEP, KEY_MIXING, 32)


@cuda.jit(device=True)
def word_of(g: Attending, head: Head, query: int) -> Vector:
    seed = scalar(load(_SEED, g.seed, bool(g.seed)))
    return fill(Index, int32(_draw_for_row(seed + g.seed_offset, row_number(g, head, query) + 1)) | 1)


@cuda.jit(device=True)
def words_of(g: Attending, head: Head, first: int) -> Vector:
    """Of a thread's two queries of a block."""
    rows = my_rows(first)
    return join(word_of(g, head, scalar(rows[0])), word_of(g, head, scalar(rows[1])))


@cuda.jit(device=True)
def _odd(count: Vector) -> Vector:
    return _draw_for_key(0, count) | 1


@cuda.jit(device=True)
def words_of_keys(keys: Vector) -> Vector:
    return times(_odd(keys // KEY_RUN + KEY_RUN), _odd(keys % KEY_RUN))


@cuda.jit(device=True)
def is_kept(g: Attending, of_queries: Vector, of_keys: Vector) -> Vector:
    return ~within(times(of_queries, of_keys), int32(g.threshold))


@cuda.jit(device=True)
def kept_across(g: Attending, words: Vector, key: int) -> Vector:
    """For a block whose rows are queries with these words. Its keys are one run, so they share a factor."""
    column = fill(Index, cuda.threadIdx.x % 4 * 2)
    places = _odd(join(column, column + 1, column + 8, column + 9))
    return is_kept(g, by_row(times(words, _odd(key // KEY_RUN + KEY_RUN))), by_column(places))
