"""Sampling at the points of a grid, and its gradients.

The taps of a block of points are first tabulated, with vectors along the points. Then a tap loads a vector of channels,
or if those are few, is gathered for a vector of points. Those loads bound the speed.
"""

import functools
from typing import Any

from numba import njit

from numdnn.backend.problems.grid_sample import TAPS, Side, formulas

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cast,
    even_columns,
    full,
    interleave,
    load,
    local,
    store,
    strided,
    total,
    where,
)
from ...language.gathering import gather
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import BLOCK, Scene

Tables = tuple[Pointer, Pointer]  # The pixel and the weight of each tap of each point.

_RUN = 64  # Vectors of channels that are added in a row, before a sum goes on in float64.
_PIXELS, _WEIGHTS, _SLOPES = range(3)  # The kinds of row that an axis has for each of its taps.


@functools.cache
def _tables(shape: Shape, dtype: str, mode: str, rank: int) -> tuple[Any, ...]:
    """Makes `tabulate`, `multiply` and `weigh_all`. In `lines`, an axis has its coordinates, and 3 rows a tap."""
    T, Double, columns, taps = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns, TAPS[mode]
    (confine, index, weigh), rows, first = formulas(mode, dtype, njit, where), 3 * taps + 1, -((taps - 1) // 2)
    bits, count_of_taps, Pairs = taps // 2, taps**rank, Tile(1, 2, shape.lanes, dtype)

    @njit
    def row(axis: int, tap: int, kind: int) -> int:
        """Of that axis's part in a tap of all axes."""
        return (axis * rows + 1 + 3 * (tap >> axis * bits & taps - 1) + kind) * BLOCK

    @njit
    def read(coordinates: Pointer, step: int, count: int, room: Pointer) -> Values:
        if step == 1 and count >= columns:
            return load(T, coordinates)
        if step == 2 and count > columns:
            return even_columns(load(Pairs, coordinates))
        if step == 2:
            return even_columns(load(Pairs, coordinates, 2 * count - 1))
        for point in range(columns):
            room[point] = coordinates[min(point, count - 1) * step]
        return load(T, room)

    @njit
    def tabulate_axis(side: Side, coordinates: Pointer, step: int, count: int, lines: Pointer) -> None:
        for c in range(0, count, columns):
            place = cast(
                T, cast(Double, read(coordinates + c * step, step, count - c, lines)) * side.half + side.centre
            )
            place, base, slope = confine(side, place)
            for k in range(taps):
                weight, rate = weigh(place - base, first + k)
                store(lines + (row(0, k, _PIXELS) + c), index(side, base + (first + k)))
                store(lines + (row(0, k, _WEIGHTS) + c), weight)
                store(lines + (row(0, k, _SLOPES) + c), rate * slope)

    @njit
    def tabulate(g: Scene, grid: Pointer, image: int, begin: int, count: int, lines: Pointer, pixels: Pointer) -> None:
        """`pixels` gets a row for each tap, with -1 for one that is outside."""
        start = grid + (image * g.grid.image + begin * g.grid.pixel)
        for axis in range(rank):
            side = g.width if axis == 0 else g.height if axis == 1 else g.depth
            tabulate_axis(side, start + axis * g.grid.channel, g.grid.pixel, count, lines + axis * rows * BLOCK)
        for tap in range(count_of_taps):
            for c in range(0, count, columns):
                pixel = cast(Double, load(T, lines + (row(rank - 1, tap, _PIXELS) + c)))
                for axis in range(rank - 2, -1, -1):
                    own = cast(Double, load(T, lines + (row(axis, tap, _PIXELS) + c)))
                    pixel = where(own < 0.0, -1.0, pixel * (g.width if axis == 0 else g.height).size + own)
                store(pixels + (tap * BLOCK + c), where(pixel < 0.0, -1.0, pixel))

    @njit
    def multiply(lines: Pointer, tap: int, sloping: int) -> Values:
        """A tap's weight, or if `sloping` is an axis, its slope by that."""
        product = full(T, 1.0)
        for axis in range(rank):
            product *= load(T, lines + row(axis, tap, _SLOPES if axis == sloping else _WEIGHTS))
        return product

    @njit
    def weigh_all(lines: Pointer, count: int, weights: Pointer) -> None:
        for tap in range(count_of_taps):
            for c in range(0, count, columns):
                store(weights + (tap * BLOCK + c), multiply(lines + c, tap, -1))

    return tabulate, multiply, weigh_all


@functools.cache
def _access(T: Tile) -> tuple[Any, Any]:
    """Makes `read` and `write`, which take a count. Masks are slow, so only a tail has one."""
    columns = T.columns

    @njit
    def read(source: Pointer, count: int) -> Values:
        return load(T, source) if count >= columns else load(T, source, count)

    @njit
    def write(target: Pointer, values: Values, count: int) -> None:
        store(target, values) if count >= columns else store(target, values, count)

    return read, write


def grid_sample(shape: Shape, dtype: str, mode: str, rank: int, across: bool) -> Kernel:
    """An item is a block of points."""
    T, columns, taps = Tile(*shape, dtype), shape.columns, TAPS[mode] ** rank
    (tabulate, _, weigh_all), (read, write) = _tables(shape, dtype, mode, rank), _access(T)

    @njit
    def along_channels(g: Scene, x: Pointer, y: Pointer, count: int, pixels: Pointer, weights: Pointer) -> None:
        for point in range(count):
            for c in range(0, g.channels.size, columns):
                sums, left = full(T, 0.0), g.channels.size - c
                for tap in range(taps):
                    pixel = pixels[tap * BLOCK + point]
                    if pixel >= 0:
                        sums += read(x + (pixel * g.x.pixel + c), left) * weights[tap * BLOCK + point]
                write(y + (point * g.y.pixel + c), sums, left)

    @njit
    def along_points(g: Scene, x: Pointer, y: Pointer, count: int, pixels: Pointer, weights: Pointer) -> None:
        for c in range(g.channels.size):
            for point in range(0, count, columns):
                sums = full(T, 0.0)
                for at in range(point, taps * BLOCK, BLOCK):
                    sums += gather(T, x + c * g.x.channel, pixels + at) * load(T, weights + at)
                write(y + (c * g.y.channel + point), sums, count - point)

    blend = along_channels if across else along_points

    @njit
    def kernel(
        item: int, g: Scene, grid: Pointer, x: Pointer, y: Pointer, lines: Pointer, pixels: Pointer, weights: Pointer
    ) -> None:
        image, begin, end = peel(item, g.points)
        tabulate(g, grid, image, begin, end - begin, lines, pixels)
        weigh_all(lines, end - begin, weights)
        blend(g, x + image * g.x.image, y + (image * g.y.image + begin * g.y.pixel), end - begin, pixels, weights)

    return kernel


def grid_sample_backward_input(shape: Shape, dtype: str, mode: str, rank: int, across: bool) -> Kernel:
    """An item is some channels of an image. It scatters in the points' order, in float64, since they may crowd."""
    T, columns, taps = Tile(*shape, "float64"), shape.columns, TAPS[mode] ** rank
    (tabulate, _, weigh_all), (read, write) = _tables(shape, dtype, mode, rank), _access(T)

    @njit
    def along_channels(g: Scene, dy: Pointer, count: int, width: int, tables: Tables, sums: Pointer) -> None:
        for point in range(count):
            values = read(dy + point * g.y.pixel, width)
            for tap in range(taps):
                pixel = tables[0][tap * BLOCK + point]
                if pixel >= 0:
                    place = sums + pixel * columns
                    store(place, load(T, place) + values * tables[1][tap * BLOCK + point])

    @njit
    def along_points(g: Scene, dy: Pointer, count: int, width: int, tables: Tables, sums: Pointer) -> None:
        for c in range(width):
            plane = sums + (c * (g.pixels + 1) + 1)  # Taps that are outside go just before it, with no branch.
            for point in range(count):
                value = dy[c * g.y.channel + point]
                for tap in range(taps):
                    plane[tables[0][tap * BLOCK + point]] += value * tables[1][tap * BLOCK + point]

    scatter = along_channels if across else along_points

    @njit
    def kernel(
        item: int,
        g: Scene,
        grid: Pointer,
        dy: Pointer,
        dx: Pointer,
        lines: Pointer,
        pixels: Pointer,
        weights: Pointer,
        sums: Pointer,
    ) -> None:
        image, low, high = peel(item, g.channels)
        dy, dx = dy + (image * g.y.image + low * g.y.channel), dx + (image * g.x.image + low * g.x.channel)
        for at in range(0, (g.pixels + 1) * g.channels.block, columns):
            store(sums + at, full(T, 0.0))
        for begin in range(0, g.points.size, BLOCK):
            count = min(g.points.size - begin, BLOCK)
            tabulate(g, grid, image, begin, count, lines, pixels)
            weigh_all(lines, count, weights)
            scatter(g, dy + begin * g.y.pixel, count, high - low, (pixels, weights), sums)
        if across:
            for pixel in range(g.pixels):
                write(dx + pixel * g.x.pixel, load(T, sums + pixel * columns), high - low)
        else:
            for c in range(high - low):
                for pixel in range(0, g.pixels, columns):
                    write(
                        dx + (c * g.x.channel + pixel),
                        load(T, sums + (c * (g.pixels + 1) + 1 + pixel)),
                        g.pixels - pixel,
                    )

    return kernel


def grid_sample_backward_grid(shape: Shape, dtype: str, mode: str, rank: int, across: bool) -> Kernel:
    """An item is a block of points. Each tap's product with `dy` is summed over the channels, and then weighed."""
    T, columns, taps = Tile(*shape, dtype), shape.columns, TAPS[mode] ** rank
    (tabulate, multiply, _), (read, _), Index = _tables(shape, dtype, mode, rank), _access(T), T.of("int32")
    Points, write_points = T.with_rows(rank), _access(Tile(1, rank, shape.lanes, dtype))[1]

    @njit
    def along_channels(g: Scene, x: Pointer, dy: Pointer, count: int, pixels: Pointer, dots: Pointer) -> None:
        for point in range(count):
            for at in range(point, taps * BLOCK, BLOCK):
                dot, source, given = 0.0, x + pixels[at] * g.x.pixel, dy + point * g.y.pixel
                for begin in range(0, g.channels.size if pixels[at] >= 0 else 0, _RUN * columns):
                    sums = full(T, 0.0)
                    for c in range(begin, min(begin + _RUN * columns, g.channels.size), columns):
                        sums += read(source + c, g.channels.size - c) * read(given + c, g.channels.size - c)
                    dot += total(sums)
                dots[at] = dot

    @njit
    def along_points(g: Scene, x: Pointer, dy: Pointer, count: int, pixels: Pointer, dots: Pointer) -> None:
        for point in range(0, count, columns):
            for at in range(point, taps * BLOCK, BLOCK):
                sums = full(T, 0.0)
                for c in range(g.channels.size):
                    sums += gather(T, x + c * g.x.channel, pixels + at) * read(
                        dy + (c * g.y.channel + point), count - point
                    )
                store(dots + at, where(load(Index, pixels + at) < 0, 0.0, sums))

    correlate = along_channels if across else along_points

    @njit
    def kernel(
        item: int,
        g: Scene,
        grid: Pointer,
        x: Pointer,
        dy: Pointer,
        dgrid: Pointer,
        lines: Pointer,
        pixels: Pointer,
        dots: Pointer,
    ) -> None:
        image, begin, end = peel(item, g.points)
        count, target, turned = end - begin, dgrid + (image * g.points.size + begin) * rank, local(Points)
        tabulate(g, grid, image, begin, count, lines, pixels)
        correlate(g, x + image * g.x.image, dy + (image * g.y.image + begin * g.y.pixel), count, pixels, dots)
        for point in range(0, count, columns):
            for axis in range(rank):
                sums = full(T, 0.0)
                for tap in range(taps):
                    sums += read(dots + (tap * BLOCK + point), count - point) * multiply(lines + point, tap, axis)
                store(turned + axis * columns, sums)
            write_points(
                target + point * rank,
                interleave(load(Points, strided(Points, turned, columns))),
                (count - point) * rank,
            )

    return kernel
