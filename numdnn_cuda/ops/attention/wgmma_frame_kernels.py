"""What the warps that multiply share in Hopper's attention: their part of a job, the mask, the band and the way out."""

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
    load_fragment,
    load_fragment_transposed,
    scalar,
    store,
    unroll,
    where,
    zeros,
)
from ...language.chaining import as_accumulator, fused
from ...language.hopper import meet_other, publish, signal_other, thread_afresh
from ...language.tensor_cores import store_accumulator
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.panel_kernels import line_of
from ...skeletons.contraction.ring_kernels import Ring, Turn
from ...tensor_map import PANEL
from .geometry import Attending, Band
from .score_kernels import Head, Index, all_meet, by_column, by_row, meets, met_by, my_columns, my_rows
from .wgmma_feed_kernels import feed_of, has_job
from .wgmma_geometry import WARPS, Crew, Flow

_SPAN = 2  # Blocks that share a test of whether they reach the band's edge.
_TURNS = 1  # The first of the barriers for them.


class Part(NamedTuple):
    """A warp's, of a job."""

    band: Band
    head: Head
    warp: int
    row: int
    mine: Pointer  # Its warpgroup's own panels.
    start: int  # Of the tiles that pass,
    stop: int
    begin: int  # and of those that the warpgroup meets.
    end: int


class Tile(NamedTuple):
    """One that has arrived."""

    other: int  # Its first row.
    turn: Turn
    stage: Pointer


class Frame(NamedTuple):
    passing: Ring
    following: Ring
    take: Callable[[int, Turn], Tile]
    release: Callable[..., None]  # Of a ring's `release`, and a Turn.
    skip: Callable[..., Turn]
    add_mask: Callable[..., None]
    is_edge: Callable[[Part, Tile], bool]  # Some pairs of the warp's rows and that tile do not meet.
    hide: Callable[..., None]
    deposit: Callable[..., None]
    take_turn: Callable[..., None]
    pass_turn: Callable[..., None]
    kernel: Callable[..., Callable[..., None]]  # Of `work(g, flow, part, turn)`, which gives the next turn.


