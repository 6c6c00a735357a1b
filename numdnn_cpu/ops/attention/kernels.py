"""Attention, a block of queries against a block of keys at a time. The FMA units bound it.

An item is some blocks of the queries of one key head. It copies its keys and values once, so that they are adjacent and
of the type that is computed in. Each query keeps its largest score so far, and its sums shrink when that rises.

A block multiplies zeros at the edge of a band. So if a value is not finite, each query goes alone, with its own keys.
"""

import numpy as np
from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    exp,
    full,
    largest_by_column,
    load,
    local,
    log,
    maximum,
    row_transform,
    store,
    strided,
    where,
)
from ...skeletons.indexing import peel
from ...variants import Shape
from .block_kernels import (
    HIDDEN,
    Head,
    Masks,
    Span,
    blocks,
    draw_words,
    keys_of,
    keys_seen,
    queries_of,
    row_number,
    rows_of,
)
from .geometry import KEYS, VECTORS, Heads
from .matrix_kernels import Matrix, below, matrices

Pointers = tuple[Pointer, ...]

_SIDE_BY_SIDE = 4  # Keys, so that no instruction waits for the one before it.


def forward(shapes: tuple[Shape, ...], dtype: str, is_native: bool) -> Kernel:
    """`is_native` if the data are of the type that is computed in."""
    _, multiply_turned, copy, turn, clear = matrices(shapes, dtype)
    (prepare, score, _, dropout), lanes, lowest = blocks(shapes, dtype), shapes[0].lanes, float(np.finfo(dtype).min)
    V, ROW, width = Tile(1, 1, lanes, dtype), Tile(1, VECTORS, lanes, dtype), VECTORS * lanes
    WORDS, SOME = ROW.of("int32"), V.with_rows(_SIDE_BY_SIDE)
    add_rows = row_transform([[1.0] * _SIDE_BY_SIDE])

    @njit(inline="never")
    def weigh(g: Heads, scores: Pointer, sums: Pointer, state: Pointers, count: int, keys: Span) -> None:
        """From scores to weights."""
        (peaks, totals, words), taken = state, keys[1] - keys[0]
        for i in range(0, count, lanes):
            earlier, highest, added = load(V, peaks + i), load(SOME, peaks + i), full(SOME, 0.0)
            for j in range(taken, taken + -taken % _SIDE_BY_SIDE):
                store(scores + (j * width + i), full(V, HIDDEN))
            for j in range(0, taken, _SIDE_BY_SIDE):
                highest = maximum(highest, load(SOME, strided(SOME, scores + (j * width + i), width)))
            store(peaks + i, largest_by_column(highest))
            peak = load(SOME, peaks + i)
            for j in range(0, taken, _SIDE_BY_SIDE):
                places = strided(SOME, scores + (j * width + i), width)
                weights = exp(load(SOME, places) - peak)
                added += weights
                store(places, weights)
            for j in range(taken if g.threshold else 0):
                place = scores + (j * width + i)
                store(place, load(V, place) * dropout(g, words + i, keys[0] + j))
            shrink = exp(earlier - load(V, peaks + i))
            store(totals + i, load(V, totals + i) * shrink + add_rows(added))
            for e in range(g.value_size):
                store(sums + (e * width + i), load(V, sums + (e * width + i)) * shrink)

    @njit
    def finish(g: Heads, sums: Pointer, peaks: Pointer, totals: Pointer) -> None:
        """Divide the sums, and leave the statistics."""
        is_empty = load(ROW, totals) == 0
        divisor = where(is_empty, 0.0 if g.unguarded else 1.0, load(ROW, totals))
        factor = 1.0 / divisor
        for e in range(g.value_size):
            store(sums + e * width, load(ROW, sums + e * width) * factor)
        store(peaks, where(is_empty, 0.0, load(ROW, peaks)))
        store(totals, where(divisor == 0, -factor, log(divisor)))

    @njit
    def attend(
        g: Heads, arrays: Pointers, masks: Masks, room: Pointer, keys: Matrix, values: Matrix, head: Head, queries: Span
    ) -> None:
        (q, _, _, seed, y, stats), peaks, totals, words = arrays, local(ROW), local(ROW), local(WORDS)
        scores, turned_q = (room, width), (room + (KEYS + 1) * width, width)
        sums = below(turned_q, g.size)
        count, row = queries[1] - queries[0], row_number(g, head, queries[0])

        prepare(g, turned_q, rows_of(q, g.q, head, queries[0]), count)
        draw_words(g, seed, row, count, words)
        store(peaks, full(ROW, lowest))
        store(totals, full(ROW, 0.0))
        clear(sums, g.value_size)
        start, stop = keys_seen(g, queries)
        for key in range(start, stop, KEYS):
            taken = min(KEYS, stop - key)
            score(g, scores[0], keys, turned_q, masks, head, queries, (key, key + taken))
            weigh(g, scores[0], sums[0], (peaks, totals, words), count, (key, key + taken))
            multiply_turned(sums, below(values, key), scores, g.value_size, count, taken, True)
        finish(g, sums[0], peaks, totals)
        turn(rows_of(y, g.y, head, queries[0]), sums, g.value_size, count, g.value_size)
        for i in range(count if stats else 0):
            stats[2 * (row + i)], stats[2 * (row + i) + 1] = peaks[i], totals[i]

    @njit
    def kernel(item: int, g: Heads, arrays: Pointers, masks: Masks, room: Pointer, copies: Pointer) -> None:
        rest, first, last = peel(item, g.parts)
        rest, number = divmod(rest, g.key_heads.size)
        key_head, (low, high) = (rest // g.inner.size, rest % g.inner.size, number), keys_of(g, first, last)
        keys, values = (copies, g.pitch), (copies + g.keys * g.pitch, g.value_pitch)
        k, v, is_finite = rows_of(arrays[1], g.k, key_head, 0), rows_of(arrays[2], g.v, key_head, 0), True
        if is_native and g.is_read_once:
            keys, values = k, v
        else:
            copy(below(keys, low), below(k, low), high - low, g.size, g.pitch, 1.0)
            is_finite = copy(below(values, low), below(v, low), high - low, g.value_size, g.value_pitch, 1.0)
        together = width if is_finite or not g.is_banded else 1
        for block in range(first, last):
            head, (begin, end) = queries_of(g, key_head, block)
            for query in range(begin, end, together):
                attend(g, arrays, masks, room, keys, values, head, (query, min(query + together, end)))

    return kernel
