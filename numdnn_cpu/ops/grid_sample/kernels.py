"""Sampling at the points of a grid, and its gradients.

The taps of a block of points are first tabulated, with vectors along the points. Then a tap loads a vector of `width`
channels. A width of 1 means that channels come first, and a tap is gathered for a vector of points. Those loads bound
the speed.
"""

import functools
import math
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
    prefetch,
    prefetch_to_write,
    store,
    strided,
    total,
    where,
)
from ...language.gathering import gather
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import BLOCK, Scene

Tables = tuple[Pointer, Pointer, Pointer]  # The axes' lines; then the pixel and the weight of each tap of each point.

_RUN = 64  # Vectors of channels that are added in a row, before a sum goes on in float64.
_OUTSIDE = math.nan  # The weight of a tap outside the image. One of 0 would not hide an infinite pixel.
_POINTS_AHEAD, _ROWS_AHEAD = 2 * BLOCK, 8  # How far prefetches lead.


@njit
def _below(g: Scene, pixel: int) -> int:
    """A pixel that will soon be a tap. Most grids go down the image, but too unevenly for the processor to follow."""
    return pixel + _ROWS_AHEAD * g.width.size


@njit
def _weighed(values: Values, weights: Values) -> Values:
    return where(weights == weights, values * weights, 0.0)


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


