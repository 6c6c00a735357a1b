"""What Hopper's kernels of attention share: the jobs, the two rings, and the way out for sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import (
    ACCUMULATOR,
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    lane_sum,
    scalar,
    store,
    unroll,
    where,
    zeros,
)
from ...language.hopper import (
    WARPGROUP,
    await_stores,
    await_turn,
    claim_registers,
    commit_stores,
    publish,
    shed_registers,
    thread_afresh,
    warpgroup_barrier,
)
from ...language.tensor_cores import store_accumulator
from ...language.tuples import each
from ...skeletons.contraction.panel_kernels import line_of, load_panel, store_panel
from ...skeletons.contraction.pipeline_kernels import SQUARE
from ...skeletons.contraction.ring_kernels import Ring, Turn, open_rings, ring_of
from ...skeletons.contraction.stack_geometry import Stack
from ...tensor_map import PANEL
from .geometry import BLOCK, Attending, Band
from .score_kernels import (
    Head,
    Index,
    all_meet,
    by_row,
    head_at,
    key_head,
    met_by,
    my_rows,
    turned,
)
from .wgmma_geometry import ROWS, WARPS, Duet, Flow

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240  # Each starts with 168.


class Job(NamedTuple):
    band: Band
    head: Head  # Of the queries. For keys, the first of their group.
    first: int  # The block's first row.
    row: int  # The warp's.
    start: int  # Of the others that they meet.
    steps: int  # At least one, so that rows that meet none need no case of their own.


class Frame(NamedTuple):
    own: Ring
    passing: Ring
    job_at: Callable[[Attending, Flow, int, int], Job]
    fetch_own: Callable[..., Turn]
    fetch_passing: Callable[..., None]
    release: Callable[[int], None]  # A passing stage.
    is_edge: Callable[[Job, int], bool]  # Some pairs of the warp's rows and that tile do not meet.
    deposit: Callable[..., None]
    send: Callable[..., None]
    run: Callable[..., None]


@cuda.jit(device=True)
def first_job(flow: Flow) -> int:
    return cuda.blockIdx.x * flow.run


@cuda.jit(device=True)
def next_job(flow: Flow, index: int) -> int:
    return index + 1 + where((index + 1) & (flow.run - 1) == 0, (cuda.gridDim.x - 1) * flow.run, 0)


@cuda.jit(device=True)
def _note_doubt(flow: Flow, value: int, wanted: bool) -> None:
    thread = thread_afresh()
    store(flow.doubts + (cuda.blockIdx.x * WARPS + thread // WARP), fill(Index, value), wanted & (thread % WARP == 0))


def frame(t: Duet) -> Frame:
    own, passing, owns_keys = ring_of(t.dtype, t.own, 2), ring_of(t.dtype, t.passing, 2), t.result == "dk"
    panels, across, others, arrays = t.width // PANEL, t.width // BLOCK, t.others, t.own_arrays
    own_places, result_places = tuple(range(arrays)), tuple(range(1 + owns_keys))

    @cuda.jit(device=True)
    def job_at(g: Attending, flow: Flow, index: int, warp: int) -> Job:
        """A head's tiles are taken from its two ends in turn."""
        band, (number, place) = turned(g.band) if owns_keys else g.band, divmod(index, flow.tiles)
        first = where(place % 2 == 1, place // 2, flow.tiles.value - 1 - place // 2) * ROWS
        start, stop = met_by(band, first, ROWS)
        start = min(start, stop) // BLOCK * BLOCK
        head = head_at(g, number * g.group.value if owns_keys else number)
        return Job(band, head, first, first + warp * BLOCK, start, max((stop - start + others - 1) // others, 1))

    @cuda.jit(device=True)
    def fetch_array(stack: Stack, place: int, mine: Pointer, full: Pointer, head: Head, row: int) -> None:
        for panel in unroll(panels):
            load_panel(mine + (place * panels + panel) * SQUARE, full, stack, head, row, panel * PANEL)

    @cuda.jit(device=True)
    def send_array(stack: Stack, place: int, mine: Pointer, head: Head, row: int) -> None:
        for panel in unroll(panels):
            store_panel(mine + (place * panels + panel) * SQUARE, stack, head, row, panel * PANEL)

    @cuda.jit(device=True)
    def fetch_own(g: Attending, flow: Flow, job: Job, turn: Turn) -> Turn:
        (stage, full), head = own.claim(turn), key_head(g, job.head) if owns_keys else job.head
        for group in unroll(2):
            mine = stage + group * arrays * panels * SQUARE
            each(fetch_array, (flow.own, own_places), mine, full, head, job.first + group * PANEL)
        return own.advance(turn)

    @cuda.jit(device=True)
    def fetch_passing(tile: Pointer, full: Pointer, stack: Stack, head: Head, other: int) -> None:
        for panel in unroll(panels):
            load_panel(tile + panel * others * PANEL, full, stack, head, other, panel * PANEL)

    @cuda.jit(device=True)
    def release(stage: int) -> None:
        if cuda.threadIdx.x % WARPGROUP == 0:
            passing.release(stage)

    @cuda.jit(device=True)
    def is_edge(job: Job, other: int) -> bool:
        return not all_meet(job.band, job.row, BLOCK, other, other + others)

    @cuda.jit(device=True)
    def deposit(flow: Flow, job: Job, place: Pointer, sums: Registers, factors: Vector) -> None:
        """Put the sums, times their factors, in a warpgroup's own panels."""
        if flow.doubts:
            probe = zeros(ACCUMULATOR)
            for block in unroll(across):
                probe += sums[block] * 0.0
            probe = where(by_row(my_rows(job.row) < job.band.rows), probe, 0.0)
            _note_doubt(flow, 1, cuda.any_sync(FULL_MASK, scalar(lane_sum(probe) != 0.0)))
        thread = thread_afresh()
        for block in unroll(across):
            store_accumulator(line_of(place, thread, block), sums[block] * factors)

    @cuda.jit(device=True)
    def send(g: Attending, flow: Flow, job: Job, mine: Pointer, turn: Turn, group: int) -> None:
        """What is deposited. That ends the job."""
        publish()
        warpgroup_barrier(group + 1)
        if cuda.threadIdx.x % WARPGROUP == 0:
            head = key_head(g, job.head) if owns_keys else job.head
            each(send_array, (flow.results, result_places), mine, head, job.first + group * PANEL)
            commit_stores()
            await_stores()
            own.release(turn.stage)

    @cuda.jit(device=True)
    def run(
        g: Attending, flow: Flow, produce: Callable[..., None], consume: Callable[..., None], extra: object
    ) -> None:
        """A whole kernel."""
        warp = cuda.shfl_sync(FULL_MASK, cuda.threadIdx.x // WARP, 0)  # So that the assembler keeps it once for a warp.
        if cuda.threadIdx.x == 0:
            own.prepare()
            passing.prepare()
        open_rings()
        await_turn()
        if warp >= WARPS:
            shed_registers(_PRODUCER_REGISTERS)
            if cuda.threadIdx.x % WARPGROUP == 0:
                produce(g, flow, extra)
        else:
            claim_registers(_CONSUMER_REGISTERS)
            _note_doubt(flow, 0, bool(flow.doubts))
            consume(g, flow, extra, warp, warp // 4)
            cuda.syncwarp()  # If both branches end alike, the producer loses the warp's uniform registers, and spills.

    return Frame(own, passing, job_at, fetch_own, fetch_passing, release, is_edge, deposit, send, run)
