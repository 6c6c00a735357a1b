"""Softmax, log-softmax and their gradients. Memory bounds the speed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from numdnn.backend import ITEMSIZES, accumulator_dtype

from ...language import (
    Pointer,
    Vector,
    fill,
    lane_max,
    lane_sum,
    load,
    maximum,
    registers,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.elementary import rough_log
from ...language.memory import prefetch
from ...skeletons.reduction.kernels import skeleton, visitor
from ...skeletons.sweep.geometry import LARGEST_TEAM, Items
from ...skeletons.sweep.kernels import add
from ...skeletons.sweep.team_kernels import team_reducer

_SECTOR = 32  # Bytes that the second-level cache fetches at a time.


@cuda.jit(device=True)
def _gradient(dy: Vector, y: Vector, total: Vector, is_log: bool) -> Vector:
    return dy - math.exp(y) * total if is_log else y * (dy - total)


def rows(dtype: str, lanes: int, team: int, chunks: int, threads: int, backward: bool) -> Callable[..., None]:
    """A team of threads holds a whole row in registers, `chunks` vectors each, so that it is read once.

    A block that fills its multiprocessor prefetches for its successor there, which is `wave` rows on.
    """
    wide, is_alone, sector = accumulator_dtype(dtype), team == LARGEST_TEAM, _SECTOR // ITEMSIZES[dtype]
    V, One = vector(wide, lanes), vector(wide)
    Row, team_sum, team_max = registers(V, chunks), team_reducer(wide, team, add), team_reducer(wide, team, maximum)

    @cuda.jit(device=True)
    def locate(count: int, length: int) -> tuple[int, int]:
        """The thread's first element, and how many of its row lie from there on."""
        row = int64(cuda.blockIdx.x) * (threads // team) + cuda.threadIdx.x // team
        column = cuda.threadIdx.x % team * lanes
        return row * length + column, length - column if row < count else 0

    @cuda.jit
    def forward(x: Pointer, y: Pointer, count: int, length: int, is_log: bool, wave: int) -> None:
        (start, left), values, largest, total = locate(count, length), zeros(Row), fill(One, -math.inf), zeros(One)
        for k in unroll(chunks):
            real = k * team * lanes < left
            values[k] = where(real, load(V, x + start + k * team * lanes, real), -math.inf)
        if is_alone:
            for column in range(cuda.threadIdx.x * sector, length, team * sector):
                prefetch(x + (int64(cuda.blockIdx.x + wave) * length + column), cuda.blockIdx.x + wave < count)
        for k in unroll(chunks):
            largest = maximum(largest, lane_max(values[k]))
        peak = team_max(largest)
        for k in unroll(chunks):
            values[k] -= peak
        if is_log:
            for k in unroll(chunks):
                total += lane_sum(math.exp(values[k]))
        else:
            for k in unroll(chunks):
                values[k] = math.exp(values[k])
                total += lane_sum(values[k])
        norm = team_sum(total)
        factor, shift = where(is_log, 1.0, 1.0 / norm), where(is_log, rough_log(norm), 0.0)
        for k in unroll(chunks):
            store(y + start + k * team * lanes, values[k] * factor - shift, k * team * lanes < left)

    @cuda.jit
    def gradient(dy: Pointer, y: Pointer, dx: Pointer, count: int, length: int, is_log: bool) -> None:
        (start, left), slopes, values, total = locate(count, length), zeros(Row), zeros(Row), zeros(V)
        for k in unroll(chunks):
            offset, real = start + k * team * lanes, k * team * lanes < left
            slopes[k], values[k] = load(V, dy + offset, real), load(V, y + offset, real)
        for k in unroll(chunks):
            total += slopes[k] * where(is_log, 1.0, values[k])
        norm = team_sum(lane_sum(total))
        for k in unroll(chunks):
            if k * team * lanes < left:
                store(dx + start + k * team * lanes, _gradient(slopes[k], values[k], norm, is_log))

    return gradient if backward else forward


def passes(dtype: str, lanes: int, across: bool, threads: int, backward: bool) -> Callable[..., None]:
    """For rows too long for registers, and for columns (`across`): a block passes over its part again and again."""
    parts = skeleton(dtype, lanes, across, threads)

    @cuda.jit(device=True)
    def add_power(state: Any, offset: int, x: Vector, v: Vector, w: Vector) -> Any:
        return state[0] + math.exp(x - state[1]), state[1]

    @cuda.jit(device=True)
    def put(state: Any, offset: int, x: Vector, v: Vector, w: Vector) -> Any:
        y, peak, inverse, shift, is_log = state
        store(y + offset, x - peak - shift if is_log else math.exp(x - peak) * inverse)
        return state

    find_peak = visitor(parts, 1, cuda.jit(lambda peak, offset, x, v, w: maximum(peak, x), device=True))
    sum_powers, write = visitor(parts, 1, add_power, backwards=True), visitor(parts, 1, put)

    @cuda.jit
    def forward(x: Pointer, y: Pointer, items: Items, is_log: bool) -> None:
        share, arrays = parts.share(items), (x, x, x)
        peak = parts.largest(find_peak(items, share, arrays, fill(parts.V, -math.inf)), items)
        norm = parts.total(sum_powers(items, share, arrays, (zeros(parts.V), peak))[0], items)
        write(items, share, arrays, (y, peak, 1.0 / norm, rough_log(norm), is_log))

    @cuda.jit(device=True)
    def add_product(state: Any, offset: int, dy: Vector, y: Vector, w: Vector) -> Any:
        return state[0] + dy * where(state[1], 1.0, y), state[1]

    @cuda.jit(device=True)
    def put_gradient(state: Any, offset: int, dy: Vector, y: Vector, w: Vector) -> Any:
        dx, total, is_log = state
        store(dx + offset, _gradient(dy, y, total, is_log))
        return state

    sum_products, write_gradient = visitor(parts, 2, add_product), visitor(parts, 2, put_gradient, backwards=True)

    @cuda.jit
    def gradient(dy: Pointer, y: Pointer, dx: Pointer, items: Items, is_log: bool) -> None:
        share, arrays = parts.share(items), (dy, y, y)
        total = parts.total(sum_products(items, share, arrays, (zeros(parts.V), is_log))[0], items)
        write_gradient(items, share, arrays, (dx, total, is_log))

    return gradient if backward else forward
