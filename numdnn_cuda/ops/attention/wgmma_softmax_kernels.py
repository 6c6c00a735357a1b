"""The running softmax of Hopper's attention.

A query's weights are measured from a *base*, which follows its largest score only when that is well ahead. So most
tiles need no exchange among threads, and leave the sums as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import (
    FULL_MASK,
    Registers,
    Vector,
    fill,
    join,
    lane_max,
    lane_sum,
    maximum,
    scalar,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import exp2, fused
from ...skeletons.contraction.fragments import BLOCK
from .dropout_kernels import kept_across, words_of
from .geometry import Attending
from .score_kernels import HIDDEN, HUGE, LOG2_E, by_row, in_row, my_rows, quad_max, quad_sum, running_softmax
from .wgmma_frame_kernels import Frame, Part, Tile
from .wgmma_geometry import Crew

_ONE, _PAIR, _WORDS = vector("float32"), vector("float32", 2), vector("int32", 2)
_LEAD = 8.0  # A weight may reach 2 to this power, which float16 holds.


class State(NamedTuple):
    """Of a thread's two queries."""

    peak: Vector  # Among its own columns.
    base: Vector
    total: Vector
    words: Vector  # Dropout's.
    has_moved: bool  # In the last tile, for any of the warp's queries,
    shrink: Vector  # and what the sums must then be multiplied by.


class Softmax(NamedTuple):
    begin: Callable[[Attending, Part], State]
    weigh: Callable[[Attending, Part, Tile, Registers, State], State]  # A tile's products become weights.
    end: Callable[[Attending, Part, State], Vector]  # It saves the statistics, and gives the sums' last factors.


def softmax_of(t: Crew, f: Frame) -> Softmax:
    blocks, (lowest, _, finish) = t.others // BLOCK, running_softmax("float32", 1)

    @cuda.jit(device=True)
    def begin(g: Attending, part: Part) -> State:
        words = words_of(g, part.head, part.row) if t.drops else zeros(_WORDS)
        return State(fill(_PAIR, lowest), fill(_PAIR, lowest), zeros(_PAIR), words, False, zeros(_PAIR))

    @cuda.jit(device=True)
    def score(g: Attending, part: Part, tile: Tile, scores: Registers) -> None:
        """It gives the tile back."""
        if t.has_mask:
            f.add_mask(g, part, tile, scores)
        elif not t.scales_late:
            for j in unroll(blocks):
                scores[j] = fused(scores[j], g.scale, 0.0)
        f.release(f.passing.release, tile.turn)
        if f.is_edge(part, tile):
            f.hide(part, tile, scores, HIDDEN)

    @cuda.jit(device=True)
    def weigh(g: Attending, part: Part, tile: Tile, scores: Registers, state: State) -> State:
        (peak, base, total, words, _, shrink), rate = state, fill(_ONE, g.scale if t.scales_late else 1) * LOG2_E
        score(g, part, tile, scores)
        for j in unroll(blocks):
            peak = maximum(peak, join(lane_max(in_row(scores[j], 0)), lane_max(in_row(scores[j], 1))))
        offset = base * rate
        is_off = ((peak - base) * rate > _LEAD) | (abs(offset) > HUGE)
        moves = cuda.any_sync(FULL_MASK, scalar(is_off[0] | is_off[1]))
        if moves:
            peak = quad_max(peak)
            shrink, base, offset = exp2((base - peak) * rate), peak, zeros(_PAIR)
            total *= shrink
            for j in unroll(blocks):
                scores[j] -= by_row(base)
        for j in unroll(blocks):
            scores[j] = exp2(fused(scores[j], rate, by_row(-offset)))
            total += join(lane_sum(in_row(scores[j], 0)), lane_sum(in_row(scores[j], 1)))
            if t.drops:
                scores[j] = where(kept_across(g, words, tile.other + j * BLOCK), scores[j], 0.0)
        return State(peak, base, total, words, moves, shrink)

    @cuda.jit(device=True)
    def end(g: Attending, part: Part, state: State) -> Vector:
        peak, total, scale = quad_max(state.peak), quad_sum(state.total), fill(_ONE, g.scale if t.scales_late else 1)
        rows, lead, writes = my_rows(part.row), (peak - state.base) * scale, cuda.threadIdx.x % 4 == 0
        upper = finish(g, part.head, scalar(rows[0]), peak[0] * scale, lead[0], total[0], writes)
        lower = finish(g, part.head, scalar(rows[1]), peak[1] * scale, lead[1], total[1], writes)
        return by_row(join(upper, lower))

    return Softmax(begin, weigh, end)
