"""Gathering by indices, and its gradient. Memory bounds both.

The gradient adds nothing atomically. It sorts the places by their indices, so that each line's terms stand together
in their own order. A key is an index in the high word and its place in the low one, so no two are equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from numdnn.backend import accumulator_dtype

from ...language import WARP, Pointer, Vector, convert, fill, load, scalar, store, unroll, vector, zeros
from ...skeletons.sweep.team_kernels import team_reducer
from .geometry import RUN, Lines, Lookup, Spread

Key, Place = vector("int64"), vector("int32")
AHEAD = 4  # Loads that a thread has under way.


@cuda.jit(device=True)
def locate(g: Spread) -> tuple[int, int, int, bool]:
    """The thread's outer index, line and vector, and whether there is such a one."""
    down, across = divmod(cuda.blockIdx.x, g.across)
    column = (across << g.shift) + (cuda.threadIdx.x & ((1 << g.shift) - 1))
    row = down * (cuda.blockDim.x >> g.shift) + (cuda.threadIdx.x >> g.shift)
    outer, line = divmod(row, g.lines)
    return outer, line, column, (row < g.height) & (column < g.vectors)


@cuda.jit(device=True)
def element(array: Lines, outer: int, line: int, inner: int) -> Pointer:
    return array.data + (outer * array.outer + line * array.line + inner * array.inner)


@cuda.jit(device=True)
def index_at(lookup: Lookup, place: int) -> int:
    """Counted from the start. One that is out of range, or frozen, is `size`."""
    given = scalar(load(Key, lookup.indices + place * lookup.step))
    index = int32(given + lookup.size if given < 0 else given)
    return index if (given >= lookup.lowest) & (given < lookup.size) & (index != lookup.frozen) else lookup.size


def gather(dtype: str, lanes: int, is_float: bool) -> Callable[..., None]:
    V = vector(dtype, lanes)
    Missing, missing = (vector(accumulator_dtype(dtype), lanes), math.nan) if is_float else (V, 0)

    @cuda.jit
    def kernel(x: Lines, lookup: Lookup, y: Lines, g: Spread) -> None:
        outer, place, column, inside = locate(g)
        if inside:
            index, target = index_at(lookup, place), element(y, outer, place, column * lanes)
            if index < lookup.size:
                store(target, load(V, element(x, outer, index, column * lanes)))
            else:
                store(target, fill(Missing, missing))

    return kernel


@cuda.jit(device=True)
def key_of(index: int, place: int) -> int:
    return (int64(index) << 32) + place


@cuda.jit(device=True)
def count_below(keys: Pointer, count: int, key: int) -> int:
    """Of sorted keys."""
    low, high = 0, count
    while low < high:
        middle = low + (high - low) // 2
        low, high = (middle + 1, high) if scalar(load(Key, keys + middle)) < key else (low, middle)
    return low


def merge(warps: int) -> Callable[..., None]:
    """Merge each 32 sorted runs of `2 ** shift` keys. A warp places one key, and each lane searches one run for it.

    Runs of one key come from the indices themselves.
    """
    warp_sum = team_reducer("int32", WARP)

    @cuda.jit
    def kernel(lookup: Lookup, keys: Pointer, shift: int, merged: Pointer) -> None:
        place = min(cuda.blockIdx.x * warps + cuda.threadIdx.x // WARP, lookup.places - 1)
        first = place >> shift >> 5 << 5 << shift
        start = int32(min(first + (int64(cuda.threadIdx.x % WARP) << shift), lookup.places))
        length = min(1 << shift, lookup.places - start)
        if shift:
            key = scalar(load(Key, keys + place))
            below = count_below(keys + start, length, key)
        else:
            key = key_of(index_at(lookup, place), place)
            below = length if key_of(index_at(lookup, min(start, lookup.places - 1)), start) < key else 0
        rank = scalar(warp_sum(fill(Place, below)))
        if (cuda.threadIdx.x % WARP == 0) & (cuda.blockIdx.x * warps + cuda.threadIdx.x // WARP < lookup.places):
            store(merged + (first + rank), fill(Key, key))

    return kernel


def find_starts() -> Callable[..., None]:
    """Where each index begins among the sorted keys, and where the last one ends."""

    @cuda.jit
    def kernel(lookup: Lookup, keys: Pointer, starts: Pointer) -> None:
        index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if index <= lookup.size:
            store(starts + index, fill(Place, count_below(keys, lookup.places, key_of(index, 0))))

    return kernel


def _adder(V: Any) -> Callable[..., Vector]:
    @cuda.jit(device=True)
    def sum_of(dy: Lines, outer: int, inner: int, keys: Pointer, begin: int, end: int) -> Vector:
        """Of the lines at some of the sorted keys."""
        total = zeros(V)
        for first in range(begin, end, AHEAD):
            for i in unroll(AHEAD):
                place = int32(scalar(load(Key, keys + (first + i), first + i < end)))
                total += load(V, element(dy, outer, place, inner), first + i < end)
        return total

    return sum_of


def add_runs(dtype: str, lanes: int) -> Callable[..., None]:
    sum_of = _adder(vector(accumulator_dtype(dtype), lanes))

    @cuda.jit
    def kernel(dy: Lines, keys: Pointer, runs: Lines, g: Spread) -> None:
        outer, run, column, inside = locate(g)
        if (
            inside
            and scalar(load(Key, keys + run * RUN)) >> 32 == scalar(load(Key, keys + (run * RUN + RUN - 1))) >> 32
        ):
            total = sum_of(dy, outer, column * lanes, keys, run * RUN, run * RUN + RUN)
            store(element(runs, outer, run, column * lanes), total)

    return kernel


def add_up(dtype: str, lanes: int) -> Callable[..., None]:
    """A line's sum is that of its whole runs, and of the places before and after them."""
    wide = accumulator_dtype(dtype)
    V, Widest = vector(wide, lanes), vector("float64", lanes)
    sum_of = _adder(V)

    @cuda.jit
    def kernel(dy: Lines, keys: Pointer, starts: Pointer, runs: Lines, dx: Lines, g: Spread, accumulate: bool) -> None:
        outer, index, column, inside = locate(g)
        if not inside:
            return
        begin, end, inner = scalar(load(Place, starts + index)), scalar(load(Place, starts + index + 1)), column * lanes
        first, last, target = (begin + RUN - 1) // RUN, end // RUN, element(dx, outer, index, inner)
        total = sum_of(dy, outer, inner, keys, begin, min(first * RUN, end))
        if first <= last:
            total += sum_of(dy, outer, inner, keys, last * RUN, end)
        if first < last:
            whole = zeros(Widest)
            for run in range(first, last, AHEAD):
                for i in unroll(AHEAD):
                    whole += load(Widest, element(runs, outer, run + i, inner), run + i < last)
            total += convert(wide, whole)
        store(target, total + load(V, target, accumulate & (begin < end)), (begin < end) | (not accumulate))

    return kernel
