"""The second launch that a band needs after Hopper's kernels. Finite data ends it at once.

On a band's edge their products have weights of 0 for pairs that do not meet, which would spread a NaN. So if any of
their warps had a sum that is not finite, the `mma` tier's kernel, which leaves such pairs out, does the work again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import FULL_MASK, WARP, Pointer, load, recast, scalar, unroll, vector, zeros
from ...language.tuples import applied
from .geometry import Tiling
from .gradient_kernels import keys, queries
from .kernels import attend

_DOUBTS, _AT_ONCE = vector("int64"), 8  # A block's eight bytes, and the loads that a thread has under way.


def sweep(t: Tiling) -> Callable[..., None]:
    redo = {"y": attend, "dq": queries, "dk": keys}[t.result](t)

    @cuda.jit
    def kernel(doubts: Pointer, blocks: int, arguments: tuple[Any, ...]) -> None:
        found = zeros(_DOUBTS)
        for first in range(0, blocks, _AT_ONCE * WARP):
            for k in unroll(_AT_ONCE):
                block = first + k * WARP + cuda.threadIdx.x % WARP
                found |= load(_DOUBTS, recast("int64", doubts) + block, block < blocks)
        if cuda.any_sync(FULL_MASK, scalar(found) != 0):
            applied(redo, arguments)

    return kernel
