"""Attention's gradients. Each has one owner, which finds the weights again, so no sum is atomic.

`queries` comes first: it also leaves a summary of each query for the other. The tensor cores bound both.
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
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.fragments import BLOCK
from ...target import WIDEST
from .dropout_kernels import is_kept, kept_across, words_of_keys
from .geometry import SUMMARY, Attending, Rows, Tiling
from .kernels import key_fetcher
from .product_kernels import products
from .score_kernels import (
    LOG2_E,
    Head,
    by_column,
    by_row,
    in_band,
    key_head,
    my_rows,
    row_of,
    thread,
)
from .summary_kernels import Summary, spread, summaries_at, summariser
from .sweep_kernels import Job, Turn, accumulator, frame, guarded, sweeper


def own_summaries(t: Tiling) -> tuple[Any, Any]:
    """The types of the register arrays in a Summary of a warp's own queries: of its words, and of its other parts."""
    return registers(vector("int32", 2), t.tall), registers(vector(accumulator_dtype(t.dtype), 2), t.tall)


@cuda.jit(device=True)
def keep(own: Summary, i: int, summary: Summary) -> None:
    own.peak[i], own.offset[i], own.delta[i], own.word[i] = summary


def differentiator(t: Tiling, blocks: int) -> Callable[..., None]:
    """Makes the function that finds a turn's weights, after dropout, and its scores' gradients."""
    f, multiply, wide, tall = frame(t), products(t, blocks).multiply, accumulator_dtype(t.dtype), t.tall
    owns_keys, Block, of_columns = t.result == "dk", vector(wide, 8), summariser(wide, t.drops).of_columns

    @cuda.jit(device=True)
    def summary(turn: Turn, own: Any, i: int, j: int) -> Summary:
        """For each score of a block."""
        if owns_keys:
            block = recast(wide, turn.stage + t.summary_start) + (turn.offset + j * BLOCK) * SUMMARY
            return spread(of_columns(block), by_column)
        return spread(Summary(own.peak[i], own.offset[i], own.delta[i], own.word[i]), by_row)

    @cuda.jit(device=True)
    def differentiate(g: Attending, job: Job, turn: Turn, own: Any, weights: Registers, slopes: Registers) -> None:
        multiply(weights, f.own(job, 0), f.passing(turn, 0))
        multiply(slopes, f.own(job, 1), f.passing(turn, 1))
        for j in unroll(blocks):
            for i in unroll(tall):
                (peak, offset, delta, words), factor = summary(turn, own, i, j), fill(Block, 1.0)
                weight = exp2((f.score(g, job, turn, weights[i, j], i, j) - peak) * LOG2_E - offset)
                if t.drops:
                    key = turn.other + j * BLOCK
                    kept = is_kept(g, words, by_row(own[i])) if owns_keys else kept_across(g, own.word[i], key)
                    factor = where(kept, g.boost, zeros(Block))
                weights[i, j], slopes[i, j] = weight * factor, weight * (slopes[i, j] * factor - delta)
        if turn.is_edge:
            for i in unroll(tall):
                for j in unroll(blocks):
                    meeting = in_band(job.band, job.row + i * BLOCK, turn.other + j * BLOCK)
                    weights[i, j], slopes[i, j] = where(meeting, weights[i, j], 0.0), where(meeting, slopes[i, j], 0.0)

    return differentiate


def scaler(t: Tiling) -> Callable[..., None]:
    @cuda.jit(device=True)
    def scale(sums: Registers, factor: float) -> None:
        for i in unroll(t.tall):
            for e in unroll(t.across):
                sums[i, e] *= factor

    return scale


def summary_finder(t: Tiling) -> Callable[..., Summary]:
    wide, run = accumulator_dtype(t.dtype), t.own.run
    Run, runs, find = vector(wide, run), ceil_div(t.width, 4 * run), summariser(wide, t.drops).find

    @cuda.jit(device=True)
    def delta_of(g: Attending, dy: Rows, head: Head, query: int) -> Vector:
        terms, left, right = zeros(Run), row_of(dy, head, query), row_of(g.y, head, query)
        for step in unroll(runs):
            column = (4 * step + cuda.threadIdx.x % 4) * run
            wanted = (query < g.band.rows) & (column < g.value_size)
            terms += load(Run, left + column, wanted) * load(Run, right + column, wanted)
        return lane_sum(terms)

    @cuda.jit(device=True)
    def summarise(g: Attending, dy: Rows, head: Head, first: int) -> Summary:
        upper = scalar(my_rows(first)[0])
        return find(g, head, first, join(delta_of(g, dy, head, upper), delta_of(g, dy, head, upper + 8)))

    return summarise


