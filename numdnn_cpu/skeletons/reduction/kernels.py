"""The two loops over a tensor with a value per channel: one that reduces, and one that maps.

Each takes a function of `(at, channel, count, g, operands)`, which handles the tile at offset `at`.
In a `planar` layout the whole tile is of that channel, and otherwise its columns are the channels
from there on. An item is a block of rows and columns in one plane. Memory bounds both loops.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cast,
    first_columns,
    full,
    load,
    prefetch,
    prefetch_to_write,
    splat,
    sqrt,
    store,
    total,
    where,
)
from ...variants import Shape
from ..geometry import FETCH_AHEAD, SHORT_SUM
from ..indexing import block_of, peel
from .geometry import Channels, Rows, Totals

_ONE = Tile(1, 1, 1, "float64")


@njit
def read(T: Tile, tensor: Pointer, at: int, count: int, layout: Channels) -> Values:
    """Load a tile, and fetch a later one: the processor's own prefetching stops at each page."""
    prefetch(tensor + (at + layout.ahead), T)
    return load(T, tensor + at, count)


@njit
def write(T: Tile, tensor: Pointer, at: int, values: Values, count: int, layout: Channels) -> None:
    prefetch_to_write(tensor + (at + layout.ahead), T)
    store(tensor + at, values, count)


@functools.cache
def channel_reader(T: Tile, planar: bool) -> Callable[..., Values]:
    @njit
    def per_channel(vector: Pointer, default: float, channel: int, count: int) -> Values:
        if not vector:
            return full(T, default)
        return splat(T, vector + channel) if planar else load(T, vector + channel, count)

    return per_channel


@njit
def _as_given(operands: Any, row: int, g: Any) -> Any:
    return operands


def mapper(T: Tile, planar: bool, handle: Callable[..., None], in_row: Any = _as_given) -> Callable[..., None]:
    """`in_row` gives the operands for a row, and so may skip gaps between the rows."""
    columns = T.columns

    @njit
    def map_block(item: int, layout: Channels, g: Any, operands: Any) -> None:
        rest, left, right = peel(item, layout.columns)
        block, plane = divmod(rest, layout.planes)
        top, bottom = block_of(layout.rows, block)
        for row in range(top, bottom):
            start, moved = (row * layout.planes + plane) * layout.columns.size, in_row(operands, row, g)
            for c in range(left, right, columns):
                handle(start + c, plane if planar else c, right - c, g, moved)

    return map_block


def reducer(T: Tile, planar: bool, terms: Callable[..., tuple[Values, Values]]) -> Callable[..., None]:
    """`terms` gives two tiles of type T. Their sums go to `parts`, which is float64 `(part, 2, channel)`."""
    WIDE, columns = T.of("float64"), T.columns

    @njit
    def reduce_plane(item: int, layout: Channels, parts: Pointer, g: Any, operands: Any) -> None:
        rest, column_block = divmod(item, layout.columns.blocks)
        block, plane = divmod(rest, layout.planes)
        (top, bottom), (left, right) = block_of(layout.rows, block), block_of(layout.columns, column_block)
        first, second = full(WIDE, 0.0), full(WIDE, 0.0)
        for row in range(top, bottom):
            start = (row * layout.planes + plane) * layout.columns.size
            for first_column in range(left, right, SHORT_SUM * columns):
                ones, others = full(T, 0.0), full(T, 0.0)
                for c in range(first_column, min(first_column + SHORT_SUM * columns, right), columns):
                    one, other = terms(start + c, plane, right - c, g, operands)
                    if right - c < columns:
                        exists = first_columns(T, right - c)
                        one, other = where(exists, one, 0.0), where(exists, other, 0.0)
                    ones, others = ones + one, others + other
                first, second = first + cast(WIDE, ones), second + cast(WIDE, others)
        part = parts + 2 * (block * layout.columns.blocks + column_block) * layout.channels
        part[plane], part[layout.channels + plane] = total(first), total(second)

    @njit
    def reduce_columns(item: int, layout: Channels, parts: Pointer, g: Any, operands: Any) -> None:
        block, left, right = peel(item, layout.columns)
        top, bottom = block_of(layout.rows, block)
        for first_row in range(top, bottom, SHORT_SUM):
            for c in range(left, right, columns):
                first, second = full(T, 0.0), full(T, 0.0)
                for row in range(first_row, min(first_row + SHORT_SUM, bottom)):
                    one, other = terms(row * layout.channels + c, c, right - c, g, operands)
                    first, second = first + one, second + other
                part = parts + (2 * block * layout.channels + c)
                for sums in (cast(WIDE, first), cast(WIDE, second)):
                    store(part, sums + load(WIDE, part, right - c) if first_row > top else sums, right - c)
                    part += layout.channels

    return reduce_plane if planar else reduce_columns


def moment_reducer(shape: Shape, planar: bool) -> Callable[..., None]:
    """Sums of `x - pivot` and of its square, in float64. The operands are `x` and the pivots, one for each channel.

    A channel's first value as its pivot stops cancellation, unless it is an outlier. That costs digits which only
    float64 data would miss, so such data is summed again about the mean.
    """
    T = Tile(*shape, "float64")

    @njit
    def terms(at: int, channel: int, count: int, g: Any, operands: Any) -> tuple[Values, Values]:
        x, pivots = operands
        pivot = splat(T, pivots + channel * g.pivot_stride) if planar else load(T, pivots + channel, count)
        deviation = read(T, x, at, count, g.layout) - pivot
        return deviation, deviation * deviation

    return reducer(T, planar, terms)


def row_sums(shape: Shape, dtype: str) -> Kernel:
    """The scaled sum of each row of a dense matrix. An item is a block of rows."""
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def kernel(item: int, g: Rows, x: Pointer, y: Pointer) -> None:
        begin, end = block_of(g.rows, item)
        for row in range(begin, end):
            sums = 0.0
            for first in range(0, g.length, SHORT_SUM * columns):
                some = full(T, 0.0)
                for c in range(first, min(first + SHORT_SUM * columns, g.length), columns):
                    prefetch(x + (row * g.length + c + FETCH_AHEAD), T)
                    some += load(T, x + (row * g.length + c), g.length - c)
                sums += total(some)
            y[row] = sums * g.scale

    return kernel


@njit
def add_parts(T: Tile, parts: Pointer, count: int, g: Totals) -> Values:
    """The parts are added in order, so the threads that made them do not matter."""
    sums = full(T, 0.0)
    for part in range(g.parts):
        sums += load(T, parts + part * g.pitch, count)
    return sums


def totals(shape: Shape) -> Kernel:
    """The end of every split reduction. An item is a block of the results."""
    T, columns = Tile(*shape, "float64"), shape.columns

    @njit
    def kernel(item: int, g: Totals, parts: Pointer, y: Pointer) -> None:
        begin, end = block_of(g.elements, item)
        for i in range(begin, end, columns):
            store(y + i, add_parts(T, parts + i, end - i, g), end - i)

    return kernel


@njit
def inverse_root(value: float) -> float:
    return 1.0 / total(sqrt(full(_ONE, value)))  # `math.sqrt` would call libm.
