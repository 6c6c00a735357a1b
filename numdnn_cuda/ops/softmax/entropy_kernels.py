"""Cross-entropy. A team of threads reads a row once, and memory bounds the speed.

Each thread keeps its largest logit and its sum of exponentials relative to that, which it scales when that grows.
Rows of a vocabulary's length are seldom aligned, so it reads single elements, many at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import Pointer, fill, load, maximum, registers, scalar, store, unroll, vector, where, zeros
from ...language.elementary import rough_log
from ...skeletons.sweep.kernels import add
from ...skeletons.sweep.team_kernels import team_reducer

AHEAD = 16  # Loads that a thread has under way.


def cross_entropy(dtype: str, team: int, threads: int) -> Callable[..., None]:
    wide = accumulator_dtype(dtype)
    One, Index = vector(wide), vector("int64")
    Logits, team_sum, team_max = registers(One, AHEAD), team_reducer(wide, team, add), team_reducer(wide, team, maximum)

    @cuda.jit
    def kernel(
        x: Pointer, indices: Pointer, loss: Pointer, peaks: Pointer, logs: Pointer, rows: int, classes: int, pitch: int
    ) -> None:
        number, member = int64(cuda.blockIdx.x) * (threads // team) + cuda.threadIdx.x // team, cuda.threadIdx.x % team
        row, logits, largest, total = x + number * pitch, zeros(Logits), fill(One, -math.inf), zeros(One)
        for first in range(member, classes if number < rows else 0, AHEAD * team):
            before = largest
            for k in unroll(AHEAD):
                real = first + k * team < classes
                logits[k] = where(real, load(One, row + (first + k * team), real), -math.inf)
                largest = maximum(largest, logits[k])
            base, powers = where(largest == -math.inf, 0.0, largest), zeros(One)
            for k in unroll(AHEAD):
                powers += math.exp(logits[k] - base)
            total = total * math.exp(before - base) + powers
        peak = team_max(largest)
        logarithm = rough_log(team_sum(total * math.exp(largest - peak)))
        if (member == 0) & (number < rows):
            index = scalar(load(Index, indices + number))
            inside = (index >= 0) & (index < classes)
            store(loss + number, where(inside, logarithm - (load(One, row + index, inside) - peak), math.nan))
            store(peaks + number, peak)
            store(logs + number, logarithm)

    return kernel