def query_worker(t: Tiling) -> Callable[..., None]:
    f, wide, tall, scale, summarise = frame(t), accumulator_dtype(t.dtype), t.tall, scaler(t), summary_finder(t)
    Block, (Words, Pairs) = vector(wide, 8), own_summaries(t)
    Sums, write = registers(Block, tall, t.across), summariser(wide, t.drops).write

    def stepper(blocks: int) -> Callable[..., None]:
        Scores, differentiate = registers(Block, tall, blocks), differentiator(t, blocks)
        accumulate = accumulator(t, blocks)

        @cuda.jit(device=True)
        def step(g: Attending, job: Job, state: tuple[Registers, Summary], turn: Turn) -> None:
            weights, slopes = zeros(Scores), zeros(Scores)
            differentiate(g, job, turn, state[1], weights, slopes)
            accumulate(job, turn, state[0], slopes, 0)

        return step

    sweep = sweeper(t, key_fetcher(t), stepper)

    @cuda.jit(device=True)
    def work(g: Attending, job: Job, head: Head, arrays: tuple[Rows, Pointer, Rows]) -> None:
        (dy, summaries, dq), sums, own = (
            arrays,
            zeros(Sums),
            Summary(zeros(Pairs), zeros(Pairs), zeros(Pairs), zeros(Words)),
        )
        if dq.data:
            f.fetch_own(job, 0, g.q, head, g.size)
            f.fetch_own(job, 1, dy, head, g.value_size)
        for i in unroll(tall):
            summary = summarise(g, dy, head, job.row + i * BLOCK)
            write(g, summaries, head, job.row + i * BLOCK, summary, job.column == 0)
            keep(own, i, summary)
        if dq.data:
            sweep(g, job, head, (sums, own))
            f.check(sums)
            scale(sums, g.scale)
            f.write(job, sums, f.own(job, 0), dq, head, g.size)

    return work


def queries(t: Tiling) -> Callable[..., None]:
    """`dq = scale * dscores @ k`, with the keys passing. Without `dq` it only makes the summaries."""
    work = guarded(t, query_worker)

    @cuda.jit
    def kernel(g: Attending, tiles: Divisor, dy: Rows, summaries: Pointer, dq: Rows) -> None:
        work(g, tiles, (dy, summaries, dq))

    return kernel


class _KeySums(NamedTuple):
    dk: Registers
    dv: Registers
    dy: Rows
    summaries: Pointer
    words: Registers  # Dropout's, of its keys.


def key_worker(t: Tiling) -> Callable[..., None]:
    f, wide, tall, scale = frame(t), accumulator_dtype(t.dtype), t.tall, scaler(t)
    is_async = t.arithmetic != "portable"
    Block, (Words, _) = vector(wide, 8), own_summaries(t)
    Sums, runs = registers(Block, tall, t.across), SUMMARY * ITEMSIZES[wide] // WIDEST

    @cuda.jit(device=True)
    def fetch(g: Attending, job: Job, head: Head, state: _KeySums, stage: Pointer, query: int) -> None:
        f.fetch_passing(job, stage, query, 0, g.q, head, g.size)
        f.fetch_passing(job, stage, query, 1, state.dy, head, g.value_size)
        f.fetch_mask(g, stage, head, query, job.first)
        run = thread()  # There are threads enough for a tile's summaries.
        if run < t.others * runs:
            source = recast("uint8", summaries_at(g, state.summaries, head, query)) + run * WIDEST
            target = stage + (t.summary_start + run * WIDEST)
            inside = query + run // runs // BLOCK * BLOCK < g.band.rows
            if is_async:
                copy_async(target, source, inside)
            else:
                store(recast("int32", target), load(FRAGMENT, recast("int32", source), inside))

    def stepper(blocks: int) -> Callable[..., None]:
        Scores, differentiate = registers(Block, tall, blocks), differentiator(t, blocks)
        accumulate = accumulator(t, blocks)

        @cuda.jit(device=True)
        def step(g: Attending, job: Job, state: _KeySums, turn: Turn) -> None:
            weights, slopes = zeros(Scores), zeros(Scores)
            differentiate(g, job, turn, state.words, weights, slopes)
            accumulate(job, turn, state.dv, weights, 1)
            accumulate(job, turn, state.dk, slopes, 0)

        return step

    sweep = sweeper(t, fetch, stepper)

    @cuda.jit(device=True)
    def work(g: Attending, job: Job, first: Head, arrays: tuple[Rows, Pointer, Rows, Rows]) -> None:
        (dy, summaries, dk, dv), own = arrays, key_head(g, first)
        state = _KeySums(zeros(Sums), zeros(Sums), dy, summaries, zeros(Words))
        for i in unroll(tall):
            state.words[i] = words_of_keys(my_rows(job.row + i * BLOCK))
        f.fetch_own(job, 0, g.k, own, g.size)
        f.fetch_own(job, 1, g.v, own, g.value_size)
        for member in range(g.group.value):
            sweep(g, job, Head(first.outer, first.inner, first.number + member), state)
        f.check(state.dk)
        f.check(state.dv)
        scale(state.dk, g.scale)
        if dk.data:
            f.write(job, state.dk, f.own(job, 0), dk, own, g.size)
        if dv.data:
            f.write(job, state.dv, f.own(job, 1), dv, own, g.value_size)

    return work


def keys(t: Tiling) -> Callable[..., None]:
    """`dk = scale * dscores.T @ q` and `dv = weights.T @ dy`, with the queries of each head of a group passing."""
    work = guarded(t, key_worker)

    @cuda.jit
    def kernel(g: Attending, tiles: Divisor, dy: Rows, summaries: Pointer, dk: Rows, dv: Rows) -> None:
        work(g, tiles, (dy, summaries, dk, dv))

    return kernel
