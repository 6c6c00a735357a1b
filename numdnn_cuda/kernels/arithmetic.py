"""Sums that are too short to give each a block. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable

from numdnn.backend import accumulator_dtype

from ..geometry.sweep import DEPTH
from ..language import Pointer, block_index, lane_sum, load, long, registers, store, thread_index, unroll, vector, zeros
from .teams import team_reducer


def row_sums(dtype: str, lanes: int, team: int, threads: int) -> Callable[..., None]:
    """A team sums one row."""
    wide, gap = accumulator_dtype(dtype), team * lanes
    V, team_sum = vector(wide, lanes), team_reducer(wide, team)
    Held = registers(V, DEPTH)

    def kernel(x: Pointer, y: Pointer, count: int, length: int) -> None:
        row, member = long(block_index()) * (threads // team) + thread_index() // team, thread_index() % team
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

    def kernel(x: Pointer, y: Pointer, size: int, rows: int, width: int) -> None:
        result, held, total = (long(block_index()) * threads + thread_index()) * lanes, zeros(Held), zeros(V)
        top = x + (result + result // width * width * (rows - 1))
        for first in range(0, rows if result < size else 0, DEPTH):
            for k in unroll(DEPTH):
                held[k] = load(V, top + (first + k) * width, first + k < rows)
            for k in unroll(DEPTH):
                total += held[k]
        store(y + result, total, result < size)

    return kernel
