"""Batches of matrix products, and products of a few rows."""

from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    full,
    load,
    local,
    prefetch,
    row_products,
    settled,
    splat,
    store,
    strided,
    viewed,
)
from ...language.arithmetic import row_totals
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.epilogue.kernels import epilogue, load_or
from ...skeletons.indexing import block_of, peel, row_at
from ...variants import Shape
from ..conv.gemm_kernels import packer
from .geometry import BAND, Product, Stack

_SLABS_AHEAD = 2


@njit
def matrix_at(data: Pointer, stack: Stack, number: int, g: Product) -> Pointer:
    first, second, third = row_at(number, g.second, g.third)
    return data + (first * stack.first + second * stack.second + third * stack.third)


def tiles(shape: Shape, is_packed: bool, dtype: str, activation: Any) -> Kernel:
    """An item is a block of rows and of columns of one matrix. The FMA units bound it.

    It packs a slab of one panel of `b` at a time, which stays in cache for all the rows, and reads `a` where it lies.
    Between slabs the sums wait in `partial`.

    If `b` `is_packed`, its panels are one stream, and each of a few tiles fetches an equal share of a later slab.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    multiply, pack, finish = multiplier(T, hungry=is_packed), packer(shape, dtype), epilogue(T, activation)

    @njit
    def kernel(
        item: int, g: Product, a: Pointer, b: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        partial: Pointer, packed: Pointer,
    ) -> None:  # fmt: skip
        rest, left, right = peel(item, g.columns)
        number, top, bottom = peel(rest, g.rows)
        a, b = matrix_at(a, g.a, number, g), matrix_at(b, g.b, number, g)
        residual, y = matrix_at(residual, g.residual, number, g), matrix_at(y, g.y, number, g)
        pace = (columns * rows - 1) // g.rows.block + 1 if is_packed else 0
        for n in range(left, right, columns):
            for slab in range(g.slabs.blocks):
                first, end = block_of(g.slabs, slab)
                if is_packed:
                    panel = viewed(T, b + (n * g.slabs.size + first * columns))
                    upcoming = panel + _SLABS_AHEAD * g.slabs.block * columns
                else:
                    panel, source = packed, b + (first * g.b.row + n * g.b.column)
                    pack(packed, source, end - first, right - n, g.filters)
                    upcoming = viewed(T, source + columns * g.b.column)
                for m in range(top, bottom, rows):
                    sums = full(T, 0.0) if slab else load_or(T, 0.0, bias, n, right - n)
                    factors = strided(T, a + (m * g.a.row + first * g.a.column), g.a.row, bottom - m)
                    sums = multiply(sums, factors, bottom - m, g.a.column, panel, end - first, (upcoming, pace))
                    upcoming += (end - first) * pace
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


def _writer(lanes: int, dtype: str, activation: Any) -> Callable[..., None]:
    ROW = Tile(1, 1, lanes, dtype)
    finish = epilogue(ROW, activation)

    @njit
    def write(
        totals: Pointer, number: int, left: int, right: int, bias: Pointer, residual: Pointer, y: Pointer, g: Product
    ) -> None:
        """Finish a block of columns, for all the rows of one matrix."""
        residual, y = matrix_at(residual, g.residual, number, g), matrix_at(y, g.y, number, g)
        for m in range(g.rows.size):
            for n in range(left, right, lanes):
                sums = load(ROW, totals + (m * g.columns.block + n - left), right - n)
                sums += load_or(ROW, 0.0, bias, n, right - n)
                finish(sums, y + (m * g.y.row + n), residual + (m * g.residual.row + n), right - n, g.epilogue)

    return write


def dots(rows: int, columns: int, lanes: int, dtype: str, activation: Any) -> Kernel:
    """For a few rows, and a `b` that runs along the depth: vectors run along it too, so nothing is packed.

    An item is a block of columns. It reads them from memory once, which bounds the speed, and gathers their sums in
    `totals`.
    """
    A, B, SUMS = (Tile(count, 1, lanes, dtype) for count in (rows, columns, rows * columns))
    add_products = row_products([(i * columns + j, i, j) for i in range(rows) for j in range(columns)])
    EACH, write = Tile(rows * columns, 1, 1, dtype), _writer(lanes, dtype, activation)

    @njit
    def kernel(
        item: int, g: Product, a: Pointer, b: Pointer, bias: Pointer, residual: Pointer, y: Pointer, totals: Pointer
    ) -> None:
        number, left, right = peel(item, g.columns)
        a, b, found = matrix_at(a, g.a, number, g), matrix_at(b, g.b, number, g), local(EACH)
        for n in range(left, right, columns):
            terms = strided(B, b + n * g.b.column, g.b.column, right - n)
            for m in range(0, g.rows.size, rows):
                factors = strided(A, a + m * g.a.row, g.a.row, g.rows.size - m)
                for slab in range(g.slabs.blocks):
                    (first, end), sums = block_of(g.slabs, slab), full(SUMS, 0.0)
                    whole = end - (end - first) % lanes
                    for k in range(first, whole, lanes):
                        prefetch(terms + (k + columns * g.b.column))
                        sums = add_products(sums, load(A, factors + k), load(B, terms + k))
                    sums, rest = settled(sums), end - whole
                    if rest:
                        sums = add_products(sums, load(A, factors + whole, rest), load(B, terms + whole, rest))
                    store(strided(EACH, found, 1), row_totals(sums))
                    for i in range(rows):
                        line = totals + ((m + i) * g.columns.block + n - left)
                        for j in range(columns):
                            line[j] = line[j] + found[i * columns + j] if slab else found[i * columns + j]
        write(totals, number, left, right, bias, residual, y, g)

    return kernel


def sweep(shape: Shape, dtype: str, activation: Any) -> Kernel:
    """For a few rows, and a `b` that runs along the columns. It is read once, as it lies, which bounds the speed.

    An item is a block of columns, whose sums wait in `partial` from one band of `b` to the next. Each slab's go on to
    `totals`, so that none is long enough to drift.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    LINE, write = T.with_rows(1), _writer(shape.lanes, dtype, activation)

    @njit
    def kernel(
        item: int, g: Product, a: Pointer, b: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        partial: Pointer, totals: Pointer,
    ) -> None:  # fmt: skip
        (number, left, right), pitch = peel(item, g.columns), g.columns.block
        a, b = matrix_at(a, g.a, number, g), matrix_at(b, g.b, number, g)
        for slab in range(g.slabs.blocks):
            first, end = block_of(g.slabs, slab)
            for band in range(first, end, BAND):
                for n in range(left, right, columns):
                    for m in range(0, g.rows.size, rows):
                        factors, sums = strided(T, a + m * g.a.row, g.a.row, g.rows.size - m), full(T, 0.0)
                        for k in range(band, min(band + BAND, end)):
                            prefetch(b + ((k + BAND) * g.b.row + n), LINE)
                            sums += load(T, b + (k * g.b.row + n), right - n) * splat(T, factors + k * g.a.column)
                        place = m * pitch + n - left
                        waiting, done = strided(T, partial + place, pitch), strided(T, totals + place, pitch)
                        if band > first:
                            sums += load(T, waiting)
                        if band + BAND < end:
                            store(waiting, sums)
                        else:
                            store(done, sums + load(T, done) if slab else sums)
        write(totals, number, left, right, bias, residual, y, g)

    return kernel
