"""Attention, tile by tile, with the scores and the weights never out of registers.

A block owns some queries of one head, and each warp 16 or 32 of them. For each tile of keys it finds the scores,
brings the running softmax up to date, and adds the weighted values to its sums. The tensor cores bound it, and for
short lengths memory does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...arguments import Divisor
from ...language import Pointer, Registers, fill, join, registers, scalar, unroll, vector, where, zeros
from ...skeletons.contraction.fragments import BLOCK
from .dropout_kernels import kept_across, words_of
from .geometry import Attending, Rows, Tiling
from .product_kernels import products
from .score_kernels import (
    HIDDEN,
    LOG2_E,
    Head,
    by_row,
    in_band,
    key_head,
    my_rows,
    quad_sum,
    running_softmax,
)
from .sweep_kernels import Job, Turn, accumulator, frame, guarded, sweeper


class _State(NamedTuple):
    sums: Registers
    peaks: Registers
    totals: Registers
    words: Registers


def key_fetcher(t: Tiling) -> Callable[..., None]:
    f = frame(t)

    @cuda.jit(device=True)
    def fetch(g: Attending, job: Job, head: Head, state: Any, stage: Pointer, key: int) -> None:
        f.fetch_passing(job, stage, key, 0, g.k, key_head(g, head), g.size)
        f.fetch_passing(job, stage, key, 1, g.v, key_head(g, head), g.value_size)
        f.fetch_mask(g, stage, head, job.first, key)

    return fetch


def attender(t: Tiling) -> Callable[..., None]:
    f, wide, tall, across = frame(t), accumulator_dtype(t.dtype), t.tall, t.across
    One, Pair, Block, drops, scales_late = vector(wide), vector(wide, 2), vector(wide, 8), t.drops, t.scales_late
    Sums, Pairs, Words = registers(Block, tall, across), registers(Pair, tall), registers(vector("int32", 2), tall)
    lowest, _, finish = running_softmax(wide, 1)

    def stepper(blocks: int) -> Callable[..., None]:
        Scores, multiply = registers(Block, tall, blocks), products(t, blocks).multiply
        accumulate = accumulator(t, blocks)
        advance = running_softmax(wide, blocks).advance

        @cuda.jit(device=True)
        def step(g: Attending, job: Job, state: _State, turn: Turn) -> None:
            (sums, peaks, totals, words), scores = state, zeros(Scores)
            multiply(scores, f.own(job, 0), f.passing(turn, 0))
            if not scales_late:
                for i in unroll(tall):
                    for j in unroll(blocks):
                        scores[i, j] = f.score(g, job, turn, scores[i, j], i, j)
            if turn.is_edge:
                for i in unroll(tall):
                    for j in unroll(blocks):
                        meeting = in_band(job.band, job.row + i * BLOCK, turn.other + j * BLOCK)
                        scores[i, j] = where(meeting, scores[i, j], HIDDEN)
            for i in unroll(tall):
                shrink = advance(scores, peaks, totals, i, fill(One, g.scale if scales_late else 1) * LOG2_E)
                for e in unroll(across):
                    sums[i, e] *= by_row(shrink)
                if drops:
                    for j in unroll(blocks):
                        scores[i, j] = where(kept_across(g, words[i], turn.other + j * BLOCK), scores[i, j], 0.0)
            accumulate(job, turn, sums, scores, 1)

        return step

    sweep = sweeper(t, key_fetcher(t), stepper)

    @cuda.jit(device=True)
    def work(g: Attending, job: Job, head: Head, y: Rows) -> None:
        sums, peaks, totals, words = zeros(Sums), zeros(Pairs), zeros(Pairs), zeros(Words)
        f.fetch_own(job, 0, g.q, head, g.size)
        for i in unroll(tall):
            peaks[i] = lowest
            if drops:
                words[i] = words_of(g, head, job.row + i * BLOCK)
        sweep(g, job, head, _State(sums, peaks, totals, words))
        f.check(sums)

        writes = (cuda.threadIdx.x % 4 == 0) & (job.column == 0)
        for i in unroll(tall):
            rows, total = my_rows(job.row + i * BLOCK), quad_sum(totals[i])
            peak = peaks[i] * g.scale if scales_late else peaks[i]
            upper = finish(g, head, scalar(rows[0]), peak[0], 0.0, total[0], writes)
            lower = finish(g, head, scalar(rows[1]), peak[1], 0.0, total[1], writes)
            for e in unroll(across):
                sums[i, e] *= by_row(join(upper, lower))
        f.write(job, sums, f.own(job, 0), y, head, g.value_size)

    return work


def attend(t: Tiling) -> Callable[..., None]:
    work = guarded(t, attender)

    @cuda.jit
    def kernel(g: Attending, tiles: Divisor) -> None:
        work(g, tiles, g.y)

    return kernel
