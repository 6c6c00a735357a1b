"""Attention on Hopper.

A block stays resident, and takes 64 queries of a head at a time for each of its warpgroups. A warpgroup starts two
products, the next tile's scores and the last tile's weighted values, and finds the next weights while the tensor cores
work. Those bound it, and for heads of up to 64 the softmax does.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from ...language import ACCUMULATOR, FRAGMENT, Registers, registers, unroll, zeros
from ...language.chaining import as_fragment
from ...language.hopper import Panels, await_total, multiplier
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.ring_kernels import Turn
from .geometry import Attending
from .score_kernels import by_row
from .wgmma_frame_kernels import Part, frame
from .wgmma_geometry import Crew, Flow
from .wgmma_softmax_kernels import State, softmax_of


def attend(t: Crew) -> Callable[..., None]:
    f, blocks, across = frame(t), t.others // BLOCK, t.width // BLOCK
    Scores, Weights, Sums = registers(ACCUMULATOR, blocks), registers(FRAGMENT, blocks), registers(ACCUMULATOR, across)
    start_scores = multiplier(Panels(), Panels(rows=t.others), 2 * t.width, adds=False)
    start_sums = multiplier(None, Panels(transposed=True, rows=t.others), 2 * t.others)
    softmax = softmax_of(t, f)

    @cuda.jit(device=True)
    def shrink(sums: Registers, state: State) -> None:
        if state.has_moved:
            for e in unroll(across):
                sums[e] *= by_row(state.shrink)

    @cuda.jit(device=True)
    def pack(weights: Registers, scores: Registers) -> None:
        for j in unroll(blocks):
            weights[j] = as_fragment(t.dtype, scores[j])

    @cuda.jit(device=True)
    def overlapped(g: Attending, part: Part, turn: Turn, sums: Registers, state: State) -> tuple[Turn, State]:
        scores, weights, keys = zeros(Scores), zeros(Weights), f.take(part.begin, turn)
        f.take_turn(part.warp)
        start_scores(scores, part.mine, keys.stage)
        f.pass_turn(part.warp)
        await_total(scores, 0)
        state = softmax.weigh(g, part, keys, scores, state)
        pack(weights, scores)
        values = f.following.take(turn)

        for key in range(part.begin + t.others, part.end, t.others):
            keys = f.take(key, f.passing.advance(turn))
            f.take_turn(part.warp)
            start_scores(scores, part.mine, keys.stage)
            start_sums(sums, weights, values)
            f.pass_turn(part.warp)
            await_total(scores, 1)
            state = softmax.weigh(g, part, keys, scores, state)
            values = f.following.take(keys.turn)  # Its loop keeps the assembler from moving the next wait up.
            await_total(sums, 0)
            f.release(f.following.release, turn)
            shrink(sums, state)
            pack(weights, scores)
            turn = keys.turn

        start_sums(sums, weights, values)
        await_total(sums, 0)
        f.release(f.following.release, turn)
        return f.passing.advance(turn), state

    @cuda.jit(device=True)
    def serial(g: Attending, part: Part, turn: Turn, sums: Registers, state: State) -> tuple[Turn, State]:
        """Where there are warpgroups enough to keep the tensor cores busy, and few registers for each."""
        for key in range(part.begin, part.end, t.others):
            scores, weights, keys = zeros(Scores), zeros(Weights), f.take(key, turn)
            start_scores(scores, part.mine, keys.stage)
            await_total(scores, 0)
            state = softmax.weigh(g, part, keys, scores, state)
            shrink(sums, state)
            pack(weights, scores)
            start_sums(sums, weights, f.following.take(turn))
            await_total(sums, 0)
            f.release(f.following.release, turn)
            turn = f.passing.advance(turn)
        return turn, state

    sweep = overlapped if t.overlaps else serial

    @cuda.jit(device=True)
    def work(g: Attending, flow: Flow, part: Part, turn: Turn) -> Turn:
        sums, state, turn = zeros(Sums), softmax.begin(g, part), f.skip(turn, part.start, part.begin)
        if part.begin < part.end:
            turn, state = sweep(g, part, turn, sums, state)
        f.deposit(flow, part, 0, sums, softmax.end(g, part, state))
        return f.skip(turn, part.end, part.stop)

    return f.kernel(work)
