"""Pooling, with fixed or adaptive windows. Memory bounds the speed.

In the channels-last kernels, vectors run along the channels. An item is a block of the pixels and
channels of one row of the tensor that is written, so no two items write to the same place.
"""

import math

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cast,
    full,
    load,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    strided,
    where,
)
from ...skeletons.indexing import ceil_div, offset, peel, row_at
from ...skeletons.window.kernels import block_stager
from ...variants import Shape
from .geometry import PlanarPool, Pool, PoolAxis, Scatter

_LOWEST = -math.inf
_RUN = 256
_NO_TAP = -256  # With at most 255 taps, this on any axis makes the index in the window negative.


@njit
def bounds(axis: PoolAxis, output: int) -> tuple[int, int]:
    """Where a window begins and ends, padding included."""
    start = output * axis.step
    begin, end = ceil_div(start - axis.unit + 1, axis.unit), ceil_div(start + axis.reach, axis.unit)
    return begin - axis.before, end - axis.before


@njit
def taps_between(axis: PoolAxis, output: int, low: int, high: int) -> tuple[int, int, int]:
    """Where a window begins, and the range of its taps that read the inputs from `low` up to `high`."""
    begin, end = bounds(axis, output)
    return begin, ceil_div(max(low - begin, 0), axis.dilation), ceil_div(min(end, high) - begin, axis.dilation)


@njit
def taps_inside(axis: PoolAxis, output: int) -> tuple[int, int, int]:
    return taps_between(axis, output, 0, axis.inputs)


@njit
def counted(axis: PoolAxis, output: int) -> int:
    """An axis's factor in the divisor of an average."""
    begin, end = bounds(axis, output)
    return min(end, axis.inputs + axis.counted_after) - max(begin, -axis.counted_before)


@njit
def covering(axis: PoolAxis, low: int, high: int) -> tuple[int, int]:
    """The range of outputs whose windows span some of the inputs from `low` up to `high`."""
    first = ceil_div((low + axis.before) * axis.unit + 1 - axis.reach, axis.step)
    return max(first, 0), min(ceil_div((high + axis.before) * axis.unit, axis.step), axis.outputs)


@njit
def tap_at(axis: PoolAxis, output: int, position: int) -> int:
    """The tap of a fixed window that reads an input which it spans."""
    distance = position + axis.before - output * axis.step
    tap = ceil_div(distance, axis.dilation)
    return tap if tap * axis.dilation == distance else _NO_TAP


@njit
def plane_index(g: Pool | Scatter, d: int, h: int, w: int) -> int:
    return (d * g.height.inputs + h) * g.width.inputs + w


@njit
def window_index(g: Pool, d: int, h: int, w: int) -> int:
    return (d * g.height.taps + h) * g.width.taps + w


@njit
def read(T: Tile, pixel: Pointer, count: int, g: Pool) -> Values:
    """Load a pixel, and fetch the one that the next row of outputs will find in its place."""
    prefetch(pixel + g.next_row, T)
    return load(T, pixel, count)


def max_forward(shape: Shape, dtype: str, index_dtype: str | None) -> Kernel:
    """Indices are positions in the plane if they are int64, and otherwise in the window."""
    in_plane, wants_indices = index_dtype == "int64", index_dtype is not None
    T, INDEX, columns = Tile(*shape, dtype), Tile(*shape, "int64" if in_plane else "int32"), shape.columns

    @njit
    def kernel(item: int, g: Pool, x: Pointer, y: Pointer, indices: Pointer) -> None:
        rest, first_channel, end_channel = peel(item, g.channels)
        number, begin, end = peel(rest, g.pixels)
        row = row_at(number, g.depth.outputs, g.height.outputs)
        front, first_d, end_d = taps_inside(g.depth, row[1])
        top, first_h, end_h = taps_inside(g.height, row[2])
        for output in range(begin, end):
            left, first_w, end_w = taps_inside(g.width, output)
            for c in range(first_channel, end_channel, columns):
                best, winner, count = full(T, _LOWEST), full(INDEX, -1), end_channel - c
                for i in range(first_d, end_d):
                    for j in range(first_h, end_h):
                        for k in range(first_w, end_w):
                            d, h = front + i * g.depth.dilation, top + j * g.height.dilation
                            w = left + k * g.width.dilation
                            values = read(T, x + (offset(g.x, (row[0], d, h)) + w * g.x.width + c), count, g)
                            wins = (values > best) | (values != values)
                            best = where(wins, values, best)
                            if wants_indices:
                                here = plane_index(g, d, h, w) if in_plane else window_index(g, i, j, k)
                                winner = where(wins | (winner < 0), here, winner)
                store(y + (offset(g.y, row) + output * g.y.width + c), best, count)
                if wants_indices:
                    store(indices + (offset(g.indices, row) + output * g.indices.width + c), winner, count)

    return kernel


