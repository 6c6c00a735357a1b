"""What attention and its gradient do with a block of queries and a block of keys.

The queries run along the vectors, so scores are stored key by key, and a softmax needs no sum across lanes.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from numba import njit

from numdnn.backend.problems.attention import DRAW_BITS, KEY_MIXING, KEY_RUN, KEY_STEP, ROW_MIXING, ROW_STEP

from ...language import Pointer, Tile, Values, cast, first_columns, full, load, splat, store, where
from ...language.randomness import generator, top_of_product
from ...skeletons.indexing import block_of
from ...variants import Shape
from .geometry import VECTORS, Heads, Steps
from .matrix_kernels import Matrix, below, matrices

HIDDEN = -math.inf

Head = tuple[int, int, int]  # Its place on the first three axes.
Span = tuple[int, int]  # A beginning and an end.
Masks = tuple[Pointer, Pointer, Pointer]  # Of the data's type, of the accumulator's, and of booleans. One may be there.

_draw_for_row, _draw_for_key = generator(ROW_STEP, ROW_MIXING, 32), generator(KEY_STEP, KEY_MIXING, 32, 32)


@njit
def rows_of(array: Pointer, steps: Steps, head: Head, row: int) -> Matrix:
    outer, inner, number = head
    return array + (outer * steps.outer + inner * steps.inner + number * steps.head + row * steps.row), steps.row


@njit
def row_number(g: Heads, head: Head, query: int) -> int:
    outer, inner, number = head
    return ((outer * g.inner.size + inner) * g.key_heads.size * g.group + number) * g.queries.size + query


@njit
def queries_of(g: Heads, key_head: Head, block: int) -> tuple[Head, Span]:
    """One of the blocks that a key head serves."""
    member, number = divmod(block, g.queries.blocks)
    return (key_head[0], key_head[1], key_head[2] * g.group + member), block_of(g.queries, number)


@njit
def keys_seen(g: Heads, queries: Span) -> Span:
    """By any of the queries."""
    first = min(max(queries[0] - g.left, 0), g.keys)
    return first, max(min(queries[1] + g.right, g.keys), first)


@njit
def keys_of(g: Heads, first: int, last: int) -> Span:
    """Those that the blocks of queries from `first` to `last` see."""
    (head, begin), (last_head, end) = divmod(first, g.queries.blocks), divmod(last - 1, g.queries.blocks)
    if head != last_head:
        return keys_seen(g, (0, g.queries.size))
    return keys_seen(g, (block_of(g.queries, begin)[0], block_of(g.queries, end)[1]))


@njit
def draw_words(g: Heads, seed: Pointer, row: int, count: int, words: Pointer) -> None:
    for i in range(count if g.threshold else 0):
        words[i] = _draw_for_row((seed[0] if seed else 0) + g.seed_offset, row + i + 1) | 1


class Blocks(NamedTuple):
    prepare: Callable[..., None]
    score: Callable[..., None]
    hide: Callable[..., None]
    dropout: Callable[..., Values]


@functools.cache
def blocks(shapes: tuple[Shape, ...], dtype: str) -> Blocks:
    lanes, (multiply, _, _, turn, _) = shapes[0].lanes, matrices(shapes, dtype)
    V, WORDS, width = Tile(1, 1, lanes, dtype), Tile(1, 1, lanes, "int32"), lanes * VECTORS

    @njit(inline="never")
    def hide(g: Heads, scores: Pointer, queries: Span, keys: Span, filler: float) -> None:
        """Overwrite the pairs that are outside the band."""
        for key in range(keys[0], keys[1] if g.is_banded else 0):
            first, end = key - g.right - queries[0], key + g.left + 1 - queries[0]
            if first > 0 or end < queries[1] - queries[0]:
                for i in range(0, queries[1] - queries[0], lanes):
                    place = scores + ((key - keys[0]) * width + i)
                    kept = where(first_columns(V, end - i), load(V, place), filler)
                    store(place, where(first_columns(V, first - i), filler, kept))

    @njit(inline="never")
    def stage(g: Heads, room: Pointer, mask: Pointer, head: Head, queries: Span, keys: Span) -> None:
        """Lay a block of the mask out as the scores are."""
        count, taken = queries[1] - queries[0], keys[1] - keys[0]
        corner = rows_of(mask, g.mask, head, queries[0])[0] + keys[0] * g.mask.column
        if g.mask.row and g.mask.column == 1:
            turn((room, width), (corner, g.mask.row), count, taken, width)
            return
        for j in range(taken):
            for i in range(0, count, 1 if g.mask.row else lanes):  # Each store is partly overwritten by the next.
                store(room + (j * width + i), splat(V, corner + (i * g.mask.row + j * g.mask.column)))

    @njit
    def prepare(g: Heads, turned_q: Matrix, q: Matrix, count: int) -> None:
        """A block of queries, along the vectors and with the scale."""
        turn(turned_q, q, count, g.size, width)
        for i in range(0, count, lanes):
            for place in range(i, g.size * width, width):
                store(turned_q[0] + place, load(V, turned_q[0] + place) * g.scale)

    @njit(inline="never")
    def score(
        g: Heads, scores: Pointer, k: Matrix, turned_q: Matrix, masks: Masks, head: Head, queries: Span, keys: Span
    ) -> None:
        """The products are added to the mask's block. This may write a vector past `scores`."""
        (narrow, wide, boolean), count, taken = masks, queries[1] - queries[0], keys[1] - keys[0]
        if narrow:
            stage(g, scores, narrow, head, queries, keys)
        elif wide:
            stage(g, scores, wide, head, queries, keys)
        elif boolean:
            stage(g, scores, boolean, head, queries, keys)
            for i in range(0, count, lanes):
                for place in range(i, taken * width, width):
                    store(scores + place, where(load(V, scores + place) == 0, HIDDEN, full(V, 0.0)))
        multiply((scores, width), below(k, keys[0]), turned_q, taken, count, g.size, g.has_mask)
        hide(g, scores, queries, keys, HIDDEN)

    @njit
    def dropout(g: Heads, words: Pointer, key: int) -> Values:
        """What it multiplies a vector of weights by."""
        word = (_draw_for_key(0, key // KEY_RUN + KEY_RUN) | 1) * (_draw_for_key(0, key % KEY_RUN) | 1)
        return where(cast(V, top_of_product(load(WORDS, words), word, DRAW_BITS)) < g.threshold, 0.0, full(V, g.boost))

    return Blocks(prepare, score, hide, dropout)
