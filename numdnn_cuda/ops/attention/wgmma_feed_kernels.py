"""Hopper's attention as a whole block: its jobs, and the three threads that keep its rings going."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int32

from ...language import FULL_MASK, WARP, Pointer, unroll, where
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    await_turn,
    claim_registers,
    commit_stores,
    load_bytes,
    shed_registers,
)
from ...language.memory import prefetch
from ...language.tuples import each
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.panel_kernels import load_panel, store_panel
from ...skeletons.contraction.ring_kernels import Ring, Turn, open_rings, ring_of
from ...skeletons.contraction.stack_geometry import Stack
from ...tensor_map import PANEL
from .geometry import Attending, Band
from .score_kernels import Head, head_at, key_head, met_by, row_number, turned
from .summary_kernels import summaries_at
from .wgmma_geometry import WARPS, Crew, Flow, Order

_STATS_IN_A_LINE = 16


class Job(NamedTuple):
    band: Band
    head: Head  # Of the queries. For keys, the first of their group.
    first: int  # The block's first row.
    start: int  # Of the others that its rows meet.
    stop: int


class Feed(NamedTuple):
    own: Ring
    passing: Ring
    following: Ring
    job_at: Callable[[Attending, Order, int], Job]
    run: Callable[..., None]


@cuda.jit(device=True)
def index_of(order: Order, number: int) -> int:
    """Of one of the block's jobs, among all."""
    block, blocks = cuda.blockIdx.x, cuda.gridDim.x
    paired = (number // 2 * blocks + block) * 2 + number % 2
    return where(order.is_paired, paired, number * blocks + where(number % 2 == 0, block, blocks - 1 - block))


@cuda.jit(device=True)
def has_job(order: Order, number: int) -> bool:
    return index_of(order, number) < order.jobs


def _finder(t: Crew) -> Callable[..., Job]:
    owns_keys = t.result == "dk"

    @cuda.jit(device=True)
    def job_at(g: Attending, order: Order, number: int) -> Job:
        slow, fast = divmod(index_of(order, number), order.radix)
        from_the_ends = where(fast % 2 == 0, fast // 2, order.tiles - 1 - fast // 2)
        head, rank = where(order.is_sorted, fast, slow), where(order.is_sorted, slow, from_the_ends)
        band, first = (turned(g.band), rank * t.rows) if owns_keys else (g.band, (order.tiles - 1 - rank) * t.rows)
        start, stop = met_by(band, first, t.rows)
        return Job(band, head_at(g, head * g.group.value if owns_keys else head), first, start // BLOCK * BLOCK, stop)

    return job_at


def _porter(t: Crew, own: Ring, job_at: Callable[..., Job]) -> Callable[..., None]:
    owns_keys = t.result == "dk"
    reach = t.rows * (t.result == "dq")  # Of the statistics, which the warps read for themselves.
    own_places, result_places = tuple(range(t.own_arrays)), tuple(range(1 + owns_keys))

    @cuda.jit(device=True)
    def move(stack: Stack, place: int, stage: Pointer, full: Pointer, head: Head, first: int, is_out: bool) -> None:
        for group in unroll(t.groups):
            for panel in unroll(t.panels):
                square = stage + ((group * t.own_arrays + place) * t.own_size + panel * PANEL * PANEL)
                if is_out:
                    store_panel(square, stack, head, first + group * PANEL, panel * PANEL)
                else:
                    load_panel(square, full, stack, head, first + group * PANEL, panel * PANEL)

    @cuda.jit(device=True)
    def carry(g: Attending, flow: Flow) -> None:
        """A stage comes back with a job's results. They are sent, and it gets the own rows of a later job."""
        number, turn = 0, Turn(0, 0)
        while has_job(flow.order, max(number - t.own_stages, 0)):
            stage, full = own.claim(turn)
            if number >= t.own_stages:
                job = job_at(g, flow.order, number - t.own_stages)
                head = key_head(g, job.head) if owns_keys else job.head
                each(move, (flow.results, result_places), stage, full, head, job.first, True)
                commit_stores()
                await_stores()
            if has_job(flow.order, number):
                job = job_at(g, flow.order, number)
                head = key_head(g, job.head) if owns_keys else job.head
                each(move, (flow.own, own_places), stage, full, head, job.first, False)
                for row in range(job.first, job.first + reach, _STATS_IN_A_LINE):
                    prefetch(g.stats + 2 * row_number(g, head, row), row < g.band.rows)
            number, turn = number + 1, own.advance(turn)

    return carry


def _feeder(t: Crew, ring: Ring, job_at: Callable[..., Job], follows: bool) -> Callable[..., None]:
    owns_keys, has_both, has_mask = t.result == "dk", t.result != "y", t.has_mask and not follows
    row_step = int(t.mask_has_rows)

    @cuda.jit(device=True)
    def fetch(stack: Stack, tile: Pointer, full: Pointer, head: Head, other: int) -> None:
        for panel in unroll(t.panels):
            load_panel(tile + panel * t.others * PANEL, full, stack, head, other, panel * PANEL)

    @cuda.jit(device=True)
    def fill(g: Attending, flow: Flow, job: Job, head: Head, other: int, turn: Turn) -> None:
        (stage, full), theirs = ring.claim(turn), head if owns_keys else key_head(g, head)
        fetch(flow.passing[1] if follows else flow.passing[0], stage, full, theirs, other)
        if has_both:
            fetch(flow.passing[1], stage + t.tile_size, full, theirs, other)
        if has_mask:
            query, key = (other, job.first) if owns_keys else (job.first, other)
            for panel in unroll(t.mask_panels):
                place = stage + (t.mask_start + panel * t.mask_rows * PANEL)
                load_panel(
                    place, full, flow.passing[2], head, query * row_step, int32(g.mask.column) * (key + panel * PANEL)
                )
        if owns_keys:
            load_bytes(stage + t.summary_start, summaries_at(g, flow.summaries, head, other), t.summary_bytes, full)

    @cuda.jit(device=True)
    def feed(g: Attending, flow: Flow) -> None:
        number, turn = 0, Turn(0, 0)
        while has_job(flow.order, number):
            job = job_at(g, flow.order, number)
            for member in range(g.group.value if owns_keys else 1):
                for other in range(job.start, job.stop, t.others):
                    fill(g, flow, job, Head(job.head.outer, job.head.inner, job.head.number + member), other, turn)
                    turn = ring.advance(turn)
            number += 1

    return feed


def feed_of(t: Crew) -> Feed:
    own, passing, following = (
        ring_of(t.dtype, s, t.groups * WARPGROUP // t.reader) for s in (t.own, t.passing, t.following)
    )
    job_at, is_followed, (few, many) = _finder(t), t.result == "y", t.registers
    carry, feed = _porter(t, own, job_at), _feeder(t, passing, job_at, False)
    follow = _feeder(t, following, job_at, True)

    @cuda.jit(device=True)
    def run(g: Attending, flow: Flow, consume: Callable[..., None]) -> None:
        warp = cuda.shfl_sync(FULL_MASK, cuda.threadIdx.x // WARP, 0)  # So that the assembler keeps it once for a warp.
        if cuda.threadIdx.x == 0:
            own.prepare()
            passing.prepare()
            if is_followed:
                following.prepare()
        open_rings()
        await_turn()
        if warp >= t.groups * WARPS:
            shed_registers(few)
            if cuda.threadIdx.x % WARP == 0:
                if warp % WARPS == 1:
                    carry(g, flow)
                elif warp % WARPS == 2:
                    feed(g, flow)
                elif is_followed and warp % WARPS == 3:
                    follow(g, flow)
        else:
            claim_registers(many)
            consume(g, flow, warp)
            cuda.syncwarp()  # If both branches end alike, the producer loses the warp's uniform registers, and spills.

    return Feed(own, passing, following, job_at, run)
