"""Finding the inputs under a window, and staging them with their padding."""

import functools
from collections.abc import Callable

from numba import njit

from ...language import Pointer, Tile, even_columns, full, load, store
from ..indexing import Row, ceil_div, offset, row_at
from .geometry import Axis, Sliding, Staging


@njit
def output_row(number: int, window: Sliding) -> Row:
    return row_at(number, window.depth.outputs, window.height.outputs)


@njit
def source(axis: Axis, output: int, tap: int) -> int:
    return output * axis.stride - axis.before + tap * axis.dilation


@njit
def inside(axis: Axis, position: int) -> bool:
    return (position >= 0) & (position < axis.inputs)


@njit
def source_row(window: Sliding, row: Row, depth_tap: int, height_tap: int) -> tuple[bool, int]:
    """Whether the row of `x` under a row of the filter exists, and its offset."""
    n, d, h = row[0], source(window.depth, row[1], depth_tap), source(window.height, row[2], height_tap)
    return inside(window.depth, d) & inside(window.height, h), offset(window.x, (n, d, h))


@njit
def clip(axis: Axis, first: int, count: int) -> tuple[int, int]:
    """Of `count` inputs from `first` on, a stride apart, the range that is not padding."""
    return max(ceil_div(-first, axis.stride), 0), min(ceil_div(axis.inputs - first, axis.stride), count)


@functools.cache
def stagers(lanes: int, dtype: str, padding: float = 0.0) -> tuple[Callable[..., None], Callable[..., None]]:
    ONE, TWO = Tile(1, 1, lanes, dtype), Tile(1, 2, lanes, dtype)

    @njit
    def clear(target: Pointer, count: int) -> None:
        for i in range(0, count, lanes):
            store(target + i, full(ONE, padding))

    @njit
    def gather(target: Pointer, line: Pointer, step: int, count: int) -> None:
        if step == 1:
            for i in range(0, count, lanes):
                store(target + i, load(ONE, line + i, count - i), count - i)
        elif step == 2:
            for i in range(0, count, lanes):
                store(target + i, even_columns(load(TWO, line + 2 * i, 2 * (count - i) - 1)), count - i)
        else:
            for i in range(count):
                target[i] = line[i * step]

    return clear, gather


def block_stager(lanes: int, dtype: str, padding: float) -> Callable[..., None]:
    """Copy the inputs under a block of outputs to `(depth tap, phase, row, column)`, with their padding.

    The columns are sorted by their phase of the stride, so a tap is one contiguous load for each row of a tile.
    """
    clear, gather = stagers(lanes, dtype, padding)

    @njit
    def stage(staged: Pointer, plane: Pointer, d: int, top: int, left: int, g: Staging) -> None:
        window, axis = g.window, g.window.width
        clear(staged, g.size)
        for depth_tap in range(window.depth.taps):
            depth, first_row = source(window.depth, d, depth_tap), source(window.height, top, 0)
            for phase in range(axis.stride if inside(window.depth, depth) else 0):
                first = source(axis, left, 0) + phase
                low, high = clip(axis, first, g.pitch)
                target = staged + ((depth_tap * axis.stride + phase) * g.staged_rows * g.pitch + low)
                for h in range(max(first_row, 0), min(first_row + g.staged_rows, window.height.inputs)):
                    line = plane + (offset(window.x, (0, depth, h)) + (first + low * axis.stride) * window.x.width)
                    gather(target + (h - first_row) * g.pitch, line, axis.stride * window.x.width, high - low)

    return stage
