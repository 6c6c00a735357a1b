"""Layer and RMS normalisation, in both directions. Memory bounds the speed.

A team of threads holds a row in registers, `chunks` vectors each, so that it is read once ("whole").
A longer row is cut into pieces: one kernel sums those ("reduce"), and a later one maps them ("map").
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from numdnn.backend import accumulator_dtype

from ...language import (
    Pointer,
    Registers,
    Vector,
    convert,
    join,
    lane_sum,
    load,
    registers,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import afresh
from ...language.memory import ahead, prefetch
from ...language.tuples import each
from ...skeletons.normalisation.geometry import Runs
from ...skeletons.normalisation.kernels import inverse_deviation, rescuer
from ...skeletons.sweep.geometry import LARGEST_TEAM
from ...skeletons.sweep.team_kernels import team_reducer
from ..elementwise.geometry import Ending, Finish
from ..elementwise.sequel_kernels import Spot, ender
from .geometry import Gradients, Rows


@cuda.jit(device=True)
def _pinned(pointer: Pointer) -> Pointer:
    """The same address. LLVM would otherwise hold one for each vector of a row, outside the loop."""
    return ahead(pointer, 0)


def _locator(lanes: int, team: int, chunks: int, threads: int) -> Callable[..., tuple[int, int, int, int]]:
    teams, reach = threads // team, team * chunks * lanes

    @cuda.jit(device=True)
    def locate(block: int, g: Rows) -> tuple[int, int, int, int]:
        """The thread's row, piece and first column, and how many of the piece's columns lie from there on."""
        rank, piece = divmod(block, g.pieces)
        column = int64(piece) * reach + cuda.threadIdx.x % team * lanes
        return rank * teams + cuda.threadIdx.x // team, piece, column, int32(min(g.length - column, reach))

    return locate


@cuda.jit(device=True)
def _spot(k: int, gap: int, row: int, column: int, left: int) -> Spot:
    """Of a thread's vector `k`."""
    return Spot(row, int32(column) + k * gap if k * gap < left else 0, k * gap < left)


def forward(
    dtype: str, lanes: int, team: int, chunks: int, threads: int, phase: str, how: Finish | None
) -> Callable[..., None]:
    """A block that fills its multiprocessor prefetches for its successor there, which is `wave` rows on."""
    is_alone = team == LARGEST_TEAM
    wide, gap, is_whole = accumulator_dtype(dtype), team * lanes, phase == "whole"
    V, One, locate = vector(wide, lanes), vector(wide), _locator(lanes, team, chunks, threads)
    Row, team_sum, pair_sum = registers(V, chunks), team_reducer(wide, team), team_reducer(wide, team, lanes=2)
    rescued, end, is_chained = rescuer(dtype, 1), ender(how), how is not None
    recentres = dtype == wide  # Thousands of equal halves add up exactly, and their kernels have no register to spare.

    @cuda.jit(device=True)
    def recentre(deviations: Registers, squares: Vector, g: Rows) -> tuple[Vector, Vector]:
        """Take out the mean's rounding error, which a nearly constant row would magnify.

        Returns it, and the mean square from before.
        """
        total = zeros(V)
        for k in unroll(chunks):
            total += deviations[k]
        sums = pair_sum(join(where(bool(g.mean), lane_sum(total), 0.0), lane_sum(squares)))
        drift = sums[0] / g.length
        for k in unroll(chunks):
            deviations[k] -= drift
        return drift, sums[1] * g.share

    @cuda.jit
    def kernel(
        x: Pointer, weight: Pointer, bias: Pointer, y: Pointer, g: Rows, eps: float, wave: int, ending: Ending
    ) -> None:
        row, _, column, left = locate(cuda.blockIdx.x if is_whole else cuda.gridDim.x - 1 - cuda.blockIdx.x, g)
        left, start, values = left if row < g.height else 0, row * g.length + column, zeros(Row)
        for k in unroll(chunks):
            values[k] = load(V, x + start + k * gap, k * gap < left)
        if is_alone:
            for k in unroll(chunks):
                prefetch(x + (start + wave * g.length) + k * gap, (wave < g.height - row) & (k * gap < left))
        if is_whole:
            mean, total, squares = zeros(One), zeros(V), zeros(V)
            if g.mean:
                for k in unroll(chunks):
                    total += values[k]
                mean = team_sum(lane_sum(total)) / g.length
            for k in unroll(chunks):
                values[k] = where(k * gap < left, values[k] - mean, 0.0)
                squares += values[k] * values[k]
            if recentres:
                drift, mean_square = recentre(values, squares, g)
                mean, rstd = mean + drift, inverse_deviation(mean_square, drift, eps)
            else:
                mean_square = team_sum(lane_sum(squares)) * g.share
                rstd = 1.0 / math.sqrt(mean_square + eps)
            whole_row = Runs(int64(1), g.length, int32(g.length), convert("float64", g.share))
            rstd = rescued(mean_square, rstd, mean, x + min(row, g.height - 1) * g.length, whole_row, eps)[1]
            leads = (column == 0) & (left > 0)
            store(g.mean + row, mean, leads & bool(g.mean))
            store(g.rstd + row, rstd, leads)
        else:
            mean, rstd = load(One, g.mean + row, (left > 0) & bool(g.mean)), load(One, g.rstd + row, left > 0)
            for k in unroll(chunks):
                values[k] -= mean
        absent = where(bool(weight), zeros(One), 1.0)
        for k in unroll(chunks):
            real = k * gap < left
            gain = load(V, weight + column + k * gap, real & bool(weight)) + absent
            shift = load(V, bias + column + k * gap, real & bool(bias))
            if is_chained:
                at = _spot(k, gap, row, column, left)
                end.finish(at, values[k] * rstd * gain + shift, end.fetch(at, ending), ending)
            else:
                store(y + start + k * gap, values[k] * rstd * gain + shift, real)

    return kernel


