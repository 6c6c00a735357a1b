"""The second launch that a band needs after Hopper's kernels. Finite data ends it at once.

On a band's edge their products have weights of 0 for pairs that do not meet, which would spread a NaN. So if any of
their warps had a sum that is not finite, the `mma` tier does the work again carefully, and leaves such pairs out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import FULL_MASK, WARP, Pointer, load, recast, scalar, unroll, vector, zeros
from ...language.tuples import each
from .geometry import Attending, Tiling
from .gradient_kernels import key_worker, query_worker
from .kernels import attender
from .sweep_kernels import frame

_DOUBTS, _AT_ONCE = vector("int32"), 16  # A warpgroup's four bytes, and the loads that a thread has under way.


def _redoer(t: Tiling) -> Callable[..., None]:
    job_of, work = frame(t).job_of, {"y": attender, "dq": query_worker, "dk": key_worker}[t.result](t)

    @cuda.jit(device=True)
    def redo(task: tuple[Any, ...], g: Attending) -> None:
        (jobs, tiles), arrays = task
        for number in range(cuda.blockIdx.x, jobs, cuda.gridDim.x):
            head, job = job_of(g, tiles, number)
            work(g, job, head, arrays)
            cuda.syncthreads()

    return redo


def sweep(*tilings: Tiling) -> Callable[..., None]:
    redoers = tuple(map(_redoer, tilings))

    @cuda.jit
    def kernel(g: Attending, doubts: Pointer, groups: int, tasks: tuple[Any, ...]) -> None:
        found = zeros(_DOUBTS)
        for first in range(0, groups, _AT_ONCE * WARP):
            for k in unroll(_AT_ONCE):
                group = first + k * WARP + cuda.threadIdx.x % WARP
                found |= load(_DOUBTS, recast("int32", doubts) + group, group < groups)
        if cuda.any_sync(FULL_MASK, scalar(found) != 0):
            each(redoers, (tasks,), g)

    return kernel
