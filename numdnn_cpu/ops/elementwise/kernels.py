"""Copies between any layouts and dtypes. Memory bounds them all."""

from collections.abc import Callable

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cropped,
    full,
    interleave,
    load,
    padded,
    splat,
    store,
    strided,
    transpose,
)
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import Copy


@njit
def matrix_offsets(number: int, g: Copy) -> tuple[int, int]:
    x_offset = y_offset = 0
    for axis in range(g.axes):
        number, position = divmod(number, g.sizes[axis])
        x_offset += position * g.x_strides[axis]
        y_offset += position * g.y_strides[axis]
    return x_offset, y_offset


def _writer(T: Tile, computes: bool) -> Callable[..., None]:
    @njit
    def write(y: Pointer, values: Values, count: int, g: Copy) -> None:
        if computes:
            values *= g.scale
            if g.accumulate:
                values += load(T, y, count)
        store(y, values, count)

    return write


def copy_rows(shape: Shape, dtype: str, computes: bool) -> Kernel:
    """An item is a block of a matrix, row by row: in vectors where `y` is contiguous and `x` is so or is constant."""
    T, ONE, columns = Tile(*shape, dtype), Tile(1, 1, 1, dtype), shape.columns
    write, write_one = _writer(T, computes), _writer(ONE, computes)

    @njit
    def kernel(item: int, g: Copy, x: Pointer, y: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        matrix, top, bottom = peel(rest, g.rows)
        x_offset, y_offset = matrix_offsets(matrix, g)
        read = min(right, g.read)
        for row in range(top, bottom):
            source, target = x + (x_offset + row * g.x_row), y + (y_offset + row * g.y_row)
            if g.y_column == 1 and g.x_column == 1:
                for c in range(left, right, columns):
                    write(target + c, load(T, source + c, read - c), right - c, g)
            elif g.y_column == 1 and g.x_column == 0 and read == right:
                for c in range(left, right, columns):
                    write(target + c, splat(T, source), right - c, g)
            else:
                for c in range(left, right):
                    value = load(ONE, source + c * g.x_column) if c < read else full(ONE, 0)
                    write_one(target + c * g.y_column, value, 1, g)

    return kernel


def copy_transposing(lanes: int, dtype: str, computes: bool) -> Kernel:
    """`x` is contiguous down the rows and `y` along them. An item is a block, transposed in square tiles."""
    T = Tile(lanes, 1, lanes, dtype)
    write = _writer(T, computes)

    @njit
    def kernel(item: int, g: Copy, x: Pointer, y: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        matrix, top, bottom = peel(rest, g.rows)
        x_offset, y_offset = matrix_offsets(matrix, g)
        for c in range(left, right, lanes):
            for row in range(top, bottom, lanes):
                values = load(T, padded(T, x + (x_offset + row), g.x_column, c, 1, g.read), bottom - row)
                write(cropped(T, y + (y_offset + c), g.y_row, row, 1, bottom), transpose(values), right - c, g)

    return kernel


def copy_interleaving(shape: Shape, dtype: str, computes: bool) -> Kernel:
    """`copy_transposing` for a dense `y` of only `shape.rows` columns, such as an image's colours."""
    T, width, lanes = Tile(*shape, dtype), shape.rows, shape.lanes
    write = _writer(Tile(1, width, lanes, dtype), computes)

    @njit
    def kernel(item: int, g: Copy, x: Pointer, y: Pointer) -> None:
        matrix, top, bottom = peel(item, g.rows)
        x_offset, y_offset = matrix_offsets(matrix, g)
        for row in range(top, bottom, lanes):
            values = load(T, strided(T, x + (x_offset + row), g.x_column), bottom - row)
            write(y + (y_offset + row * width), interleave(values), (bottom - row) * width, g)

    return kernel
