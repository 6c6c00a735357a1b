"""Attention's gradients, in the forward kernel's blocks, with the weights found again. The FMA units bound them.

An item keeps the sums for all of a head's keys and values, and takes in turn the heads that add to the same part of
the mask's gradient. If a factor is not finite, each query of a band goes alone.
"""

from numba import njit

from ...language import Kernel, Pointer, Tile, exp, first_columns, full, load, local, store, total, where
from ...skeletons.indexing import block_of, peel
from ...variants import Shape
from .block_kernels import Head, Masks, Span, blocks, draw_words, keys_of, keys_seen, queries_of, row_number, rows_of
from .geometry import KEYS, VECTORS, Gradients, Heads
from .matrix_kernels import Matrix, below, matrices

Pointers = tuple[Pointer, ...]
Arrays = tuple[Pointers, Masks, Pointers]  # The inputs, the mask, and the gradients.
Copies = tuple[Matrix, ...]  # Of q, dy, k and v, and then the sums for dk and dv.


def backward(shapes: tuple[Shape, ...], dtype: str) -> Kernel:
    multiply, multiply_turned, copy, turn, clear = matrices(shapes, dtype)
    (prepare, score, hide, dropout), lanes = blocks(shapes, dtype), shapes[0].lanes
    V, ROW, width = Tile(1, 1, lanes, dtype), Tile(1, VECTORS, lanes, dtype), VECTORS * lanes
    WORDS = ROW.of("int32")

    @njit
    def summarise(g: Heads, inputs: Pointers, dy: Matrix, head: Head, queries: Span, state: Pointers) -> None:
        """Each query's statistics, `sum(dy * y)`, and its word for dropout."""
        (_, _, _, seed, y, stats, _), (peaks, logarithms, deltas, words) = inputs, state
        count, row = queries[1] - queries[0], row_number(g, head, queries[0])
        draw_words(g, seed, row, count, words)
        for i in range(count):
            terms, result = full(V, 0.0), rows_of(y, g.y, head, queries[0] + i)[0]
            for e in range(0, g.value_size, lanes):
                terms += load(V, below(dy, i)[0] + e) * load(V, result + e, g.value_size - e)
            peaks[i], logarithms[i], deltas[i] = stats[2 * (row + i)], stats[2 * (row + i) + 1], total(terms)

    @njit(inline="never")
    def differentiate(g: Heads, scores: Pointer, slopes: Pointer, state: Pointers, queries: Span, keys: Span) -> None:
        """From scores to weights, and from the weights' gradients to the scores'."""
        peaks, logarithms, deltas, words = state
        for i in range(0, queries[1] - queries[0], lanes):
            peak, logarithm, delta = load(V, peaks + i), load(V, logarithms + i), load(V, deltas + i)
            for j in range(keys[1] - keys[0]):
                weights = exp(load(V, scores + (j * width + i)) - peak - logarithm)
                factors = dropout(g, words + i, keys[0] + j) if g.threshold else full(V, 1.0)
                store(scores + (j * width + i), weights * factors)
                store(slopes + (j * width + i), weights * (load(V, slopes + (j * width + i)) * factors - delta))
        hide(g, scores, queries, keys, 0.0)
        hide(g, slopes, queries, keys, 0.0)

    @njit(inline="never")
    def add_to_mask(d: Gradients, dmask: Pointer, slopes: Pointer, head: Head, queries: Span, keys: Span) -> None:
        g, count = d.heads, queries[1] - queries[0]
        number = head[2] if d.mask_has_heads else head[2] // (g.group * g.key_heads.block)
        sums = rows_of(dmask, d.dmask, (head[0] // g.outer.block, head[1] // g.inner.block, number), queries[0])[0]
        for j in range(keys[1] - keys[0]):
            for i in range(0, count, lanes):
                terms, place = load(V, slopes + (j * width + i)), sums + (keys[0] + j) * d.dmask.column
                if d.dmask.row:
                    store(place + i, load(V, place + i, count - i) + terms, count - i)
                else:
                    place[0] += total(where(first_columns(V, count - i), terms, 0.0))

    @njit
    def of_queries(d: Gradients, arrays: Arrays, room: Pointer, copies: Copies, head: Head, queries: Span) -> None:
        (inputs, masks, (dq, dk, dv, dmask)), (q, dy, keys, values, dk_sums, dv_sums) = arrays, copies
        g, count, state = d.heads, queries[1] - queries[0], (local(ROW), local(ROW), local(ROW), local(WORDS))
        scores, slopes, turned_q = (room, width), (room + KEYS * width, width), (room + 2 * KEYS * width, width)
        dq_sums, turned_dy = below(turned_q, g.size), below(turned_q, 2 * g.size)

        prepare(g, turned_q, q, count)
        turn(turned_dy, dy, count, g.value_size, width)
        summarise(g, inputs, dy, head, queries, state)
        clear(dq_sums, g.size)
        start, stop = keys_seen(g, queries)
        for key in range(start, stop, KEYS):
            taken = min(KEYS, stop - key)
            score(g, scores[0], keys, turned_q, masks, head, queries, (key, key + taken))
            multiply(slopes, below(values, key), turned_dy, taken, count, g.value_size, False)
            differentiate(g, scores[0], slopes[0], state, queries, (key, key + taken))
            if dv:
                multiply(below(dv_sums, key), scores, dy, taken, g.value_size, count, True)
            if dk:
                multiply(below(dk_sums, key), slopes, q, taken, g.size, count, True)
            if dq:
                multiply_turned(dq_sums, below(keys, key), slopes, g.size, count, taken, True)
            if dmask:
                add_to_mask(d, dmask, slopes[0], head, queries, (key, key + taken))
        if dq:
            copy(dq_sums, dq_sums, g.size, count, width, g.scale)
            turn(rows_of(dq, d.dq, head, queries[0]), dq_sums, g.size, count, g.size)

    @njit(inline="never")
    def of_head(d: Gradients, arrays: Arrays, room: Pointer, space: Pointer, key_head: Head, part: int) -> None:
        g, (q, k, v, _, _, _, dy), (_, dk, dv, _) = d.heads, arrays[0], arrays[2]
        size, value_size, pitch, value_pitch = g.size, g.value_size, g.pitch, g.value_pitch
        some_q, some_dy = (space, pitch), (space + (width + 2 * g.keys) * pitch, value_pitch)
        keys, dk_sums = below(some_q, width), below(some_q, width + g.keys)
        values, dv_sums = below(some_dy, width), below(some_dy, width + g.keys)

        first, last = block_of(g.parts, part)
        low, high = keys_of(g, first, last)
        has_finite_keys = copy(below(keys, low), rows_of(k, g.k, key_head, low), high - low, size, pitch, 1.0)
        copy(below(values, low), rows_of(v, g.v, key_head, low), high - low, value_size, value_pitch, 1.0)
        clear(dk_sums, g.keys)
        clear(dv_sums, g.keys)
        for block in range(first, last):
            head, (begin, end) = queries_of(g, key_head, block)
            is_finite = has_finite_keys & copy(some_q, rows_of(q, g.q, head, begin), end - begin, size, pitch, 1.0)
            is_finite &= copy(some_dy, rows_of(dy, d.dy, head, begin), end - begin, value_size, value_pitch, 1.0)
            together = width if is_finite or not g.is_banded else 1
            for i in range(0, end - begin, together):
                copies = below(some_q, i), below(some_dy, i), keys, values, dk_sums, dv_sums
                of_queries(d, arrays, room, copies, head, (begin + i, min(begin + i + together, end)))
        if dk:
            copy(rows_of(dk + part * d.dk_part, d.dk, key_head, 0), dk_sums, g.keys, size, size, g.scale)
        if dv:
            copy(rows_of(dv + part * d.dv_part, d.dv, key_head, 0), dv_sums, g.keys, value_size, value_size, 1.0)

    @njit
    def kernel(
        item: int, d: Gradients, inputs: Pointers, masks: Masks, results: Pointers, room: Pointer, space: Pointer
    ) -> None:
        rest, part = divmod(item, d.heads.parts.blocks)
        rest, first_head, last_head = peel(rest, d.heads.key_heads)
        rest, first_inner, last_inner = peel(rest, d.heads.inner)
        first_outer, last_outer = block_of(d.heads.outer, rest)
        for outer in range(first_outer, last_outer):
            for inner in range(first_inner, last_inner):
                for number in range(first_head, last_head):
                    of_head(d, (inputs, masks, results), room, space, (outer, inner, number), part)

    return kernel
