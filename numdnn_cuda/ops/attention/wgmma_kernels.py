"""Attention on Hopper.

A block stays resident, and takes 128 queries of a head at a time, 64 for each of two warpgroups. These take turns on
the tensor cores. In its turn a warpgroup starts two products, the next tile's scores and the last tile's weighted
values, and it finds the next weights during the other's turn. The tensor cores bound it, and for heads of 64 the
exponentials do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import (
    ACCUMULATOR,
    FRAGMENT,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    registers,
    scalar,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import as_fragment
from ...language.hopper import Panels, await_total, multiplier
from ...skeletons.contraction.duet_kernels import close_turns, open_turns, pass_turn, take_turn
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.contraction.stack_geometry import Stack
from ...tensor_map import PANEL
from .geometry import BLOCK, Attending
from .score_kernels import (
    HIDDEN,
    LOG2_E,
    Head,
    by_column,
    by_row,
    in_band,
    is_kept,
    key_head,
    my_columns,
    my_rows,
    quad_sum,
    running_softmax,
    words_of,
)
from .wgmma_frame_kernels import Job, first_job, frame, next_job
from .wgmma_geometry import Duet, Flow
from .wgmma_mask_kernels import scorer

_ONE, _PAIR, _WORDS = vector("float32"), vector("float32", 2), vector("int32", 2)


class _State(NamedTuple):
    """Of a warp's queries."""

    sums: Registers
    peaks: Registers
    totals: Registers
    words: Vector  # Dropout's.


def attend(t: Duet) -> Callable[..., None]:
    f, dtype, keys, drops, scales_late = frame(t), t.dtype, t.others, t.drops, t.scales_late
    blocks, across, (Terms, fetch_mask, score) = keys // BLOCK, t.width // BLOCK, scorer(t)
    Scores, Weights = registers(ACCUMULATOR, 1, blocks), registers(FRAGMENT, blocks)
    Sums, Pairs = registers(ACCUMULATOR, across), registers(_PAIR, 1)
    lowest, advance, finish = running_softmax("float32", blocks)
    start_scores = multiplier(Panels(), Panels(rows=keys), 2 * t.width, adds=False)
    start_sums = multiplier(None, Panels(transposed=True, rows=keys), 2 * keys)

    @cuda.jit(device=True)
    def fetch(stack: Stack, head: Head, key: int, turn: Turn) -> Turn:
        tile, full = f.passing.claim(turn)
        f.fetch_passing(tile, full, stack, head, key)
        return f.passing.advance(turn)

    @cuda.jit(device=True)
    def produce(g: Attending, flow: Flow, nothing: None) -> None:
        """Each tile of values comes after the next tile of keys."""
        index, own_turn, turn = first_job(flow), Turn(0, 0), Turn(0, 0)
        while index < flow.jobs:
            job = f.job_at(g, flow, index, 0)
            head, own_turn = key_head(g, job.head), f.fetch_own(g, flow, job, own_turn)
            for step in range(job.steps + 1):
                if step < job.steps:
                    turn = fetch(flow.passing[0], head, job.start + step * keys, turn)
                if step > 0:
                    turn = fetch(flow.passing[1], head, job.start + (step - 1) * keys, turn)
            index = next_job(flow, index)

    @cuda.jit(device=True)
    def weigh(g: Attending, job: Job, key: int, scores: Registers, terms: Registers, state: _State) -> Vector:
        """Turn a tile's products into weights. It gives how the sums shrink."""
        if not scales_late:
            for j in unroll(blocks):
                scores[0, j] = score(g, scores[0, j], terms, j)
        if f.is_edge(job, key):
            for j in unroll(blocks):
                scores[0, j] = where(in_band(job.band, job.row, key + j * BLOCK), scores[0, j], HIDDEN)
        shrink = advance(scores, state.peaks, state.totals, 0, fill(_ONE, g.scale if scales_late else 1) * LOG2_E)
        if drops:
            for j in unroll(blocks):
                kept = is_kept(g, by_row(state.words), by_column(my_columns(key + j * BLOCK)))
                scores[0, j] = where(kept, scores[0, j], 0.0)
        return shrink

    @cuda.jit(device=True)
    def pack(weights: Registers, scores: Registers) -> None:
        for j in unroll(blocks):
            weights[j] = as_fragment(dtype, scores[0, j])

    @cuda.jit(device=True)
    def sweep(g: Attending, job: Job, q: Pointer, turn: Turn, group: int, state: _State) -> Turn:
        scores, terms, weights, sums = zeros(Scores), zeros(Terms), zeros(Weights), state.sums
        fetch_mask(g, job.head, job.row, job.start, terms)
        tile = f.passing.take(turn)
        take_turn(group)
        start_scores(scores, q, tile)
        pass_turn(group)
        await_total(scores, 0)
        f.release(turn.stage)
        weigh(g, job, job.start, scores, terms, state)
        pack(weights, scores)
        turn = f.passing.advance(turn)
        tile = f.passing.take(turn)

        for key in range(job.start + keys, job.start + job.steps * keys, keys):
            of_keys, of_values = turn, f.passing.advance(turn)
            fetch_mask(g, job.head, job.row, key, terms)
            take_turn(group)
            start_scores(scores, q, tile)
            start_sums(sums, weights, f.passing.take(of_values))
            pass_turn(group)
            await_total(scores, 1)
            f.release(of_keys.stage)
            shrink = weigh(g, job, key, scores, terms, state)
            turn = f.passing.advance(of_values)
            tile = f.passing.take(turn)  # Its loop keeps the assembler from moving the next wait before the weights.
            await_total(sums, 0)
            f.release(of_values.stage)
            pack(weights, scores)
            for e in unroll(across):
                sums[e] *= by_row(shrink)

        start_sums(sums, weights, tile)
        await_total(sums, 0)
        f.release(turn.stage)
        return f.passing.advance(turn)

    @cuda.jit(device=True)
    def consume(g: Attending, flow: Flow, nothing: None, warp: int, group: int) -> None:
        index, own_turn, turn = first_job(flow), Turn(0, 0), Turn(0, 0)
        open_turns(group)
        while index < flow.jobs:
            job, sums, peaks, totals = f.job_at(g, flow, index, warp), zeros(Sums), zeros(Pairs), zeros(Pairs)
            mine, peaks[0] = f.own.take(own_turn) + group * PANEL * t.width, lowest
            words = words_of(g, job.head, job.row) if drops else zeros(_WORDS)
            turn = sweep(g, job, mine, turn, group, _State(sums, peaks, totals, words))

            rows, total, writes = my_rows(job.row), quad_sum(totals[0]), cuda.threadIdx.x % 4 == 0
            peak = peaks[0] * g.scale if scales_late else peaks[0]
            upper = finish(g, job.head, scalar(rows[0]), peak[0], total[0], writes)
            lower = finish(g, job.head, scalar(rows[1]), peak[1], total[1], writes)
            f.deposit(flow, job, mine, sums, by_row(join(upper, lower)))
            f.send(g, flow, job, mine, own_turn, group)
            index, own_turn = next_job(flow, index), f.own.advance(own_turn)
        close_turns(group, 0)

    return cuda.jit(lambda g, flow: f.run(g, flow, produce, consume, None))
