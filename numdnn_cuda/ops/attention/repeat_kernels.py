"""Blocks that own a tile of the mask, and take in turn some of the scores that repeat it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...language import (
    Pointer,
    Registers,
    registers,
    scalar,
    store,
    unroll,
    vector,
    zeros,
)
from ...language.tuples import digits_of
from ...skeletons.contraction.fragments import BLOCK
from .geometry import Attending, Repeats, Rows, Tiling
from .gradient_kernels import differentiator, keep, own_summaries
from .kernels import key_fetcher
from .score_kernels import Head, by_column, by_row, my_columns, my_rows, row_of
from .summary_kernels import Summary, summaries_at, summariser
from .sweep_kernels import Job, Turn, frame


class Visit(NamedTuple):
    """To a tile of the scores."""

    job: Job
    head: Head
    key: int
    is_first: bool


def repeater(t: Tiling, add: Callable[..., None]) -> Callable[..., None]:
    """`add(g, visit, sums, arrays)` adds the scores' gradients to the mask's."""
    f, Scores = frame(t), registers(vector(accumulator_dtype(t.dtype), 8), 1, t.broad)
    may_sum = bool(t.mask) and t.result == "dmask"

    @cuda.jit
    def kernel(g: Attending, r: Repeats, dmask: Rows, arrays: tuple[Rows, ...]) -> None:
        across, down, number, inner, outer, part = digits_of(cuda.blockIdx.x, r.kept)
        sums, mine = zeros(Scores), f.my_row()
        for repeat in range(part * r.run, min((part + 1) * r.run, r.terms)):
            more = digits_of(repeat, r.summed)
            first, head = (down + more[1]) * t.rows, Head(outer + more[4], inner + more[3], number + more[2])
            job, key = Job(g.band, first, first + mine, 0), (across + more[0]) * t.others
            add(g, Visit(job, head, key, repeat == part * r.run), sums, arrays)
            cuda.syncthreads()
        if may_sum and dmask.data:
            corner = row_of(dmask, Head(outer, inner, number), 0) + part * r.part
            rows = by_row(my_rows(down * t.rows + mine))
            for j in unroll(t.broad):
                columns = by_column(my_columns(across * t.others + j * BLOCK))
                for n in unroll(8):
                    row, column = scalar(rows[n]), scalar(columns[n])
                    place = corner + (row * dmask.row + column * dmask.column)
                    store(place, sums[0, j][n], (row < r.rows) & (column < r.columns))

    return kernel


def mask(t: Tiling) -> Callable[..., None]:
    """The mask's gradient alone, from the queries' summaries."""
    f, wide, fetch, (Words, Pairs) = frame(t), accumulator_dtype(t.dtype), key_fetcher(t), own_summaries(t)
    Scores, differentiate = registers(vector(wide, 8), 1, t.broad), differentiator(t, t.broad)
    of_rows = summariser(wide, t.drops).of_rows

    @cuda.jit(device=True)
    def add(g: Attending, visit: Visit, sums: Registers, arrays: tuple[Rows, Pointer]) -> None:
        (job, head, key, _), (dy, summaries), weights, slopes = visit, arrays, zeros(Scores), zeros(Scores)
        own = Summary(zeros(Pairs), zeros(Pairs), zeros(Pairs), zeros(Words))
        f.fetch_own(job, 0, g.q, head, g.size)
        f.fetch_own(job, 1, dy, head, g.value_size)
        fetch(g, job, head, 0, f.stage_at(0), key)
        if job.row < g.band.rows:
            keep(own, 0, of_rows(summaries_at(g, summaries, head, job.row)))
        f.settle()
        differentiate(g, job, Turn(f.stage_at(0), key, 0, True), own, weights, slopes)
        for j in unroll(t.broad):
            sums[0, j] += slopes[0, j]

    return repeater(t, add)
