"""Reductions over a team of neighbouring threads: a part of a warp, or some warps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import FULL_MASK, WARP, Vector, load, store, unroll, vector
from .kernels import add


@functools.cache
def team_reducer(dtype: str, team: int, combine: Any = add, lanes: int = 1) -> Callable[[Vector], Vector]:
    """Makes `reduce(value)`, which gives each thread its team's result, combined in a fixed order.

    The whole block calls it. A team of several warps uses a vector of shared memory for each.
    """
    V, warps = vector(dtype, lanes), team // WARP
    if team <= WARP:
        rounds = team.bit_length() - 1

        @cuda.jit(device=True)
        def within_warp(value: Vector) -> Vector:
            for bit in unroll(rounds):
                value = combine(value, cuda.shfl_xor_sync(FULL_MASK, value, 1 << bit))
            return value

        return within_warp
    over_lanes, over_warps = (team_reducer(dtype, size, combine, lanes) for size in (WARP, warps))

    @cuda.jit(device=True)
    def within_block(value: Vector) -> Vector:
        value = over_lanes(value)
        cuda.syncthreads()
        shared = cuda.shared.array(0, dtype)
        if cuda.threadIdx.x % WARP == 0:
            store(shared + cuda.threadIdx.x // WARP * lanes, value)
        cuda.syncthreads()
        return over_warps(load(V, shared + cuda.threadIdx.x // team * warps * lanes + cuda.threadIdx.x % warps * lanes))

    return within_block