def average_forward(shape: Shape, dtype: str) -> Kernel:
    """Long windows come in float64. They are added up in runs, since float64 inputs have no wider type."""
    T, columns, in_runs = Tile(*shape, dtype), shape.columns, dtype == "float64"

    @njit
    def kernel(item: int, g: Pool, x: Pointer, y: Pointer) -> None:
        rest, first_channel, end_channel = peel(item, g.channels)
        number, begin, end = peel(rest, g.pixels)
        row = row_at(number, g.depth.outputs, g.height.outputs)
        front, first_d, end_d = taps_inside(g.depth, row[1])
        top, first_h, end_h = taps_inside(g.height, row[2])
        area = counted(g.depth, row[1]) * counted(g.height, row[2])
        for output in range(begin, end):
            left, first_w, end_w = taps_inside(g.width, output)
            divisor = area * counted(g.width, output)
            for c in range(first_channel, end_channel, columns):
                earlier, sums, terms, count = full(T, 0.0), full(T, 0.0), 0, end_channel - c
                for d in range(front + first_d, front + end_d):
                    for h in range(top + first_h, top + end_h):
                        for w in range(left + first_w, left + end_w):
                            sums += read(T, x + (offset(g.x, (row[0], d, h)) + w * g.x.width + c), count, g)
                            terms += 1
                            if in_runs and terms == _RUN:
                                earlier, sums, terms = earlier + sums, full(T, 0.0), 0
                if in_runs:
                    sums += earlier
                store(y + (offset(g.y, row) + output * g.y.width + c), sums / divisor, count)

    return kernel


def backward(shape: Shape, dtype: str, index_dtype: str | None) -> Kernel:
    """The gradient of a maximum if there are indices, and otherwise of an average.

    Each window that covers the item's pixels adds to them in `sums`, which is `(pixel, channel)`.
    """
    in_plane, averages = index_dtype == "int64", index_dtype is None
    T, INDEX, columns = Tile(*shape, dtype), Tile(*shape, "int64" if in_plane else "int32"), shape.columns

    @njit
    def kernel(item: int, g: Pool, dy: Pointer, indices: Pointer, dx: Pointer, sums: Pointer) -> None:
        rest, first_channel, end_channel = peel(item, g.channels)
        number, begin, end = peel(rest, g.pixels)
        n, d, h = row_at(number, g.depth.inputs, g.height.inputs)
        axis, pitch, targets = g.width, g.channels.block, dx + offset(g.x, (n, d, h))
        for i in range(0, (end - begin) * pitch, columns):
            store(sums + i, full(T, 0.0))
        sums += -(begin * pitch + first_channel)

        (first_d, end_d), (first_h, end_h) = covering(g.depth, d, d + 1), covering(g.height, h, h + 1)
        first_w, end_w = covering(axis, begin, end)
        for i in range(first_d, end_d):
            for j in range(first_h, end_h):
                gradients, winners = dy + offset(g.y, (n, i, j)), indices + offset(g.indices, (n, i, j))
                area = counted(g.depth, i) * counted(g.height, j)
                line = window_index(g, tap_at(g.depth, i, d), tap_at(g.height, j, h), 0)
                for output in range(first_w, end_w):
                    left, first_tap, end_tap = taps_between(axis, output, begin, end)
                    for c in range(first_channel, end_channel, columns):
                        gradient = load(T, gradients + (output * g.y.width + c), end_channel - c)
                        prefetch(gradients + (g.y.height + output * g.y.width + c), T)
                        if averages:
                            gradient *= 1.0 / (area * counted(axis, output))
                        else:
                            winner = load(INDEX, winners + (output * g.indices.width + c), end_channel - c)
                        for tap in range(first_tap, end_tap):
                            w, share = left + tap * axis.dilation, gradient
                            if not averages:
                                here = plane_index(g, d, h, w) if in_plane else line + tap
                                share = where(winner == here, gradient, 0.0)
                            prefetch_to_write(targets + (w * g.x.width + c), T)
                            store(sums + (w * pitch + c), load(T, sums + (w * pitch + c)) + share)

        for w in range(begin, end):
            for c in range(first_channel, end_channel, columns):
                store(targets + (w * g.x.width + c), load(T, sums + (w * pitch + c)), end_channel - c)

    return kernel


