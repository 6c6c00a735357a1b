"""Attention's gradients on Hopper. Each has one owner, which finds the weights again, so no sum is atomic.

For each tile of the others, a warpgroup multiplies its own rows by them twice, for the scores and for the weights'
gradients. From those it makes the left factors of its sums, while another warpgroup has the tensor cores, which bound
both kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import (
    ACCUMULATOR,
    FRAGMENT,
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    lane_sum,
    maximum,
    recast,
    registers,
    scalar,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import as_fragment, exp2, fused
from ...language.hopper import Panels, await_total, multiplier, thread_afresh
from ...language.tensor_cores import load_accumulator
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.panel_kernels import line_of
from ...skeletons.contraction.ring_kernels import Turn
from .dropout_kernels import is_kept, kept_across, words_of_keys
from .geometry import SUMMARY, Attending
from .score_kernels import LOG2_E, by_column, by_row, in_row, my_rows
from .summary_kernels import Summary, spread, summariser
from .wgmma_frame_kernels import Frame, Part, Tile, frame
from .wgmma_geometry import Crew, Flow

_ONE = vector("float32")


def _differentiator(t: Crew, f: Frame) -> tuple[Callable[..., Any], ...]:
    """Makes `has_peaks`, and the functions that turn a tile's products into weights, and into the scores' gradients.

    `own` is the Summary of a thread's queries, or else dropout's words for its keys. A weight that is dropped only
    changes its sign at first, since that work hides behind the exponentials. The boost is left to the end of the sums.
    """
    blocks, owns_keys, of_columns = t.others // BLOCK, t.result == "dk", summariser("float32", t.drops, True).of_columns

    @cuda.jit(device=True)
    def passing_summary(tile: Tile, j: int) -> Summary:
        return of_columns(recast("float32", tile.stage + t.summary_start) + j * BLOCK * SUMMARY)

    @cuda.jit(device=True)
    def summary(own: Any, tile: Tile, j: int) -> Summary:
        return spread(passing_summary(tile, j), by_column) if owns_keys else spread(own, by_row)

    @cuda.jit(device=True)
    def stays(g: Attending, own: Any, tile: Tile, j: int) -> Vector:
        if owns_keys:
            return is_kept(g, summary(own, tile, j).word, by_row(own))
        return kept_across(g, own.word, tile.other + j * BLOCK)

    @cuda.jit(device=True)
    def has_peaks(part: Part, tile: Tile, own: Any) -> bool:
        """Few queries have one. Of those that pass, each quad looks at a block."""
        if owns_keys:
            j = min(thread_afresh() % WARP // 4, blocks - 1)
            peaks = where(tile.other + j * BLOCK < part.band.others, passing_summary(tile, j).peak, 0.0)
        else:
            peaks = own.peak
        return cuda.any_sync(FULL_MASK, scalar(lane_sum(abs(peaks)) != 0.0))

    @cuda.jit(device=True)
    def weigh(g: Attending, part: Part, tile: Tile, own: Any, is_peaked: bool, weights: Registers) -> None:
        rate = fill(_ONE, 1 if t.has_mask else g.scale) * LOG2_E
        if t.has_mask:
            f.add_mask(g, part, tile, weights)
        if is_peaked:
            rate = fill(_ONE, LOG2_E)
            for j in unroll(blocks):
                scores = weights[j] if t.has_mask else fused(weights[j], g.scale, 0.0)
                weights[j] = scores - summary(own, tile, j).peak
        for j in unroll(blocks):
            weights[j] = exp2(fused(weights[j], rate, -summary(own, tile, j).offset))
            if t.drops:
                weights[j] = where(stays(g, own, tile, j), weights[j], -weights[j])
        if f.is_edge(part, tile):
            f.hide(part, tile, weights, 0.0)

    @cuda.jit(device=True)
    def slope(g: Attending, part: Part, tile: Tile, own: Any, weights: Registers, slopes: Registers) -> None:
        for j in unroll(blocks):
            delta = summary(own, tile, j).delta
            if t.drops:
                slopes[j] = maximum(weights[j], 0.0) * slopes[j] - abs(weights[j]) * (delta * g.share)
            else:
                slopes[j] = weights[j] * (slopes[j] - delta)
        if owns_keys and f.is_edge(part, tile):  # Past the last query lie another head's summaries.
            f.hide(part, tile, slopes, 0.0)

    return has_peaks, weigh, slope


def _sweeper(t: Crew, f: Frame) -> Callable[..., Turn]:
    """Makes the function that adds a head's others to the sums of dq, or of dk and dv."""
    (has_peaks, weigh, slope), owns_keys = _differentiator(t, f), t.result == "dk"
    blocks, ahead = t.others // BLOCK, int(owns_keys)  # The product for dv starts before the slopes are awaited.
    Scores, Factors = registers(ACCUMULATOR, blocks), registers(FRAGMENT, blocks)
    start_scores = multiplier(Panels(), Panels(rows=t.others), 2 * t.width, adds=False)
    start_sums = multiplier(None, Panels(transposed=True, rows=t.others), 2 * t.others)

    @cuda.jit(device=True)
    def await_sums(sums: Registers, dv: Any) -> None:
        if owns_keys:
            await_total(dv, 1)
        await_total(sums, 0)

    @cuda.jit(device=True)
    def sweep(g: Attending, part: Part, turn: Turn, own: Any, sums: Registers, dv: Any) -> Turn:
        kept, dscores = zeros(Factors), zeros(Factors)
        last = turn = f.skip(turn, part.start, part.begin)
        for other in range(part.begin, part.end, t.others):
            tile, weights, slopes = f.take(other, turn), zeros(Scores), zeros(Scores)
            start_scores(weights, part.mine, tile.stage)
            start_scores(slopes, part.mine + t.own_size, tile.stage + t.tile_size)
            is_peaked = has_peaks(part, tile, own)
            await_total(weights, 1)
            if t.overlaps and other > part.begin:
                f.release(f.passing.release, last)
            f.take_turn(part.warp)
            weigh(g, part, tile, own, is_peaked, weights)
            f.pass_turn(part.warp)
            if owns_keys:
                for j in unroll(blocks):
                    kept[j] = as_fragment(t.dtype, maximum(weights[j], 0.0) if t.drops else weights[j])
                start_sums(dv, kept, tile.stage + t.tile_size)
            await_total(slopes, ahead)
            slope(g, part, tile, own, weights, slopes)
            for j in unroll(blocks):
                dscores[j] = as_fragment(t.dtype, slopes[j])
            start_sums(sums, dscores, tile.stage)
            if not t.overlaps:
                await_sums(sums, dv)
                f.release(f.passing.release, turn)
            last, turn = turn, f.passing.advance(turn)
        if t.overlaps:
            await_sums(sums, dv)
            if part.begin < part.end:
                f.release(f.passing.release, last)
        return f.skip(turn, part.end, part.stop)

    return sweep