@cuda.jit(device=True)
def _note_doubt(flow: Flow, value: int, wanted: bool) -> None:
    thread, warps = thread_afresh(), cuda.blockDim.x // WARP - WARPS
    store(flow.doubts + (cuda.blockIdx.x * warps + thread // WARP), fill(Index, value), wanted & (thread % WARP == 0))


def frame(t: Crew) -> Frame:
    own, passing, following, job_at, run = feed_of(t)
    blocks, across, owns_keys, is_followed = t.others // BLOCK, t.width // BLOCK, t.result == "dk", t.result == "y"
    spans, row_step = ceil_div(blocks, _SPAN), int(t.mask_has_rows)

    @cuda.jit(device=True)
    def take(other: int, turn: Turn) -> Tile:
        return Tile(other, turn, passing.take(turn))

    @cuda.jit(device=True)
    def release(give_back: Callable[[int], None], turn: Turn) -> None:
        cuda.syncwarp()
        if cuda.threadIdx.x % t.reader == 0:
            give_back(turn.stage)

    @cuda.jit(device=True)
    def skip(turn: Turn, start: int, stop: int) -> Turn:
        """Let some tiles pass."""
        for _ in range(start, stop, t.others):
            passing.take(turn)
            release(passing.release, turn)
            if is_followed:
                following.take(turn)
                release(following.release, turn)
            turn = passing.advance(turn)
        return turn

    @cuda.jit(device=True)
    def add_mask(g: Attending, part: Part, tile: Tile, scores: Registers) -> None:
        """Products become scores. Each lane points at a run of keys in one query's row."""
        lane, mask = thread_afresh() % WARP, tile.stage + t.mask_start
        for j in unroll(blocks):
            if owns_keys:
                query, panel = (lane // 16 * 8 + lane % 8) * row_step, part.warp // WARPS
                run = (part.warp % WARPS * 2 + lane // 8 % 2) ^ query % 8
                place = mask + ((panel * t.mask_rows + query) * PANEL + run * 8)
                terms = load_fragment_transposed(place + j * BLOCK * row_step * PANEL)
            else:
                query = (part.warp * BLOCK + lane % 16) * row_step
                run = (j % 4 * 2 + lane // 16) ^ query % 8
                terms = load_fragment(mask + (query * PANEL + run * 8) + j // 4 * t.mask_rows * PANEL)
            scores[j] = fused(scores[j], g.scale, as_accumulator(t.dtype, terms))

    @cuda.jit(device=True)
    def is_edge(part: Part, tile: Tile) -> bool:
        return not all_meet(part.band, part.row, BLOCK, tile.other, tile.other + t.others)

    @cuda.jit(device=True)
    def hide(part: Part, tile: Tile, scores: Registers, value: float) -> None:
        """Give it to the pairs that do not meet."""
        rows, columns = by_row(my_rows(part.row)), by_column(my_columns(tile.other))
        for span in unroll(spans):
            first = tile.other + span * _SPAN * BLOCK
            if not all_meet(part.band, part.row, BLOCK, first, first + _SPAN * BLOCK):
                for j in unroll(blocks):
                    if j // _SPAN == span:
                        scores[j] = where(meets(part.band, rows, columns + j * BLOCK), scores[j], value)

    @cuda.jit(device=True)
    def deposit(flow: Flow, part: Part, place: int, sums: Registers, factors: Vector) -> None:
        """Put the sums, times their factors, in the place of one of the own arrays."""
        if flow.doubts:
            probe = zeros(ACCUMULATOR)
            for block in unroll(across):
                probe += sums[block] * 0.0
            probe = where(by_row(my_rows(part.row) < part.band.rows), probe, 0.0)
            _note_doubt(flow, 1, cuda.any_sync(FULL_MASK, scalar(lane_sum(probe) != 0.0)))
        thread = thread_afresh()
        for block in unroll(across):
            store_accumulator(line_of(part.mine + place * t.own_size, thread, block), sums[block] * factors)

    @cuda.jit(device=True)
    def take_turn(warp: int) -> None:
        if t.takes_turns:
            meet_other(_TURNS + warp // WARPS)

    @cuda.jit(device=True)
    def pass_turn(warp: int) -> None:
        if t.takes_turns:
            signal_other(_TURNS + (warp // WARPS + 1) % t.groups)

    @cuda.jit(device=True)
    def part_of(g: Attending, flow: Flow, number: int, warp: int, turn: Turn) -> Part:
        (band, head, first, start, stop), group = job_at(g, flow.order, number), warp // WARPS
        low, high = (start, stop) if t.takes_turns else met_by(band, first + group * PANEL, PANEL)
        begin = start + where(low < high, (low - start) // t.others * t.others, 0)
        end = begin + max(high - begin + t.others - 1, 0) // t.others * t.others
        mine = own.take(turn) + group * t.own_arrays * t.own_size
        return Part(band, head, warp, first + warp * BLOCK, mine, start, stop, begin, end)

    def kernel(work: Callable[..., Turn]) -> Callable[..., None]:
        @cuda.jit(device=True)
        def consume(g: Attending, flow: Flow, warp: int) -> None:
            number, own_turn, turn = 0, Turn(0, 0), Turn(0, 0)
            _note_doubt(flow, 0, bool(flow.doubts))
            if warp // WARPS == t.groups - 1:
                pass_turn(warp)
            while has_job(flow.order, number):
                turn = work(g, flow, part_of(g, flow, number, warp, own_turn), turn)
                publish()
                release(own.release, own_turn)
                number, own_turn = number + 1, own.advance(own_turn)
            if warp // WARPS == 0:
                take_turn(warp)

        return cuda.jit(lambda g, flow: run(g, flow, consume))

    return Frame(
        passing, following, take, release, skip, add_mask, is_edge, hide, deposit, take_turn, pass_turn, kernel
    )