def backward(
    dtype: str, lanes: int, team: int, chunks: int, threads: int, phase: str, how: Finish | None
) -> Callable[..., None]:
    """A team takes many rows, and keeps its columns' sums for the parameters' gradients in registers.

    It prefetches the next row while it reduces this one. `sums` has, for each piece and row, the pair of
    averages through which `dx` depends on the statistics; by the map, the pieces have been added up.
    """
    wide, gap = accumulator_dtype(dtype), team * lanes
    V, One, Pair = vector(wide, lanes), vector(wide), vector(wide, 2)
    Row = registers(V, chunks)
    locate, team_sum = _locator(lanes, team, chunks, threads), team_reducer(wide, team, lanes=2)
    end, is_chained, has_sum, turns = ender(how), how is not None, bool(how and how.has_sum), tuple(range(chunks))
    is_reduce, is_map = phase == "reduce", phase == "map"

    @cuda.jit(device=True)
    def report(target: Pointer, sums: Registers, column: int, left: int, g: Rows) -> None:
        """The block's first team adds the sums of all."""
        start = divmod(cuda.blockIdx.x, g.pieces)[0] * g.length + column
        mine = cuda.shared.array(0, wide) + cuda.threadIdx.x * lanes
        cuda.syncthreads()
        for k in unroll(chunks):
            store(mine + k * threads * lanes, sums[k])
        cuda.syncthreads()
        if cuda.threadIdx.x < team:
            for other in range(gap, threads * lanes, gap):
                for k in unroll(chunks):
                    sums[k] += load(V, mine + (k * threads * lanes + other))
            for k in unroll(chunks):
                store(target + start + k * gap, sums[k], k * gap < left)

    @cuda.jit(device=True)
    def pass_on(k: int, at: Spot, held: Any, dx: Registers, totals: Registers, ending: Ending) -> None:
        totals[k] += end.finish(at, dx[k], held, ending)

    @cuda.jit
    def kernel(
        dy: Pointer, x: Pointer, weight: Pointer, sums: Pointer, out: Gradients, g: Rows, ending: Ending
    ) -> None:
        _, piece, column, left = locate(cuda.blockIdx.x, g)
        slopes, units, dweight, dbias, totals = zeros(Row), zeros(Row), zeros(Row), zeros(Row), zeros(Row)
        absent = where(bool(weight), zeros(One), 1.0)
        for top in range(divmod(cuda.blockIdx.x, g.pieces)[0] * (threads // team), g.height, out.stride):
            row = top + cuda.threadIdx.x // team
            start, real, continues = row * g.length + column, row < g.height, out.stride < g.height - row
            mean, rstd = load(One, g.mean + row, real & bool(g.mean)), load(One, g.rstd + row, real)
            dys, xs = _pinned(dy + start), _pinned(x + start)
            for k in unroll(chunks):
                slopes[k] = load(V, dys + k * gap, real & (k * gap < left))
                units[k] = load(V, xs + k * gap, real & (k * gap < left))
            if is_chained:
                spots = each(_spot, (turns,), gap, row, afresh(int32(column)), left if real else 0)
                held = each(end.fetch, (spots,), ending)
                for k in unroll(chunks):
                    end.warn(ending, _spot(k, gap, row + out.stride, afresh(int32(column)), left if continues else 0))
            dys, xs = _pinned(dys + out.stride * g.length), _pinned(xs + out.stride * g.length)
            for k in unroll(chunks):
                prefetch(dys + k * gap, continues & (k * gap < left))
                prefetch(xs + k * gap, continues & (k * gap < left))
            for k in unroll(chunks):
                units[k] = (units[k] - mean) * rstd
                dweight[k] += slopes[k] * units[k]
                dbias[k] += slopes[k]
            plain, weighted, gains = zeros(One), zeros(One), _pinned(weight + column)
            for k in unroll(chunks):
                slopes[k] *= load(V, gains + k * gap, (k * gap < left) & bool(weight)) + absent
                plain, weighted = plain + lane_sum(slopes[k]), weighted + lane_sum(slopes[k] * units[k])
            if is_map:
                averages = load(Pair, sums + int64(row) * 2, real)
            else:
                averages = team_sum(join(where(bool(g.mean), plain, 0.0), weighted)) * g.share
            if is_reduce:
                store(sums + (int64(piece) * g.height + row) * 2, averages, real & (cuda.threadIdx.x % team == 0))
                continue
            for k in unroll(chunks):
                slopes[k] = (slopes[k] - averages[0] - units[k] * averages[1]) * rstd
            if is_chained:
                each(pass_on, (turns, spots, held), slopes, totals, ending)
            else:
                target = _pinned(out.dx + start)
                for k in unroll(chunks):
                    store(target + k * gap, slopes[k], real & (k * gap < left) & bool(out.dx))
        if is_reduce:
            return
        if out.dweights:
            report(out.dweights, dweight, column, left, g)
        if out.dbiases:
            report(out.dbiases, dbias, column, left, g)
        if has_sum:
            report(ending.parts, totals, column, left, g)

    return kernel