def queries(t: Crew) -> Callable[..., None]:
    """`dq = scale * dscores @ k`. It comes first, and leaves a summary of each query."""
    f, across, summaries = frame(t), t.width // BLOCK, summariser("float32", t.drops, True)
    Sums, sweep = registers(ACCUMULATOR, across), _sweeper(t, f)

    @cuda.jit(device=True)
    def deltas(dy: Pointer, y: Pointer) -> Vector:
        terms, thread = zeros(ACCUMULATOR), thread_afresh()
        for e in unroll(across):
            terms += load_accumulator(line_of(dy, thread, e)) * load_accumulator(line_of(y, thread, e))
        return join(lane_sum(in_row(terms, 0)), lane_sum(in_row(terms, 1)))

    @cuda.jit(device=True)
    def work(g: Attending, flow: Flow, part: Part, turn: Turn) -> Turn:
        dq, dy = zeros(Sums), part.mine + t.own_size
        own = summaries.find(g, part.head, part.row, deltas(dy, dy + t.own_size))
        summaries.write(g, flow.summaries, part.head, part.row, own, True)
        turn = sweep(g, part, turn, own, dq, None)
        f.deposit(flow, part, 0, dq, g.scale * g.boost)
        return turn

    return f.kernel(work)


def keys(t: Crew) -> Callable[..., None]:
    """`dk = scale * dscores.T @ q` and `dv = weights.T @ dy`, with the queries of each head of a group passing."""
    f = frame(t)
    Sums, sweep = registers(ACCUMULATOR, t.width // BLOCK), _sweeper(t, f)

    @cuda.jit(device=True)
    def work(g: Attending, flow: Flow, part: Part, turn: Turn) -> Turn:
        dk, dv, words = zeros(Sums), zeros(Sums), words_of_keys(my_rows(part.row))
        for _ in range(g.group.value):
            turn = sweep(g, part, turn, words, dk, dv)
        f.deposit(flow, part, 0, dk, g.scale * g.boost)
        f.deposit(flow, part, 1, dv, g.boost)
        return turn

    return f.kernel(work)
