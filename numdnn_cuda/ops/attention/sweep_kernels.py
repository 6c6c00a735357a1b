"""How a block of attention takes the others past its own rows: the next tile is fetched while one is worked on.

Tiles outside the band are skipped. A warp takes a tile whole if it meets more than half of it, and otherwise only the
blocks that it meets. So a short length, or a diagonal, costs little.

On the band's edge the tensor cores have weights of 0 for pairs that do not meet, which would spread a NaN. A block
whose sums are not finite works again, *carefully*, and leaves those pairs out, as the portable tier always does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...arguments import Divisor
from ...language import (
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    lane_sum,
    load,
    recast,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import afresh, fused
from ...language.memory import await_copies, commit_copies
from ...skeletons.contraction.fragments import BLOCK
from .geometry import LINE, Attending, Band, Rows, Tiling
from .product_kernels import products
from .score_kernels import HIDDEN, Head, Index, all_meet, head_at, met_by, row_of, thread, turned
from .shelf_kernels import fetcher, writer

_await_all = await_copies(0)


class Job(NamedTuple):
    """What a block and a warp own."""

    band: Band
    first: int  # The block's first row.
    row: int  # The warp's.
    column: int  # Of the result.


class Turn(NamedTuple):
    """A part of a tile."""

    stage: Pointer
    other: int  # Its first row, among all the others,
    offset: int  # and in the tile.
    is_edge: bool  # Some of its pairs do not meet.


class Frame(NamedTuple):
    """`which` is 0 for q or k, and 1 for v or dy."""

    job_of: Callable[..., tuple[Head, Job]]
    my_row: Callable[[], int]
    stage_at: Callable[[int], Pointer]
    own: Callable[..., Pointer]  # Of (job, which): the warp's rows.
    passing: Callable[..., Pointer]  # Of (turn, which).
    fetch_own: Callable[..., None]
    fetch_passing: Callable[..., None]
    fetch_mask: Callable[..., None]
    settle: Callable[[], None]
    score: Callable[..., Vector]
    check: Callable[..., None]
    write: Callable[..., None]


@functools.cache
def frame(t: Tiling) -> Frame:
    dtype, wide, is_async, has_mask = t.dtype, accumulator_dtype(t.dtype), t.arithmetic != "portable", bool(t.mask)
    rows, tall, across, slices, pitch = t.rows, t.tall, t.across, t.slices, t.own.pitch
    is_watched = t.is_banded and not t.is_careful
    own_bytes, passing_bytes, owns_keys = t.own.nbytes, t.passing.nbytes, t.result == "dk"
    mask_dtype, is_boolean, mask_pitch = t.masks.dtype, t.mask == "uint8", t.masks.pitch * t.mask_has_rows
    copy_own, copy_passing, copy_mask = (fetcher(shelf, t.threads, is_async) for shelf in (t.own, t.passing, t.masks))
    store_sums, One, Pair, Block = writer(t.own, tall, across), vector(wide), vector(wide, 2), vector(wide, 8)

    @cuda.jit(device=True)
    def my_row() -> int:
        """The warp's first, in the block. The shuffle lets the assembler keep one copy for the warp."""
        return cuda.shfl_sync(FULL_MASK, thread() // WARP, 0) * (tall * BLOCK)

    @cuda.jit(device=True)
    def job_of(g: Attending, tiles: Divisor, block: int) -> tuple[Head, Job]:
        """With its head, or the first of its group. Under a causal band, the longest jobs come first."""
        (number, tile), column = divmod(block // slices, tiles), block % slices * across * BLOCK
        if owns_keys:
            return head_at(g, number * g.group.value), Job(turned(g.band), tile * rows, tile * rows + my_row(), column)
        first = (tiles.value - 1 - tile) * rows
        return head_at(g, number), Job(g.band, first, first + my_row(), column)

    @cuda.jit(device=True)
    def stage_at(number: int) -> Pointer:
        return cuda.shared.array(0, "uint8") + (t.first_stage + number * t.stage_bytes)

    @cuda.jit(device=True)
    def shelf(which: int) -> Pointer:
        return recast(dtype, cuda.shared.array(0, "uint8") + (LINE + which * own_bytes))

    @cuda.jit(device=True)
    def own(job: Job, which: int) -> Pointer:
        return shelf(which) + (job.row - job.first) * pitch

    @cuda.jit(device=True)
    def passing(turn: Turn, which: int) -> Pointer:
        return recast(dtype, turn.stage + which * passing_bytes) + turn.offset * pitch

    @cuda.jit(device=True)
    def fetch_own(job: Job, which: int, array: Rows, head: Head, size: int) -> None:
        copy_own(shelf(which), row_of(array, head, job.first), array.row, job.band.rows - job.first, size)

    @cuda.jit(device=True)
    def fetch_passing(job: Job, stage: Pointer, other: int, which: int, array: Rows, head: Head, size: int) -> None:
        tile = recast(dtype, stage + which * passing_bytes)
        copy_passing(tile, row_of(array, head, other), array.row, job.band.others - other, size)

    @cuda.jit(device=True)
    def fetch_mask(g: Attending, stage: Pointer, head: Head, query: int, key: int) -> None:
        if has_mask:
            tile = recast(mask_dtype, stage + 2 * passing_bytes)
            copy_mask(
                tile,
                row_of(g.mask, head, query) + key * g.mask.column,
                g.mask.row,
                g.band.rows - query,
                g.band.others - key,
            )

    @cuda.jit(device=True)
    def settle() -> None:
        """Wait until all that the block has fetched is there, and it has done with what it had before."""
        if is_async:
            commit_copies()
            _await_all()
        cuda.syncthreads()

    @cuda.jit(device=True)
    def score(g: Attending, job: Job, turn: Turn, dots: Vector, i: int, j: int) -> Vector:
        """Of one block."""
        if not has_mask:
            return fused(dots, g.scale, 0.0)
        row = job.row - job.first + i * BLOCK + thread() % WARP // 4
        other = turn.offset + j * BLOCK + thread() % 4 * 2
        tile = recast(mask_dtype, turn.stage + 2 * passing_bytes)
        if owns_keys:
            near, far = tile + (other * mask_pitch + row), tile + ((other + 8) * mask_pitch + row)
            terms = join(down(near), down(near + 8), down(far), down(far + 8))
        else:
            upper, lower = tile + (row * mask_pitch + other), tile + ((row + 8) * mask_pitch + other)
            terms = join(load(Pair, upper), load(Pair, lower), load(Pair, upper + 8), load(Pair, lower + 8))
        return fused(dots, g.scale, where(terms == 0.0, HIDDEN, zeros(Block)) if is_boolean else terms)

    @cuda.jit(device=True)
    def down(place: Pointer) -> Vector:
        return join(load(One, place), load(One, place + mask_pitch))

    @cuda.jit(device=True)
    def check(sums: Registers) -> None:
        """In a band, raise the block's alarm if a sum is not finite."""
        if is_watched:
            probe = zeros(Block)
            for i in unroll(tall):
                for e in unroll(across):
                    probe += sums[i, e] * 0.0
            if scalar(lane_sum(probe) != 0.0):
                store(cuda.shared.array(0, "int32"), fill(Index, 1))

    @cuda.jit(device=True)
    def write(job: Job, sums: Registers, way: Pointer, array: Rows, head: Head, size: int) -> None:
        """By `way` of some rows in shared memory, as many as the warp's own."""
        corner = row_of(array, head, job.row) + job.column
        store_sums(sums, way, corner, array.row, job.band.rows - job.row, size - job.column)

    return Frame(
        job_of, my_row, stage_at, own, passing, fetch_own, fetch_passing, fetch_mask, settle, score, check, write
    )


@functools.cache
def accumulator(t: Tiling, blocks: int) -> Callable[..., None]:
    """Makes `accumulate(job, turn, sums, weights, which)`, which adds the block's columns of a passing tile."""
    add, passing = products(t, blocks).accumulate, frame(t).passing

    @cuda.jit(device=True)
    def accumulate(job: Job, turn: Turn, sums: Registers, weights: Registers, which: int) -> None:
        add(sums, weights, passing(turn, which) + job.column, job.band, job.row, turn.other)

    return accumulate


def guarded(t: Tiling, worker: Callable[[Tiling], Any]) -> Callable[..., None]:
    """`worker(t)` makes `work(g, job, head, arrays)`, which checks a block's sums and writes them."""
    job_of, work, work_carefully = frame(t).job_of, worker(t), worker(t.careful)
    is_banded, columns = t.is_banded, t.across * BLOCK

    @cuda.jit(device=True)
    def guard(g: Attending, tiles: Divisor, arrays: Any) -> None:
        (head, job), alarm = job_of(g, tiles, afresh(cuda.blockIdx.x)), cuda.shared.array(0, "int32")
        if is_banded and thread() == 0:
            store(alarm, zeros(Index))
        work(g, job, head, arrays)
        if is_banded:
            cuda.syncthreads()
            if scalar(load(Index, alarm)) != 0:
                head, job = job_of(g, tiles, afresh(cuda.blockIdx.x))
                for column in range(job.column, job.column + columns, BLOCK):
                    work_carefully(g, Job(job.band, job.first, job.row, column), head, arrays)
                    cuda.syncthreads()

    return guard


def sweeper(t: Tiling, fetch: Any, stepper: Callable[[int], Any]) -> Callable[..., None]:
    """`fetch(g, job, head, state, stage, other)` starts a tile on its way.

    `stepper(blocks)` makes `step(g, job, state, turn)`, which works on so many blocks of it.
    """
    f, whole, part, is_broad = frame(t), stepper(t.broad), stepper(1), t.broad > 1
    rows, others, mine = t.rows, t.others, t.tall * BLOCK

    @cuda.jit(device=True)
    def once(g: Attending, job: Job, head: Head, state: Any) -> None:
        """The one tile is already on its way."""
        f.settle()
        whole(g, job, state, Turn(f.stage_at(0), 0, 0, True))
        cuda.syncwarp()

    @cuda.jit(device=True)
    def sweep(g: Attending, job: Job, head: Head, state: Any) -> None:
        (start, stop), (low, high) = met_by(job.band, job.first, rows), met_by(job.band, job.row, mine)
        if g.span:
            start, stop = head.outer * g.span, min((head.outer + 1) * g.span, stop)
        start, low, full = start // BLOCK * BLOCK, low // BLOCK * BLOCK, 0
        if start < stop:
            fetch(g, job, head, state, f.stage_at(full), start)
        for other in range(start, stop, others):
            f.settle()
            if other + others < stop:
                fetch(g, job, head, state, f.stage_at(1 - full), other + others)
            begin, end = max(low, other), min(high, other + others)
            is_edge = not all_meet(job.band, job.row, mine, other, other + others)
            if is_broad and end - begin > others // 2:
                whole(g, job, state, Turn(f.stage_at(full), other, 0, is_edge))
            else:
                for block in range(begin, end, BLOCK):
                    part(g, job, state, Turn(f.stage_at(full), block, block - other, True))
            full = 1 - full
        f.settle()

    return once if t.is_whole else sweep
