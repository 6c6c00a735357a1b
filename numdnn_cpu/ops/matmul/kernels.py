"""Batches of matrix products."""

from typing import Any

from numba import njit

from ...language import Kernel, Pointer, Tile, full, load, store, strided, viewed
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.epilogue.kernels import epilogue, load_or
from ...skeletons.indexing import block_of, peel, row_at
from ...variants import Shape
from ..conv.gemm_kernels import packer
from .geometry import Product, Stack


@njit
def matrix_at(data: Pointer, stack: Stack, number: int, g: Product) -> Pointer:
    first, second, third = row_at(number, g.second, g.third)
    return data + (first * stack.first + second * stack.second + third * stack.third)


def tiles(shape: Shape, dtype: str, activation: Any) -> Kernel:
    """An item is a block of rows and of columns of one matrix. The FMA units bound it.

    It packs a slab of one panel of `b` at a time, which stays in cache for all the rows, and reads `a` where it lies.
    Between slabs the sums wait in `partial`.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    multiply, pack, finish = multiplier(T), packer(shape, dtype), epilogue(T, activation)

    @njit
    def kernel(
        item: int, g: Product, a: Pointer, b: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        partial: Pointer, packed: Pointer,
    ) -> None:  # fmt: skip
        rest, left, right = peel(item, g.columns)
        number, top, bottom = peel(rest, g.rows)
        a, b = matrix_at(a, g.a, number, g), matrix_at(b, g.b, number, g)
        residual, y = matrix_at(residual, g.residual, number, g), matrix_at(y, g.y, number, g)
        for n in range(left, right, columns):
            for slab in range(g.slabs.blocks):
                first, end = block_of(g.slabs, slab)
                panel = b + (first * g.b.row + n * g.b.column)
                pack(packed, panel, end - first, right - n, g.filters)
                ahead = viewed(T, panel + columns * g.b.column), 0
                for m in range(top, bottom, rows):
                    sums = full(T, 0.0) if slab else load_or(T, 0.0, bias, n, right - n)
                    factors = strided(T, a + (m * g.a.row + first * g.a.column), g.a.row, bottom - m)
                    sums = multiply(sums, factors, bottom - m, g.a.column, packed, end - first, ahead)
                    waiting = strided(T, partial + (m - top) * columns, columns)
                    if slab:  # Summing each slab alone keeps a long sum from drifting.
                        sums += load(T, waiting)
                    if end < g.slabs.size:
                        store(waiting, sums)
                    else:
                        addends = strided(T, residual + (m * g.residual.row + n), g.residual.row, bottom - m)
                        finish(
                            sums, strided(T, y + (m * g.y.row + n), g.y.row, bottom - m), addends, right - n, g.epilogue
                        )

    return kernel