@functools.cache
def _tables(shape: Shape, dtype: str, mode: str, rank: int, sloped: bool = False) -> tuple[Any, Any]:
    """Makes `tabulate` and `multiply`. The lines have a row of weights for each tap of each axis.

    If `sloped`, rows of slopes follow those, and the taps' own weights are left out.
    """
    T, Double, columns, taps = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns, TAPS[mode]
    (confine, index, weigh), first, bits = formulas(mode, dtype, njit, where), -((taps - 1) // 2), taps // 2
    Index, Pairs, slopes, read = T.of("int32"), Tile(1, 2, shape.lanes, dtype), rank * taps * BLOCK, _access(T)[0]
    Parts, count_of_taps = Tile(rank * taps, BLOCK // columns, columns, "int32"), taps**rank

    @njit
    def row(axis: int, tap: int) -> int:
        """Of that axis's part in a tap of all axes."""
        return (axis * taps + (tap >> axis * bits & taps - 1)) * BLOCK

    @njit
    def multiply(lines: Pointer, tap: int, sloping: int) -> Values:
        """A tap's weight, or if `sloping` is an axis, its slope by that."""
        product = load(T, lines + (row(0, tap) + slopes * (sloping == 0)))
        for axis in range(1, rank):
            product *= load(T, lines + (row(axis, tap) + slopes * (sloping == axis)))
        return product

    @njit
    def coordinates(start: Pointer, step: int, count: int) -> Values:
        if step == 1:
            return read(start, count)
        if step == 2:
            return even_columns(load(Pairs, start) if count > columns else load(Pairs, start, 2 * count - 1))
        room = local(T)
        for point in range(columns):
            room[point] = start[min(point, count - 1) * step]
        return load(T, room)

    @njit
    def tabulate_axis(side: Side, start: Pointer, step: int, count: int, spacing: int, lines: Any, parts: Any) -> None:
        for c in range(0, count, columns):
            prefetch(start + (c + _POINTS_AHEAD) * step, Pairs)
            given = cast(Double, coordinates(start + c * step, step, count - c))
            place, base, slope = confine(side, cast(T, given * side.half + side.centre))
            for k in range(taps):
                (weight, rate), pixel = weigh(place - base, first + k), index(side, base + (first + k))
                store(parts + (k * BLOCK + c), cast(Double, where(pixel < 0.0, 0.0, pixel)) * spacing)
                store(lines + (k * BLOCK + c), where(pixel < 0.0, _OUTSIDE, weight))
                if sloped:
                    store(lines + (k * BLOCK + c + slopes), where(pixel < 0.0, _OUTSIDE, rate * slope))

    @njit
    def tabulate(g: Scene, grid: Pointer, image: int, begin: int, count: int, tables: Tables) -> None:
        """A tap that is outside gets a pixel that is inside."""
        (lines, pixels, weights), parts, spacing = tables, local(Parts), 1
        start = grid + (image * g.grid.image + begin * g.grid.pixel)
        for axis in range(rank):
            side, at = g.width if axis == 0 else g.height if axis == 1 else g.depth, row(axis, 0)
            tabulate_axis(side, start + axis * g.grid.channel, g.grid.pixel, count, spacing, lines + at, parts + at)
            spacing *= side.size
        for tap in range(count_of_taps):
            for c in range(0, count, columns):
                pixel = load(Index, parts + (row(0, tap) + c))
                for axis in range(1, rank):
                    pixel += load(Index, parts + (row(axis, tap) + c))
                store(pixels + (tap * BLOCK + c), pixel)
                if not sloped:
                    store(weights + (tap * BLOCK + c), multiply(lines + c, tap, -1))

    return tabulate, multiply


def grid_sample(shape: Shape, dtype: str, mode: str, rank: int, width: int) -> Kernel:
    """An item is a block of points."""
    T, Channels, columns, taps = Tile(*shape, dtype), Tile(1, 1, width, dtype), shape.columns, TAPS[mode] ** rank
    (tabulate, _), (_, write) = _tables(shape, dtype, mode, rank), _access(T)

    @njit
    def blended(x: Pointer, step: int, pixels: Pointer, weights: Pointer, channels: int) -> Values:
        sums = full(Channels, 0.0)
        for tap in range(taps):
            weight = weights[tap * BLOCK]
            if weight == weight:
                sums += load(Channels, x + pixels[tap * BLOCK] * step, channels) * weight
        return sums

    @njit
    def along_channels(g: Scene, x: Pointer, y: Pointer, count: int, pixels: Pointer, weights: Pointer) -> None:
        step, left = g.channels.size, g.channels.size % width
        whole = step - left
        for point in range(count if whole else 0):
            for c in range(0, whole, width):
                store(y + (point * step + c), blended(x + c, step, pixels + point, weights + point, width))
        for point in range(count if left else 0):
            prefetch(x + _below(g, pixels[point]) * step)
            store(y + (point * step + whole), blended(x + whole, step, pixels + point, weights + point, left), left)

    @njit
    def along_points(g: Scene, x: Pointer, y: Pointer, count: int, pixels: Pointer, weights: Pointer) -> None:
        for c in range(g.channels.size):
            for point in range(0, count, columns):
                sums, plane, target = full(T, 0.0), x + c * g.x.channel, y + (c * g.y.channel + point)
                prefetch(plane + _below(g, pixels[point]))
                prefetch_to_write(target + _POINTS_AHEAD)
                for tap in range(taps):
                    at = tap * BLOCK + point
                    sums += _weighed(gather(T, plane, pixels + at), load(T, weights + at))
                write(target, sums, count - point)

    blend = along_points if width == 1 else along_channels

    @njit
    def kernel(item: int, g: Scene, grid: Pointer, x: Pointer, y: Pointer, tables: Tables) -> None:
        image, begin, end = peel(item, g.points)
        tabulate(g, grid, image, begin, end - begin, tables)
        blend(g, x + image * g.x.image, y + (image * g.y.image + begin * g.y.pixel), end - begin, tables[1], tables[2])

    return kernel


def grid_sample_backward_input(shape: Shape, dtype: str, mode: str, rank: int, width: int) -> Kernel:
    """An item is a block of an image's channels. It scatters in a fixed order, in float64, since points may crowd."""
    T, Double, columns, taps = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns, TAPS[mode] ** rank
    Sums, Block = Tile(1, 1, width, "float64"), Double.with_rows(BLOCK // columns)
    (tabulate, _), (read_points, _) = _tables(shape, dtype, mode, rank), _access(T)
    (read_channels, write_channels), (_, write_plane) = _access(Sums), _access(Double)

    @njit
    def along_channels(g: Scene, dy: Pointer, count: int, channels: int, tables: Tables, sums: Pointer) -> None:
        _, pixels, weights = tables
        for point in range(count):
            values = read_channels(dy + point * g.y.pixel, channels)
            prefetch_to_write(sums + _below(g, pixels[point]) * width)
            for tap in range(taps):
                weight, place = weights[tap * BLOCK + point], sums + pixels[tap * BLOCK + point] * width
                if weight == weight:
                    store(place, load(Sums, place) + values * weight)

    @njit
    def along_points(g: Scene, dy: Pointer, count: int, channels: int, tables: Tables, sums: Pointer) -> None:
        terms = local(Block)
        for c in range(channels):
            for tap in range(taps):
                pixels, weights, plane = tables[1] + tap * BLOCK, tables[2] + tap * BLOCK, sums + c * g.pixels
                for point in range(0, count, columns):
                    values = read_points(dy + (c * g.y.channel + point), count - point)
                    prefetch_to_write(plane + _below(g, pixels[point]), Double)
                    store(terms + point, _weighed(values, load(T, weights + point)))
                for point in range(count):
                    plane[pixels[point]] += terms[point]

    scatter = along_points if width == 1 else along_channels

    @njit
    def kernel(item: int, g: Scene, grid: Pointer, dy: Pointer, dx: Pointer, tables: Tables, sums: Pointer) -> None:
        image, low, high = peel(item, g.channels)
        dy, dx = dy + (image * g.y.image + low * g.y.channel), dx + (image * g.x.image + low * g.x.channel)
        for at in range(0, g.pixels * g.channels.block, columns):
            store(sums + at, full(Double, 0.0))
        for begin in range(0, g.points.size, BLOCK):
            count = min(g.points.size - begin, BLOCK)
            tabulate(g, grid, image, begin, count, tables)
            scatter(g, dy + begin * g.y.pixel, count, high - low, tables, sums)
        if width == 1:
            for c in range(high - low):
                for pixel in range(0, g.pixels, columns):
                    values = load(Double, sums + (c * g.pixels + pixel))
                    write_plane(dx + (c * g.x.channel + pixel), values, g.pixels - pixel)
        else:
            for pixel in range(g.pixels):
                write_channels(dx + pixel * g.x.pixel, load(Sums, sums + pixel * width), high - low)

    return kernel


def grid_sample_backward_grid(shape: Shape, dtype: str, mode: str, rank: int, width: int) -> Kernel:
    """An item is a block of points. Each tap's product with `dy` is summed over the channels, and then weighed."""
    T, Channels, columns, taps = Tile(*shape, dtype), Tile(1, 1, width, dtype), shape.columns, TAPS[mode] ** rank
    (tabulate, multiply), Points = _tables(shape, dtype, mode, rank, sloped=True), T.with_rows(rank)
    (read_points, _), (read_channels, _) = _access(T), _access(Channels)
    _, write_points = _access(Tile(1, rank, shape.lanes, dtype))

    @njit
    def dot(a: Pointer, b: Pointer, size: int) -> float:
        if size <= width:
            return total(load(Channels, a, size) * load(Channels, b, size))
        result = 0.0
        for begin in range(0, size, _RUN * width):
            sums = full(Channels, 0.0)
            for c in range(begin, min(begin + _RUN * width, size), width):
                sums += read_channels(a + c, size - c) * read_channels(b + c, size - c)
            result += total(sums)
        return result

    @njit
    def along_channels(g: Scene, x: Pointer, dy: Pointer, count: int, pixels: Pointer, dots: Pointer) -> None:
        step = g.channels.size
        for point in range(count):
            prefetch(x + _below(g, pixels[point]) * step)
            for tap in range(taps):
                dots[tap * BLOCK + point] = dot(x + pixels[tap * BLOCK + point] * step, dy + point * step, step)

    @njit
    def along_points(g: Scene, x: Pointer, dy: Pointer, count: int, pixels: Pointer, dots: Pointer) -> None:
        for c in range(g.channels.size):
            for point in range(0, count, columns):
                plane, source = x + c * g.x.channel, dy + (c * g.y.channel + point)
                prefetch(plane + _below(g, pixels[point]))
                prefetch(source + _POINTS_AHEAD)
                given = read_points(source, count - point)
                for tap in range(taps):
                    at = tap * BLOCK + point
                    sums = load(T, dots + at) if c else full(T, 0.0)
                    store(dots + at, sums + gather(T, plane, pixels + at) * given)

    correlate = along_points if width == 1 else along_channels

    @njit
    def kernel(item: int, g: Scene, grid: Pointer, x: Pointer, dy: Pointer, dgrid: Pointer, tables: Tables) -> None:
        (image, begin, end), (lines, pixels, dots) = peel(item, g.points), tables
        count, target, turned = end - begin, dgrid + (image * g.points.size + begin) * rank, local(Points)
        tabulate(g, grid, image, begin, count, tables)
        correlate(g, x + image * g.x.image, dy + (image * g.y.image + begin * g.y.pixel), count, pixels, dots)
        for point in range(0, count, columns):
            for axis in range(rank):
                sums = full(T, 0.0)
                for tap in range(taps):
                    sums += _weighed(load(T, dots + (tap * BLOCK + point)), multiply(lines + point, tap, axis))
                store(turned + axis * columns, sums)
            slopes = interleave(load(Points, strided(Points, turned, columns)))
            write_points(target + point * rank, slopes, (count - point) * rank)

    return kernel
