"""Sums and products of whole tensors. Memory bounds them all."""

from numba import njit

from ...language import Kernel, Pointer, Tile, Values, cast, full, load, prefetch, prefetch_to_write, splat, store
from ...skeletons.geometry import FETCH_AHEAD, SHORT_SUM
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import Binary, Columns


def binary(shape: Shape, dtype: str, multiplies: bool) -> Kernel:
    """An item is a block of a matrix, row by row. Along a row, each input is contiguous or constant."""
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def fetch(row: Pointer, step: int, c: int, count: int) -> Values:
        if step == 0:
            return splat(T, row)
        prefetch(row + (c + FETCH_AHEAD), T)
        return load(T, row + c, count)

    @njit
    def kernel(item: int, g: Binary, a: Pointer, b: Pointer, y: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        matrix, top, bottom = peel(rest, g.rows)
        for axis in range(g.axes):
            matrix, position = divmod(matrix, g.sizes[axis])
            a, b, y = a + position * g.a.outer[axis], b + position * g.b.outer[axis], y + position * g.y.outer[axis]
        for row in range(top, bottom):
            one, other, target = a + row * g.a.row, b + row * g.b.row, y + row * g.y.row
            for c in range(left, right, columns):
                u, v = fetch(one, g.a.column, c, right - c), fetch(other, g.b.column, c, right - c)
                prefetch_to_write(target + (c + FETCH_AHEAD), T)
                store(target + c, u * v if multiplies else u + v * g.alpha, right - c)

    return kernel


def column_sums(shape: Shape, dtype: str) -> Kernel:
    """An item is a block of the columns in a block of matrices. Their sums grow in float64, in private `totals`."""
    T, WIDE, columns = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns

    @njit
    def kernel(item: int, g: Columns, x: Pointer, y: Pointer, totals: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        (_, first, last), width = peel(rest, g.matrices), g.columns.size
        for matrix in range(first, last):
            for top in range(0, g.rows, SHORT_SUM):
                bottom = min(top + SHORT_SUM, g.rows)
                for c in range(left, right, columns):
                    some = full(T, 0.0)
                    for row in range(matrix * g.rows + top, matrix * g.rows + bottom):
                        prefetch(x + ((row + SHORT_SUM) * width + c), T)
                        some += load(T, x + (row * width + c), right - c)
                    sums = cast(WIDE, some) + load(WIDE, totals + (c - left)) if top else cast(WIDE, some)
                    if bottom < g.rows:
                        store(totals + (c - left), sums)
                    else:
                        store(y + (matrix * width + c), sums, right - c)

    return kernel
