"""Attention's gradients on Hopper. Each has one owner, which finds the weights again, so no sum is atomic.

For each tile of the others, a warpgroup multiplies its own rows by them twice, for the scores and for the weights'
gradients. From those it makes the left factors of its sums, while the other warpgroup has the tensor cores, which
bound both kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from ...language import (
    ACCUMULATOR,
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
from ...language.chaining import as_fragment, exp2
from ...language.hopper import Panels, await_total, load_bytes, multiplier, thread_afresh
from ...language.tensor_cores import load_accumulator
from ...skeletons.contraction.panel_kernels import line_of
from ...skeletons.contraction.ring_kernels import Turn
from ...tensor_map import PANEL
from .geometry import BLOCK, SUMMARY, Attending
from .score_kernels import (
    LOG2_E,
    Head,
    Index,
    by_column,
    by_row,
    in_band,
    in_row,
    is_kept,
    key_head,
    my_columns,
    my_rows,
    quad_sum,
    row_number,
    words_of,
)
from .wgmma_frame_kernels import Frame, Job, first_job, frame, next_job
from .wgmma_geometry import Duet, Flow
from .wgmma_mask_kernels import scorer

_ONE, _SUMMARY, _WORDS = vector("float32"), vector("float32", SUMMARY), vector("int32", 2)


class _Terms(NamedTuple):
    """For each score of a block: its query's summary, and its key's number."""

    peak: Vector
    logarithm: Vector
    delta: Vector
    word: Vector
    key: Vector


def _producer(t: Duet, f: Frame) -> Callable[..., None]:
    owns_keys, size, summary_bytes = t.result == "dk", t.others * t.width, t.summary_bytes

    @cuda.jit(device=True)
    def produce(g: Attending, flow: Flow, summaries: Pointer) -> None:
        index, own_turn, turn = first_job(flow), Turn(0, 0), Turn(0, 0)
        while index < flow.jobs:
            job = f.job_at(g, flow, index, 0)
            own_turn = f.fetch_own(g, flow, job, own_turn)
            for member in range(g.group.value if owns_keys else 1):
                head = _member(job.head, member) if owns_keys else key_head(g, job.head)
                first = summaries + row_number(g, head, 0) * SUMMARY
                for other in range(job.start, job.start + job.steps * t.others, t.others):
                    stage, full = f.passing.claim(turn)
                    f.fetch_passing(stage, full, flow.passing[0], head, other)
                    f.fetch_passing(stage + size, full, flow.passing[1], head, other)
                    if owns_keys:
                        load_bytes(stage + 2 * size, first + int64(other) * SUMMARY, summary_bytes, full)
                    turn = f.passing.advance(turn)
            index = next_job(flow, index)

    return produce


@cuda.jit(device=True)
def _member(first: Head, member: int) -> Head:
    return Head(first.outer, first.inner, first.number + member)


def _differentiator(t: Duet, f: Frame, terms_of: Callable[..., _Terms]) -> Callable[..., None]:
    """Makes the function that finds a tile's weights, after dropout, and its scores' gradients, as left factors."""
    blocks, dtype, drops, own_size, size = t.others // BLOCK, t.dtype, t.drops, PANEL * t.width, t.others * t.width
    Scores, start = registers(ACCUMULATOR, blocks), multiplier(Panels(), Panels(rows=t.others), 2 * t.width, adds=False)
    Mask, fetch_mask, score = scorer(t)

    @cuda.jit(device=True)
    def differentiate(
        g: Attending,
        head: Head,
        job: Job,
        other: int,
        mine: Pointer,
        stage: Pointer,
        source: Any,
        factors: tuple[Registers, Registers],
    ) -> None:
        weights, slopes, mask = zeros(Scores), zeros(Scores), zeros(Mask)
        fetch_mask(g, head, job.row, other, mask)
        start(weights, mine, stage)
        start(slopes, mine + own_size, stage + size)
        await_total(weights, 1)
        for j in unroll(blocks):
            terms, scores = terms_of(source, job, other, j), score(g, weights[j], mask, j)
            weights[j] = exp2((scores - terms.peak) * LOG2_E - terms.logarithm)
        await_total(slopes, 0)
        for j in unroll(blocks):
            terms = terms_of(source, job, other, j)
            kept = (
                where(is_kept(g, terms.word, terms.key), g.boost, zeros(ACCUMULATOR))
                if drops
                else fill(ACCUMULATOR, 1.0)
            )
            weights[j], slopes[j] = weights[j] * kept, weights[j] * (slopes[j] * kept - terms.delta)
        if f.is_edge(job, other):
            for j in unroll(blocks):
                meeting = in_band(job.band, job.row, other + j * BLOCK)
                weights[j], slopes[j] = where(meeting, weights[j], 0.0), where(meeting, slopes[j], 0.0)
        for j in unroll(blocks):
            factors[0][j], factors[1][j] = as_fragment(dtype, weights[j]), as_fragment(dtype, slopes[j])

    return differentiate


@cuda.jit(device=True)
def _own_terms(own: tuple[Vector, ...], job: Job, key: int, j: int) -> _Terms:
    return _Terms(
        by_row(own[0]), by_row(own[1]), by_row(own[2]), by_row(own[3]), by_column(my_columns(key + j * BLOCK))
    )


def queries(t: Duet) -> Callable[..., None]:
    """`dq = scale * dscores @ k`. It comes first, and leaves a summary of each query."""
    f, across, size, drops = frame(t), t.width // BLOCK, PANEL * t.width, t.drops
    Sums, Factors = registers(ACCUMULATOR, across), registers(FRAGMENT, t.others // BLOCK)
    produce, differentiate = _producer(t, f), _differentiator(t, f, _own_terms)
    start_sums = multiplier(None, Panels(transposed=True, rows=t.others), 2 * t.others)

    @cuda.jit(device=True)
    def summarise(g: Attending, head: Head, query: int, terms: Vector, word: Vector, summaries: Pointer) -> Vector:
        inside, row = query < g.band.rows, row_number(g, head, query)
        peak, logarithm = load(_ONE, g.stats + 2 * row, inside), load(_ONE, g.stats + 2 * row + 1, inside) * LOG2_E
        summary = join(peak, logarithm, quad_sum(lane_sum(terms)), zeros(_ONE))
        writes = inside & (cuda.threadIdx.x % 4 == 0)
        store(summaries + row * SUMMARY, summary, writes)
        if drops:
            store(recast("int32", summaries + row * SUMMARY + 3), word, writes)
        return summary

    @cuda.jit(device=True)
    def summaries_of(g: Attending, job: Job, dy: Pointer, y: Pointer, summaries: Pointer) -> tuple[Vector, ...]:
        terms, thread, rows = zeros(ACCUMULATOR), thread_afresh(), my_rows(job.row)
        for e in unroll(across):
            terms += load_accumulator(line_of(dy, thread, e)) * load_accumulator(line_of(y, thread, e))
        words = words_of(g, job.head, job.row) if drops else zeros(_WORDS)
        upper = summarise(g, job.head, scalar(rows[0]), in_row(terms, 0), words[0], summaries)
        lower = summarise(g, job.head, scalar(rows[1]), in_row(terms, 1), words[1], summaries)
        return join(upper[0], lower[0]), join(upper[1], lower[1]), join(upper[2], lower[2]), words

    @cuda.jit(device=True)
    def consume(g: Attending, flow: Flow, summaries: Pointer, warp: int, group: int) -> None:
        index, own_turn, turn = first_job(flow), Turn(0, 0), Turn(0, 0)
        while index < flow.jobs:
            job, dq, weights, slopes = f.job_at(g, flow, index, warp), zeros(Sums), zeros(Factors), zeros(Factors)
            mine = f.own.take(own_turn) + group * 3 * size
            own = summaries_of(g, job, mine + size, mine + 2 * size, summaries)
            for key in range(job.start, job.start + job.steps * t.others, t.others):
                stage = f.passing.take(turn)
                differentiate(g, job.head, job, key, mine, stage, own, (weights, slopes))
                start_sums(dq, slopes, stage)
                await_total(dq, 0)
                f.release(turn.stage)
                turn = f.passing.advance(turn)
            f.deposit(flow, job, mine, dq, g.scale)
            f.send(g, flow, job, mine, own_turn, group)
            index, own_turn = next_job(flow, index), f.own.advance(own_turn)

    return cuda.jit(lambda g, flow, summaries: f.run(g, flow, produce, consume, summaries))


@cuda.jit(device=True)
def _passing_terms(summaries: Pointer, job: Job, query: int, j: int) -> _Terms:
    first = summaries + (cuda.threadIdx.x % 4 * 2 + j * BLOCK) * SUMMARY
    near, far = first + SUMMARY, first + 8 * SUMMARY
    a, b, c, d = load(_SUMMARY, first), load(_SUMMARY, near), load(_SUMMARY, far), load(_SUMMARY, far + SUMMARY)
    return _Terms(
        by_column(join(a[0], b[0], c[0], d[0])),
        by_column(join(a[1], b[1], c[1], d[1])),
        by_column(join(a[2], b[2], c[2], d[2])),
        by_column(join(_word(first), _word(near), _word(far), _word(far + SUMMARY))),
        by_row(my_rows(job.row)),
    )


@cuda.jit(device=True)
def _word(summary: Pointer) -> Vector:
    return load(Index, recast("int32", summary + 3))


def keys(t: Duet) -> Callable[..., None]:
    """`dk = scale * dscores.T @ q` and `dv = weights.T @ dy`, with the queries of each head of a group passing."""
    f, own_size, size = frame(t), PANEL * t.width, t.others * t.width
    Sums, Factors = registers(ACCUMULATOR, t.width // BLOCK), registers(FRAGMENT, t.others // BLOCK)
    produce, differentiate = _producer(t, f), _differentiator(t, f, _passing_terms)
    start_sums = multiplier(None, Panels(transposed=True, rows=t.others), 2 * t.others)

    @cuda.jit(device=True)
    def consume(g: Attending, flow: Flow, summaries: Pointer, warp: int, group: int) -> None:
        index, own_turn, turn = first_job(flow), Turn(0, 0), Turn(0, 0)
        while index < flow.jobs:
            job, mine = f.job_at(g, flow, index, warp), f.own.take(own_turn) + group * 2 * own_size
            dk, dv, weights, slopes = zeros(Sums), zeros(Sums), zeros(Factors), zeros(Factors)
            for member in range(g.group.value):
                for query in range(job.start, job.start + job.steps * t.others, t.others):
                    head, stage = _member(job.head, member), f.passing.take(turn)
                    differentiate(
                        g, head, job, query, mine, stage, recast("float32", stage + 2 * size), (weights, slopes)
                    )
                    start_sums(dv, weights, stage + size)
                    start_sums(dk, slopes, stage)
                    await_total(dv, 1)
                    await_total(dk, 0)
                    f.release(turn.stage)
                    turn = f.passing.advance(turn)
            f.deposit(flow, job, mine, dk, g.scale)
            f.deposit(flow, job, mine + own_size, dv, 1.0)
            f.send(g, flow, job, mine, own_turn, group)
            index, own_turn = next_job(flow, index), f.own.advance(own_turn)

    return cuda.jit(lambda g, flow, summaries: f.run(g, flow, produce, consume, summaries))
