"""Depthwise convolution with a small square filter, and both its gradients, in either memory order.

A thread keeps one vector of channels, and with it their filters, in registers, and works through
patches. Up to 3×3 memory bounds the speed; larger filters are bound by multiply-adds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import (
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    load,
    registers,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.vectors import rounded
from ...skeletons.blocking import ceil_div
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import Factors, hook
from ...skeletons.moments.geometry import Parts
from ...skeletons.moments.kernels import Sums, column_merger, with_value
from ...skeletons.sweep.geometry import Sweep
from ...skeletons.sweep.kernels import share_of
from ...skeletons.window.geometry import Patch, Patches, Plane
from ...skeletons.window.kernels import Spot, fetcher, locator, mover, putter, walker, writer

LANE_BITS = 5


@cuda.jit(device=True)
def filters_of_block(sweep: Sweep, lanes: int) -> tuple[int, int]:
    """The block's first channel, and how many it has."""
    first = (divmod(cuda.blockIdx.x, sweep.columns)[1] << sweep.shift) * lanes
    return first, min(lanes << sweep.shift, sweep.vectors * lanes - first)


def convolve(
    dtype: str, patch: Patch, threads: int, formula: str, scaled: bool, adds: bool, gathers: bool
) -> Callable[..., None]:
    """The forward pass, or with a transposed patch the input gradient. If it `gathers`, each block leaves moments."""
    wide, size, lanes = accumulator_dtype(dtype), patch.size, patch.lanes
    V, One = vector(wide, lanes), vector(wide)
    Taps, Outputs = registers(V, size, size), registers(V, patch.rows, patch.columns)
    pitch = (WARP + 1) * lanes  # Of a tap in shared memory; the padding spreads taps over the banks.
    rounds = ceil_div((1 if patch.unit_pixels else WARP * lanes) * size * size, threads)
    Held = registers(One, rounds)
    end, put_plainly = hook(dtype, lanes, lanes * (2 if patch.paired else 1), formula, scaled), putter(patch)

    @cuda.jit(device=True)
    def load_taps(taps: Registers, weight: Pointer, steps: tuple[int, int, int], g: Patches) -> None:
        """A filter's taps are adjacent and a vector's channels are not, so the block transposes them together."""
        channel_step, row_step, column_step = steps
        first, channels = filters_of_block(g.sweep, lanes)
        count = channels * (size * size)
        held = zeros(Held)
        for k in unroll(rounds):
            element = k * threads + cuda.threadIdx.x
            channel, tap = element // (size * size), element % (size * size)
            source = weight + ((first + channel) * channel_step + tap // size * row_step + tap % size * column_step)
            held[k] = load(One, source, element < count)
        shared = cuda.shared.array(0, wide)
        for k in unroll(rounds):
            element = k * threads + cuda.threadIdx.x
            if element < count:
                store(shared + element % (size * size) * pitch + element // (size * size), held[k])
        cuda.syncthreads()
        mine = shared + (cuda.threadIdx.x & ((1 << g.sweep.shift) - 1)) * lanes
        for r in unroll(size):
            for s in unroll(size):
                taps[r, s] = load(V, mine + (r * size + s) * pitch)

    @cuda.jit(device=True)
    def meet(state: tuple[Registers, Registers], pixel: Vector, p: int, q: int, r: int, s: int) -> None:
        outputs, taps = state
        outputs[p, q] += pixel * taps[r, s]

    @cuda.jit(device=True)
    def put(target: tuple[Pointer, Factors, Epilogue], spot: Spot, sums: Vector) -> None:
        y, factors, epilogue = target
        value = end.affine(sums, factors) if scaled else sums
        if adds:
            end.finish(y, spot.image + (spot.line + spot.along), value, epilogue, spot.inside)
        else:
            put_plainly(y, spot, end.activate(value, epilogue))

    locate, walk, write = locator(patch), walker(patch, fetcher(patch, V), meet), writer(patch, put)
    moved, report = mover(patch), column_merger(lanes, threads)

    @cuda.jit(device=True)
    def with_patch(mine: Sums, plane: Plane, corner: Spot, outputs: Registers) -> Sums:
        pivot = where(mine.count > 0.0, mine.pivot, rounded(dtype, outputs[0, 0]))
        mine = Sums(pivot, mine.count, mine.sum, mine.squares)
        for p in unroll(patch.rows):
            for q in unroll(patch.columns):
                if moved(corner, plane, p, q).inside:
                    mine = with_value(mine, rounded(dtype, outputs[p, q]))
        return mine

    @cuda.jit
    def kernel(
        x: Pointer, weight: Pointer, steps: Any, y: Pointer, g: Patches, epilogue: Epilogue, parts: Parts
    ) -> None:
        share, taps, outputs = share_of(g.sweep, threads, lanes), zeros(Taps), zeros(Outputs)
        factors = end.factors(epilogue, share.channel)
        load_taps(taps, weight, steps, g)
        mine = Sums(zeros(V), zeros(One), zeros(V), zeros(V))
        for item in range(share.first, share.end, share.step):
            source, target = locate(g, item, share.channel)
            for p in unroll(patch.rows):
                for q in unroll(patch.columns):
                    outputs[p, q] = zeros(V) if scaled else factors.bias
            walk(x, g.source, source, (outputs, taps))
            write((y, factors, epilogue), g.target, target, outputs)
            if gathers:
                mine = with_patch(mine, g.target, target, outputs)
        if gathers:
            first, channels = filters_of_block(g.sweep, lanes)
            report(mine, share, g.sweep.shift, parts, first, channels)

    return kernel


def correlate(dtype: str, patch: Patch, threads: int, ragged: bool) -> Callable[..., None]:
    """The weight gradient. Each block writes its own `(channels, size, size)` sums, to be added later.

    If patches overhang the output they are `ragged`, and must skip what is outside: a slope of zero
    would not cancel a NaN.
    """
    wide, size, lanes = accumulator_dtype(dtype), patch.size, patch.lanes
    V = vector(wide, lanes)
    Taps, Outputs = registers(V, size, size), registers(V, patch.rows, patch.columns)
    One, taps, fetch, moved = vector(wide), size * size, fetcher(patch, V), mover(patch)

    @cuda.jit(device=True)
    def meet(state: Any, pixel: Vector, p: int, q: int, r: int, s: int) -> None:
        slopes, sums, rows, columns = state
        if not ragged or (p < rows) & (q < columns):
            sums[r, s] += pixel * slopes[p, q]

    @cuda.jit(device=True)
    def write_sums(part: Pointer, sums: Registers, sweep: Sweep) -> None:
        """The warps add theirs in turn in shared memory, which then has the result's own layout."""
        lane, staged = cuda.threadIdx.x % WARP, cuda.shared.array(0, wide)
        for bit in range(sweep.shift, LANE_BITS):  # Outermost, so that the taps' shuffles overlap.
            for tap in unroll(taps):
                sums[tap // size, tap % size] += cuda.shfl_xor_sync(FULL_MASK, sums[tap // size, tap % size], 1 << bit)
        for warp in range(threads // WARP):
            if cuda.threadIdx.x // WARP == warp and lane >> sweep.shift == 0:
                for index in unroll(lanes * taps):
                    place = staged + lane * (lanes * taps) + index
                    mine = sums[index % taps // size, index % size][index // taps]
                    store(place, where(warp > 0, load(One, place), 0.0) + mine)
            cuda.syncthreads()
        first, count = filters_of_block(sweep, lanes)
        for element in range(cuda.threadIdx.x, count * taps, threads):
            store(part + int64(first) * taps + element, load(One, staged + element))

    locate, walk = locator(patch), walker(patch, fetch, meet)

    @cuda.jit
    def kernel(x: Pointer, dy: Pointer, parts: Pointer, g: Patches) -> None:
        share, sums, slopes = share_of(g.sweep, threads, lanes), zeros(Taps), zeros(Outputs)
        for item in range(share.first, share.end, share.step):
            source, target = locate(g, item, share.channel)
            rows, columns = g.target.height - target.row, g.target.width - target.column
            for p in unroll(patch.rows):
                for q in unroll(patch.columns):
                    slopes[p, q] = fetch(dy, moved(target, g.target, p, q))
            walk(x, g.source, source, (slopes, sums, rows, columns))
        write_sums(parts + int64(share.part) * (g.sweep.vectors * lanes * taps), sums, g.sweep)

    return kernel