def planar_forward(shape: Shape, dtype: str, averages: bool) -> Kernel:
    """For dense channels-first tensors and a fixed window with no dilation. An item is a block of one plane.

    Vectors run along a padded copy of the block. What padding changes is a term for each row and one for
    each column, in `edges`: the factors of an average's divisor, or the parts of the first tap that is inside.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    INDEX, stage = T.of("float32"), block_stager(shape.lanes, dtype, 0.0 if averages else _LOWEST)

    @njit
    def edge(axis: PoolAxis, output: int) -> int:
        return counted(axis, output) if averages else taps_inside(axis, output)[1]

    @njit
    def average(pixels: Pointer, down: Values, across: Values, g: PlanarPool) -> Values:
        sums = full(T, 0.0)
        for tap in range(g.staging.window.taps):
            sums += load(T, pixels + g.staging.taps[tap])
        return sums / (down * across)

    @njit
    def maximum(pixels: Pointer, down: Values, across: Values, g: PlanarPool) -> tuple[Values, Values]:
        best, winner = full(T, _LOWEST), down * g.width.taps + across
        for tap in range(g.staging.window.taps):
            values = load(T, pixels + g.staging.taps[tap])
            wins = (values > best) | (values != values)
            best, winner = where(wins, values, best), where(wins, full(T, tap), winner)
        return best, cast(INDEX, winner)

    @njit
    def kernel(
        item: int, g: PlanarPool, x: Pointer, y: Pointer, indices: Pointer, staged: Pointer, edges: Pointer
    ) -> None:
        blocks, window = g.staging, g.staging.window
        rest, left, right = peel(item, blocks.columns)
        rest, top, bottom = peel(rest, blocks.rows)
        n, channel, d = row_at(rest, g.channels, g.depth.outputs)
        plane = x + (n * window.x.batch + channel * window.x.channel)
        stage(staged, plane, d, top, left, blocks)
        following = plane + offset(window.x, (0, d * g.depth.step, bottom * g.height.step))  # The next block's inputs.
        step, row_edges, front = g.height.step * blocks.pitch, edges + blocks.columns.block, edge(g.depth, d)
        for w in range(left, right):
            edges[w - left] = edge(g.width, w)
        for h in range(top, bottom):
            row_edges[h - top] = front * edge(g.height, h) if averages else front * g.height.taps + edge(g.height, h)

        for h in range(top, bottom, rows):
            down = splat(T, strided(T, row_edges + (h - top), 1, bottom - h))
            for w in range(left, right, columns):
                pixels = strided(T, staged + ((h - top) * step + w - left), step, bottom - h)
                for _ in range(g.height.step * g.width.step):
                    prefetch(strided(T, following, columns), T)
                    following += rows * columns
                at = offset(window.y, (n, d, h)) + channel * window.y.channel + w
                across = load(T, edges + (w - left), right - w)
                targets = strided(T, y + at, window.y.height, bottom - h)
                prefetch_to_write(targets + rows * window.y.height, T)
                if averages:
                    store(targets, average(pixels, down, across, g), right - w)
                else:
                    best, winner = maximum(pixels, down, across, g)
                    store(targets, best, right - w)
                    if indices:
                        store(strided(T, indices + at, window.y.height, bottom - h), winner, right - w)

    return kernel


def scatter(shape: Shape, dtype: str, in_plane: bool) -> Kernel:
    """The gradient of a maximum for dense channels-first tensors, where an item is a plane.

    There is one addition per window, wherever its index points, so vectors only clear the plane.
    """
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def kernel(item: int, g: Scatter, dy: Pointer, indices: Pointer, dx: Pointer) -> None:
        inputs, rows = g.depth.inputs * g.height.inputs * g.width.inputs, g.depth.outputs * g.height.outputs
        plane = dx + item * inputs
        for i in range(0, inputs, columns):
            store(plane + i, full(T, 0.0), inputs - i)
        for row in range(rows):
            d, h = divmod(row, g.height.outputs)
            front, top = d * g.depth.step - g.depth.before, h * g.height.step - g.height.before
            corner, start = plane_index(g, front, top, -g.width.before), (item * rows + row) * g.width.outputs
            for w in range(g.width.outputs):
                index = indices[start + w]
                position = index if in_plane else corner + w * g.width.step + g.taps[index]
                if (position >= 0) & (position < inputs):  # A window may hold only padding.
                    plane[position] += dy[start + w]

    return kernel
