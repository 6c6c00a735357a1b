"""Between bytes and other types. Memory bounds these kernels."""

from numba import njit

from ...language import Kernel, Pointer, Tile, Values, first_columns, full, load, paired, splat, store, where
from ...skeletons.epilogue.kernels import rounded
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import Rescaling, Widening


def rescale(shape: Shape, divides: bool, rounds: bool) -> Kernel:
    """Quantise or dequantise. An item is a block of a dense matrix, whose rows or columns are the channels."""
    T, columns = Tile(*shape, "float32"), shape.columns

    @njit
    def parameter(vector: Pointer, default: float, channel: int, column: int, count: int, g: Rescaling) -> Values:
        if not vector:
            return full(T, default)
        return load(T, vector + column, count) if g.by_column else splat(T, vector + channel)

    @njit
    def kernel(item: int, g: Rescaling, x: Pointer, scales: Pointer, zero_points: Pointer, y: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        _, top, bottom = peel(rest, g.rows)
        for row in range(top, bottom):
            channel, start = row % g.channels, row * g.columns.size
            for c in range(left, right, columns):
                values, count = load(T, x + (start + c), right - c), right - c
                scale = parameter(scales, 1.0, channel, c, count, g) * g.scale
                zero_point = parameter(zero_points, 0.0, channel, c, count, g) + g.zero_point
                values = values / scale if divides else (values - zero_point) * scale
                store(y + (start + c), rounded(values, zero_point) if rounds else values, count)

    return kernel


def widen(shape: Shape) -> Kernel:
    """Rows of bytes, less their zero point, as pairs of 16-bit integers. A row of odd length gains a zero."""
    T, columns = Tile(*shape, "int32"), shape.columns

    @njit
    def kernel(item: int, g: Widening, x: Pointer, pairs: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        _, top, bottom = peel(rest, g.rows)
        for row in range(top, bottom):
            source, target = x + row * g.columns.size, pairs + row * ((g.columns.size + 1) // 2)
            for c in range(left, right, columns):
                values = load(T, source + c, right - c) + full(T, -g.zero_point)
                store(target + c // 2, paired(where(first_columns(T, right - c), values, 0)), (right - c + 1) // 2)

    return kernel
