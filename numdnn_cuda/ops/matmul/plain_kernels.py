"""The matrix product as its definition, in stock `numba.cuda`. A thread makes one result, so the caches bound it."""

from __future__ import annotations

from numba import cuda

from ...skeletons.plain.kernels import Array, add, unravel


@cuda.jit
def multiply(a: Array, b: Array, y: Array) -> None:
    for item in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        p, q, r, row, column = unravel(item, y.shape)
        total = lost = 0.0
        for k in range(a.shape[4]):
            total, lost = add(total, lost, a[p, q, r, row, k] * b[p, q, r, k, column])
        y[p, q, r, row, column] = total
