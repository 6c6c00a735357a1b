"""Sums that are too short to give each a block. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import Pointer, lane_sum, load, registers, store, unroll, vector, zeros
from ...skeletons.sweep.geometry import DEPTH
from ...skeletons.sweep.team_kernels import team_reducer


def row_sums(dtype: str, lanes: int, team: int, threads: int) -> Callable[..., None]:
    """A team sums one row."""
    wide, gap = accumulator_dtype(dtype), team * lanes
    V, team_sum = vector(wide, lanes), team_reducer(wide, team)
    Held = registers(V, DEPTH)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, count: int, length: int) -> None:
        row, member = int64(cuda.blockIdx.x) * (threads // team) + cuda.threadIdx.x // team, cuda.threadIdx.x % team
        held, total = zeros(Held), zeros(V)
        for column in range(member * lanes, length if row < count else 0, DEPTH * gap):
            for k in unroll(DEPTH):
                held[k] = load(V, x + (row * length + column) + k * gap, column + k * gap < length)
            for k in unroll(DEPTH):
                total += held[k]
        store(y + row, team_sum(lane_sum(total)), (row < count) & (member == 0))

    return kernel


def column_sums(dtype: str, lanes: int, threads: int) -> Callable[..., None]:
    """A thread sums one vector of the columns of one matrix. `size` counts the results."""
    V = vector(accumulator_dtype(dtype), lanes)
    Held = registers(V, DEPTH)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, size: int, rows: int, width: int) -> None:
        result, held, total = (int64(cuda.blockIdx.x) * threads + cuda.threadIdx.x) * lanes, zeros(Held), zeros(V)
        top = x + (result + result // width * width * (rows - 1))
        for first in range(0, rows if result < size else 0, DEPTH):
            for k in unroll(DEPTH):
                held[k] = load(V, top + (first + k) * width, first + k < rows)
            for k in unroll(DEPTH):
                total += held[k]
        store(y + result, total, result < size)

    return kernel
