"""Small matrices in the cache, whose sizes are run-time values. Each function exists once in a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import njit

from ...language import Pointer, Tile, cropped, full, load, prefetch, settled, splat, store, strided, total, transpose
from ...variants import Shape

Matrix = tuple[Pointer, int]  # With the step from one row to the next. Its columns are adjacent.

_ROWS_AHEAD = 16  # A head's rows lie too far apart for the processor to see them coming.


@njit
def below(matrix: Matrix, rows: int) -> Matrix:
    return matrix[0] + rows * matrix[1], matrix[1]


@njit
def beside(matrix: Matrix, columns: int) -> Matrix:
    return matrix[0] + columns, matrix[1]


def _product(T: Tile, narrower: Any) -> Callable[..., None]:
    """It takes the columns that fill its tile, and leaves the rest to the product of a narrower one."""
    width, height, unfilled, is_narrowest = T.columns, T.rows, T.columns - T.lanes, narrower is None

    @njit(inline="never")
    def product(out: Matrix, left: Matrix, step: int, right: Matrix, sizes: tuple[int, int, int], adds: bool) -> None:
        (rows, columns, depth), done = sizes, 0
        while columns - done > unfilled:
            for row in range(0, rows, height):
                factors, sums = strided(T, below(left, row)[0], left[1], rows - row), full(T, 0.0)
                for k in range(depth):
                    sums += load(T, below(right, k)[0] + done) * splat(T, factors + k * step)
                sums, target = settled(sums), strided(T, below(out, row)[0] + done, out[1], rows - row)
                store(target, sums + load(T, target) if adds else sums)
            done += width
        if not is_narrowest and done < columns:
            narrower(beside(out, done), left, step, beside(right, done), (rows, columns - done, depth), adds)

    return product


class Matrices(NamedTuple):
    """Products take `(out, left, right, rows, columns, depth, adds)`, and round the columns up to whole vectors."""

    multiply: Callable[..., None]  # `left @ right`.
    multiply_turned: Callable[..., None]  # `left.T @ right`.
    copy: Callable[..., bool]
    turn: Callable[..., None]
    clear: Callable[..., None]


@functools.cache
def matrices(shapes: tuple[Shape, ...], dtype: str) -> Matrices:
    """`shapes` are the tiles of products, widest first."""
    lanes = shapes[0].lanes
    V, SQUARE = Tile(1, 1, lanes, dtype), Tile(lanes, 1, lanes, dtype)
    product: Any = None
    for shape in reversed(shapes):
        product = _product(Tile(*shape, dtype), product)

    @njit
    def multiply(out: Matrix, left: Matrix, right: Matrix, rows: int, columns: int, depth: int, adds: bool) -> None:
        product(out, left, 1, right, (rows, columns, depth), adds)

    @njit
    def turned(out: Matrix, left: Matrix, right: Matrix, rows: int, columns: int, depth: int, adds: bool) -> None:
        product(out, (left[0], 1), left[1], right, (rows, columns, depth), adds)

    @njit(inline="never")
    def copy(target: Matrix, source: Matrix, rows: int, columns: int, room: int, factor: float) -> bool:
        """Write `factor * source`, with zeros up to `room` columns, and say whether all of it is finite."""
        probe = full(V, 0.0)
        for row in range(rows):
            for column in range(0, columns, lanes):
                prefetch(below(source, row + _ROWS_AHEAD)[0] + column)
                values = load(V, below(source, row)[0] + column, columns - column)
                store(below(target, row)[0] + column, values * factor, room - column)
                probe += values - values
        return total(probe) == 0

    @njit(inline="never")
    def turn(target: Matrix, source: Matrix, rows: int, columns: int, room: int) -> None:
        """Transpose. As far as a vector and `room` reach, the last row repeats."""
        for row in range(0, rows, lanes):
            lines = strided(SQUARE, below(source, row)[0], source[1], rows - row)
            for column in range(0, columns, lanes):
                square = transpose(load(SQUARE, lines + column, columns - column))
                store(cropped(SQUARE, target[0] + row, target[1], column, 1, columns), square, room - row)

    @njit
    def clear(matrix: Matrix, rows: int) -> None:
        for place in range(0, rows * matrix[1], lanes):
            store(matrix[0] + place, full(V, 0.0))

    return Matrices(multiply, turned, copy, turn, clear)
