"""Transposition. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from ...language import gather, load, registers, store, unroll, vector, zeros
from ...language.tuples import digits_of, dot
from .geometry import THREADS, TILE, Span, Strided


def tiles(dtype: str, read: int, written: int, scaled: bool) -> Callable[..., None]:
    """A block turns one tile in shared memory, so that both arrays are touched in runs.

    `x` is adjacent along the first digit of the span and `y` along the second, and those two count
    tiles. A thread loads `read` elements at a time, and stores `written`. An array's `lane` is its other step.
    """
    In, Out, One = vector(dtype, read), vector(dtype, written), vector(dtype)
    loads, stores = TILE * TILE // (THREADS * read), TILE * TILE // (THREADS * written)
    Held, Run, pitch = registers(In, loads), registers(One, written), TILE + 1

    @cuda.jit
    def kernel(y: Strided, x: Strided, span: Span, sizes: Any, scale: float, accumulate: bool) -> None:
        digits = digits_of(cuda.blockIdx.x, span.radices)
        width = int32(min(sizes[0] - int64(digits[0]) * TILE, TILE))
        height = int32(min(sizes[1] - int64(digits[1]) * TILE, TILE))
        source, target = x.data + dot(digits, x.outer), y.data + dot(digits, y.outer)
        tile, held, run = cuda.shared.array(0, dtype), zeros(Held), zeros(Run)
        for k in unroll(loads):
            element = (k * THREADS + cuda.threadIdx.x) * read
            row, column = element // TILE, element % TILE
            held[k] = load(In, source + row * x.lane + column, (row < height) & (column < width))
        for k in unroll(loads):
            element = (k * THREADS + cuda.threadIdx.x) * read
            for lane in unroll(read):
                store(tile + element // TILE * pitch + element % TILE + lane, held[k][lane])
        cuda.syncthreads()
        for k in unroll(stores):
            element = (k * THREADS + cuda.threadIdx.x) * written
            column, row = element // TILE, element % TILE
            if (row < height) & (column < width):
                for lane in unroll(written):
                    run[lane] = load(One, tile + (row + lane) * pitch + column)
                value, place = gather(run), target + column * y.lane + row
                if scaled:
                    value = value * scale + load(Out, place) if accumulate else value * scale
                store(place, value)

    return kernel
