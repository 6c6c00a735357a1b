"""Attention and all its gradients, for heads that are one tile. Memory bounds both.

A block takes in turn some heads that share a mask, which it reads once. A warp has 16 queries.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from ...language import (
    ACCUMULATOR,
    FRAGMENT,
    WARP,
    Pointer,
    Registers,
    load_fragment_transposed,
    recast,
    registers,
    unroll,
    zeros,
)
from ...skeletons.contraction.fragments import BLOCK
from .geometry import Attending, Rows, Tiling
from .gradient_kernels import differentiator, keep, own_summaries, scaler, summary_finder
from .kernels import attender
from .product_kernels import products
from .repeat_kernels import Visit, repeater
from .score_kernels import Head, thread, turned
from .shelf_kernels import locator, putter
from .summary_kernels import Summary
from .sweep_kernels import Job, Turn, frame


def _fetcher(t: Tiling) -> Callable[[Attending, Visit], None]:
    f = frame(t)

    @cuda.jit(device=True)
    def fetch(g: Attending, visit: Visit) -> None:
        f.fetch_passing(visit.job, f.stage_at(0), 0, 0, g.k, visit.head, g.size)
        f.fetch_passing(visit.job, f.stage_at(0), 0, 1, g.v, visit.head, g.value_size)
        if visit.is_first:
            f.fetch_mask(g, f.stage_at(0), visit.head, 0, 0)

    return fetch


def attend(t: Tiling) -> Callable[..., None]:
    fetch, work = _fetcher(t), attender(t)

    @cuda.jit(device=True)
    def add(g: Attending, visit: Visit, sums: Registers, arrays: tuple[Rows]) -> None:
        fetch(g, visit)
        work(g, visit.job, visit.head, arrays[0])

    return repeater(t, add)


def gradients(t: Tiling) -> Callable[..., None]:
    """In five products. After `dq`, the weights and the scores' gradients turn round, and a warp has 16 keys."""
    f, fetch, summarise, scale = frame(t), _fetcher(t), summary_finder(t), scaler(t)
    Scores, Sums, (Words, Pairs) = (
        registers(ACCUMULATOR, 1, t.broad),
        registers(ACCUMULATOR, 1, t.across),
        own_summaries(t),
    )
    differentiate, accumulate = differentiator(t, t.broad), products(t, t.broad).accumulate
    Factors, at, put = registers(FRAGMENT, 1, t.broad), locator(t.factors), putter(t.factors, 1, t.broad)

    @cuda.jit(device=True)
    def shelf(which: int) -> Pointer:
        return recast(t.dtype, f.stage_at(1) + which * t.factors.nbytes)

    @cuda.jit(device=True)
    def turn_round(tile: Registers, which: int, key: int) -> None:
        lane = thread() % WARP
        for j in unroll(t.broad):
            place = at(shelf(which), lane // 16 * 8 + lane % 8, key + (lane & 8), j * BLOCK, 0)
            tile[0, j] = load_fragment_transposed(place)

    @cuda.jit(device=True)
    def emit(job: Job, head: Head, left: Registers, right: Pointer, factor: float, result: Rows, size: int) -> None:
        """A product leaves through the warp's rows of v, which nothing reads again."""
        sums, way = zeros(Sums), f.passing(Turn(f.stage_at(0), 0, job.row, True), 1)
        accumulate(sums, left, right, job.band, 0, 0)
        scale(sums, factor)
        f.write(job, sums, way, result, head, size if result.data else 0)
        cuda.syncwarp()

    @cuda.jit(device=True)
    def add(g: Attending, visit: Visit, dmask: Registers, arrays: tuple[Rows, ...]) -> None:
        (dy, dq, dk, dv), job, head, turn = arrays, visit.job, visit.head, Turn(f.stage_at(0), 0, 0, True)
        own, weights = Summary(zeros(Pairs), zeros(Pairs), zeros(Pairs), zeros(Words)), zeros(Scores)
        slopes = zeros(Scores)
        f.fetch_own(job, 0, g.q, head, g.size)
        f.fetch_own(job, 1, dy, head, g.value_size)
        fetch(g, visit)
        keep(own, 0, summarise(g, dy, head, job.row))
        f.settle()
        differentiate(g, job, turn, own, weights, slopes)
        for j in unroll(t.broad):
            dmask[0, j] += slopes[0, j]
        put(weights, shelf(0) + job.row * t.factors.pitch)
        put(slopes, shelf(1) + job.row * t.factors.pitch)
        cuda.syncthreads()

        queries, keys, by_key = Job(g.band, 0, 0, 0), Job(turned(g.band), 0, job.row, 0), zeros(Factors)
        emit(job, head, slopes, f.passing(turn, 0), g.scale, dq, g.size)
        turn_round(by_key, 1, job.row)
        emit(keys, head, by_key, f.own(queries, 0), g.scale, dk, g.size)
        turn_round(by_key, 0, job.row)
        emit(keys, head, by_key, f.own(queries, 1), 1.0, dv, g.value_size)

    return repeater(t, add)
