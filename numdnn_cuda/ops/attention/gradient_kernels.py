"""Attention's gradients. Each has one owner, which finds the weights again, so no sum is atomic.

`queries` comes first: it also leaves a summary of each query for the other two. The tensor cores bound all three.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numdnn.backend import ITEMSIZES, accumulator_dtype

from ...arguments import Divisor
from ...language import (
    FRAGMENT,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    lane_sum,
    load,
    recast,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import exp2
from ...language.memory import copy_async
from ...language.tuples import digits_of
from .geometry import BLOCK, RUN, SUMMARY, Attending, Repeats, Rows, Tiling
from .kernels import key_fetcher
from .product_kernels import products
from .score_kernels import (
    LOG2_E,
    Head,
    Index,
    by_column,
    by_row,
    in_band,
    is_kept,
    key_head,
    my_columns,
    my_rows,
    quad_sum,
    row_number,
    row_of,
    thread,
    words_of,
)
from .sweep_kernels import Job, Turn, accumulator, frame, guarded, sweeper


class _Summaries(NamedTuple):
    """Of a warp's own queries. The logarithms are to base 2."""

    peaks: Registers
    logarithms: Registers
    deltas: Registers
    words: Registers


def _differentiator(t: Tiling, blocks: int) -> Callable[..., None]:
    """Makes the function that finds a turn's weights, after dropout, and its scores' gradients."""
    f, multiply, wide, tall = frame(t), products(t, blocks).multiply, accumulator_dtype(t.dtype), t.tall
    owns_keys, drops, Summary, Block = t.result == "dk", t.drops, vector(wide, SUMMARY), vector(wide, 8)
    summaries_at = 2 * t.passing.nbytes + t.masks.nbytes

    @cuda.jit(device=True)
    def summary(job: Job, turn: Turn, own: _Summaries, i: int, j: int) -> tuple[Vector, ...]:
        """Its four parts for each score of a block, and the keys' numbers."""
        if not owns_keys:
            keys = by_column(my_columns(turn.other + j * BLOCK))
            return by_row(own.peaks[i]), by_row(own.logarithms[i]), by_row(own.deltas[i]), by_row(own.words[i]), keys
        first = recast(wide, turn.stage + summaries_at) + scalar(my_columns(turn.offset + j * BLOCK)[0]) * SUMMARY
        places = first, first + SUMMARY, first + 8 * SUMMARY, first + 9 * SUMMARY
        a, b, c, d = (
            load(Summary, places[0]),
            load(Summary, places[1]),
            load(Summary, places[2]),
            load(Summary, places[3]),
        )
        return (
            by_column(join(a[0], b[0], c[0], d[0])),
            by_column(join(a[1], b[1], c[1], d[1])),
            by_column(join(a[2], b[2], c[2], d[2])),
            by_column(join(_word(places[0]), _word(places[1]), _word(places[2]), _word(places[3]))),
            by_row(my_rows(job.row + i * BLOCK)),
        )

    @cuda.jit(device=True)
    def differentiate(g: Attending, job: Job, turn: Turn, own: Any, weights: Registers, slopes: Registers) -> None:
        multiply(weights, f.own(job, 0), f.passing(turn, 0))
        multiply(slopes, f.own(job, 1), f.passing(turn, 1))
        for j in unroll(blocks):
            for i in unroll(tall):
                peak, logarithm, delta, words, keys = summary(job, turn, own, i, j)
                weight = exp2((f.score(g, job, turn, weights[i, j], i, j) - peak) * LOG2_E - logarithm)
                factor = where(is_kept(g, words, keys), g.boost, zeros(Block)) if drops else fill(Block, 1.0)
                weights[i, j], slopes[i, j] = weight * factor, weight * (slopes[i, j] * factor - delta)
        if turn.is_edge:
            for i in unroll(tall):
                for j in unroll(blocks):
                    meeting = in_band(job.band, job.row + i * BLOCK, turn.other + j * BLOCK)
                    weights[i, j], slopes[i, j] = where(meeting, weights[i, j], 0.0), where(meeting, slopes[i, j], 0.0)

    return differentiate


@cuda.jit(device=True)
def _word(summary: Pointer) -> Vector:
    return load(Index, recast("int32", summary + 3))


def _scaler(t: Tiling) -> Callable[..., None]:
    @cuda.jit(device=True)
    def scale(sums: Registers, factor: float) -> None:
        for i in unroll(t.tall):
            for e in unroll(t.across):
                sums[i, e] *= factor

    return scale


