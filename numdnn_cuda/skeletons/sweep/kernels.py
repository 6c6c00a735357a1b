"""A thread's share of a Sweep, and reductions over the threads that share its channels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import FULL_MASK, WARP, Vector, load, store, unroll, vector
from .geometry import Sweep


class Share(NamedTuple):
    """A thread visits `range(first, end, step)`, which is empty if it lies past the last channel."""

    channel: int  # The first of its vector. Always a real one.
    first: int
    end: int
    step: int
    part: int
    leads: bool  # It is the one thread of its block that reports for these channels.
    start: int  # The first item of any thread that has this `end`.


@cuda.jit(device=True)
def share_of(sweep: Sweep, threads: int, lanes: int) -> Share:
    return share_in(cuda.blockIdx.x, sweep, threads, lanes)


@cuda.jit(device=True)
def share_in(block: int, sweep: Sweep, threads: int, lanes: int) -> Share:
    part, column = divmod(block, sweep.columns)
    row = cuda.threadIdx.x >> sweep.shift
    mine = (column << sweep.shift) + cuda.threadIdx.x - (row << sweep.shift)
    start, real = part * sweep.span, mine < sweep.vectors
    end = start + min(sweep.span, sweep.items - start) if real else 0
    channel = min(mine, sweep.vectors - 1) * lanes
    return Share(channel, start + row, end, threads >> sweep.shift, part, real and row == 0, start)


@cuda.jit(device=True)
def add(a: Vector, b: Vector) -> Vector:
    return a + b


@cuda.jit(device=True)
def across_warp(value: Vector, shift: int, combine: Any) -> Vector:
    """Over the threads of a warp that share this one's channels."""
    for bit in unroll(5):
        if bit >= shift:
            value = combine(value, cuda.shfl_xor_sync(FULL_MASK, value, 1 << bit))
    return value


@functools.cache
def reducer(dtype: str, lanes: int, threads: int, combine: Any = add) -> Callable[..., Vector]:
    """Makes `reduce(value, shift)`, which gives each thread the result over its column of the block.

    The whole block calls it. It uses the first `threads * lanes` elements of shared memory, and
    combines in a fixed order.
    """
    V, One, line = vector(dtype, lanes), vector(dtype), WARP * lanes

    @cuda.jit(device=True)
    def reduce(value: Vector, shift: int) -> Vector:
        value, thread = across_warp(value, shift, combine), cuda.threadIdx.x
        shared = cuda.shared.array(0, dtype)
        column = shared + (thread & ((1 << shift) - 1)) * lanes
        cuda.syncthreads()
        if thread % WARP >> shift == 0:
            store(column + thread // WARP * line, value)
        cuda.syncthreads()
        for element in range(thread, lanes << shift, threads):  # One thread for each channel goes down the warps.
            result = load(One, shared + element)
            for warp in unroll(threads // WARP - 1):
                result = combine(result, load(One, shared + element + (warp + 1) * line))
            store(shared + element, result)
        cuda.syncthreads()
        return load(V, column)

    return reduce