def _query_worker(t: Tiling) -> Callable[..., None]:
    f, wide, tall, run, drops, scale = frame(t), accumulator_dtype(t.dtype), t.tall, t.own.run, t.drops, _scaler(t)
    One, Run, Block, runs = vector(wide), vector(wide, run), vector(wide, 8), -(-t.width // (4 * run))
    Sums, Pairs, Words = (
        registers(Block, tall, t.across),
        registers(vector(wide, 2), tall),
        registers(vector("int32", 2), tall),
    )

    def stepper(blocks: int) -> Callable[..., None]:
        Scores, differentiate, accumulate = (
            registers(Block, tall, blocks),
            _differentiator(t, blocks),
            accumulator(t, blocks),
        )

        @cuda.jit(device=True)
        def step(g: Attending, job: Job, state: tuple[Registers, _Summaries], turn: Turn) -> None:
            weights, slopes = zeros(Scores), zeros(Scores)
            differentiate(g, job, turn, state[1], weights, slopes)
            accumulate(job, turn, state[0], slopes, 0)

        return step

    sweep = sweeper(t, key_fetcher(t), stepper)

    @cuda.jit(device=True)
    def summarise(g: Attending, dy: Rows, summaries: Pointer, job: Job, head: Head, query: int, word: Vector) -> Vector:
        inside, terms, row = query < g.band.rows, zeros(Run), row_number(g, head, query)
        for step in unroll(runs):
            column = (4 * step + cuda.threadIdx.x % 4) * run
            wanted = inside & (column < g.value_size)
            terms += load(Run, row_of(dy, head, query) + column, wanted) * load(
                Run, row_of(g.y, head, query) + column, wanted
            )
        peak, logarithm = load(One, g.stats + 2 * row, inside), load(One, g.stats + 2 * row + 1, inside) * LOG2_E
        summary = join(peak, logarithm, quad_sum(lane_sum(terms)), zeros(One))
        writes = inside & (cuda.threadIdx.x % 4 == 0) & (job.column == 0)
        store(summaries + row * SUMMARY, summary, writes)
        if drops:
            store(recast("int32", summaries + row * SUMMARY + 3), word, writes)
        return summary

    @cuda.jit(device=True)
    def work(g: Attending, job: Job, head: Head, arrays: tuple[Rows, Pointer, Rows]) -> None:
        (dy, summaries, dq), sums = arrays, zeros(Sums)
        own = _Summaries(zeros(Pairs), zeros(Pairs), zeros(Pairs), zeros(Words))
        if dq.data:
            f.fetch_own(job, 0, g.q, head, g.size)
            f.fetch_own(job, 1, dy, head, g.value_size)
        for i in unroll(tall):
            rows = my_rows(job.row + i * BLOCK)
            if drops:
                own.words[i] = words_of(g, head, job.row + i * BLOCK)
            upper = summarise(g, dy, summaries, job, head, scalar(rows[0]), own.words[i][0])
            lower = summarise(g, dy, summaries, job, head, scalar(rows[1]), own.words[i][1])
            own.peaks[i], own.logarithms[i] = join(upper[0], lower[0]), join(upper[1], lower[1])
            own.deltas[i] = join(upper[2], lower[2])
        if dq.data:
            sweep(g, job, head, (sums, own))
            f.check(sums)
            scale(sums, g.scale)
            f.write(job, sums, 0, dq, head, g.size)

    return work


def queries(t: Tiling) -> Callable[..., None]:
    """`dq = scale * dscores @ k`, with the keys passing. Without `dq` it only makes the summaries."""
    work = guarded(t, _query_worker)

    @cuda.jit
    def kernel(g: Attending, tiles: Divisor, dy: Rows, summaries: Pointer, dq: Rows) -> None:
        work(g, tiles, (dy, summaries, dq))

    return kernel


class _KeySums(NamedTuple):
    dk: Registers
    dv: Registers
    dy: Rows
    summaries: Pointer


def _key_worker(t: Tiling) -> Callable[..., None]:
    f, wide, tall, scale, is_async = (
        frame(t),
        accumulator_dtype(t.dtype),
        t.tall,
        _scaler(t),
        t.arithmetic != "portable",
    )
    Block, summaries_at = vector(wide, 8), 2 * t.passing.nbytes + t.masks.nbytes
    Sums, runs = registers(Block, tall, t.across), SUMMARY * ITEMSIZES[wide] // RUN

    @cuda.jit(device=True)
    def fetch(g: Attending, job: Job, head: Head, state: _KeySums, stage: Pointer, query: int) -> None:
        f.fetch_passing(job, stage, query, 0, g.q, head, g.size)
        f.fetch_passing(job, stage, query, 1, state.dy, head, g.value_size)
        f.fetch_mask(g, stage, head, query, job.first)
        run = thread()  # There are threads enough for a tile's summaries.
        if run < t.others * runs:
            source = recast("uint8", state.summaries + row_number(g, head, query) * SUMMARY) + run * RUN
            target, inside = stage + (summaries_at + run * RUN), query + run // runs < g.band.rows
            if is_async:
                copy_async(target, source, inside)
            else:
                store(recast("int32", target), load(FRAGMENT, recast("int32", source), inside))

    def stepper(blocks: int) -> Callable[..., None]:
        Scores, differentiate, accumulate = (
            registers(Block, tall, blocks),
            _differentiator(t, blocks),
            accumulator(t, blocks),
        )

        @cuda.jit(device=True)
        def step(g: Attending, job: Job, state: _KeySums, turn: Turn) -> None:
            weights, slopes = zeros(Scores), zeros(Scores)
            differentiate(g, job, turn, 0, weights, slopes)
            accumulate(job, turn, state.dv, weights, 1)
            accumulate(job, turn, state.dk, slopes, 0)

        return step

    sweep = sweeper(t, fetch, stepper)

    @cuda.jit(device=True)
    def work(g: Attending, job: Job, first: Head, arrays: tuple[Rows, Pointer, Rows, Rows]) -> None:
        (dy, summaries, dk, dv), own = arrays, key_head(g, first)
        state = _KeySums(zeros(Sums), zeros(Sums), dy, summaries)
        f.fetch_own(job, 0, g.k, own, g.size)
        f.fetch_own(job, 1, g.v, own, g.value_size)
        for member in range(g.group.value):
            sweep(g, job, Head(first.outer, first.inner, first.number + member), state)
        f.check(state.dk)
        f.check(state.dv)
        scale(state.dk, g.scale)
        if dk.data:
            f.write(job, state.dk, 0, dk, own, g.size)
        if dv.data:
            f.write(job, state.dv, 1, dv, own, g.value_size)

    return work


def keys(t: Tiling) -> Callable[..., None]:
    """`dk = scale * dscores.T @ q` and `dv = weights.T @ dy`, with the queries of each head of a group passing."""
    work = guarded(t, _key_worker)

    @cuda.jit
    def kernel(g: Attending, tiles: Divisor, dy: Rows, summaries: Pointer, dk: Rows, dv: Rows) -> None:
        work(g, tiles, (dy, summaries, dk, dv))

    return kernel


def mask(t: Tiling) -> Callable[..., None]:
    """A block owns a tile of the mask's gradient, and sums a part of the tiles of `dscores` that repeat it."""
    f, wide, tall, broad = frame(t), accumulator_dtype(t.dtype), t.tall, t.broad
    Summary, Scores = vector(wide, SUMMARY), registers(vector(wide, 8), tall, broad)
    Pairs, Words = registers(vector(wide, 2), tall), registers(vector("int32", 2), tall)
    fetch, differentiate, drops = key_fetcher(t), _differentiator(t, broad), t.drops

    @cuda.jit(device=True)
    def add(g: Attending, dy: Rows, summaries: Pointer, job: Job, head: Head, key: int, sums: Registers) -> None:
        own, weights, slopes = (
            _Summaries(zeros(Pairs), zeros(Pairs), zeros(Pairs), zeros(Words)),
            zeros(Scores),
            zeros(Scores),
        )
        f.fetch_own(job, 0, g.q, head, g.size)
        f.fetch_own(job, 1, dy, head, g.value_size)
        fetch(g, job, head, 0, f.stage_at(0), key)
        for i in unroll(tall):
            query = scalar(my_rows(job.row + i * BLOCK)[0])
            place = summaries + row_number(g, head, query) * SUMMARY
            upper, lower = (
                load(Summary, place, query < g.band.rows),
                load(Summary, place + 8 * SUMMARY, query + 8 < g.band.rows),
            )
            own.peaks[i], own.logarithms[i] = join(upper[0], lower[0]), join(upper[1], lower[1])
            own.deltas[i] = join(upper[2], lower[2])
            if drops:
                own.words[i] = words_of(g, head, job.row + i * BLOCK)
        f.settle()
        differentiate(g, job, Turn(f.stage_at(0), key, 0, True), own, weights, slopes)
        for i in unroll(tall):
            for j in unroll(broad):
                sums[i, j] += where(by_row(my_rows(job.row + i * BLOCK) < g.band.rows), slopes[i, j], 0.0)
        cuda.syncthreads()

    @cuda.jit
    def kernel(g: Attending, r: Repeats, dy: Rows, summaries: Pointer, dmask: Rows) -> None:
        (across, down, number, inner, outer, part), sums, mine = (
            digits_of(cuda.blockIdx.x, r.kept),
            zeros(Scores),
            f.my_row(),
        )
        for repeat in range(part * r.run, min((part + 1) * r.run, r.terms)):
            more = digits_of(repeat, r.summed)
            first, head = (down + more[1]) * t.rows, Head(outer + more[4], inner + more[3], number + more[2])
            add(g, dy, summaries, Job(g.band, first, first + mine, 0), head, (across + more[0]) * t.others, sums)
        corner = row_of(dmask, Head(outer, inner, number), 0) + part * r.part
        for i in unroll(tall):
            for j in unroll(broad):
                rows, columns = (
                    by_row(my_rows(down * t.rows + mine + i * BLOCK)),
                    by_column(my_columns(across * t.others + j * BLOCK)),
                )
                for n in unroll(8):
                    row, column = scalar(rows[n]), scalar(columns[n])
                    store(
                        corner + (row * dmask.row + column * dmask.column),
                        sums[i, j][n],
                        (row < r.rows) & (column < r.columns),
                    )

    return kernel
