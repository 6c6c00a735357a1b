"""Group normalisation and its gradients: sums per channel of each image, arithmetic per group, and a map.

The arithmetic fills a `table`, which is `(image, TABLE_ROWS, channel)`, so that the loops over the
data see only values per channel. An item is a block of one image. Memory bounds the loops.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import Kernel, Pointer, Tile, Values, load, splat
from ...skeletons.epilogue.kernels import activation_formula
from ...skeletons.reduction.kernels import inverse_root, mapper, moment_reducer, read, reducer, write
from ...variants import Shape
from .geometry import TABLE_ROWS, Groups, Images

_MEAN, _SCALE, _BIAS, _SHIFT, _TILT, _RSTD = range(TABLE_ROWS)


@njit
def _locate(item: int, g: Images) -> tuple[int, int, int, int]:
    """The item within its image, and where that image starts in the data, the table and the parts."""
    image, item = divmod(item, g.items)
    return item, image * g.size, image * TABLE_ROWS * g.layout.channels, image * g.parts * 2 * g.layout.channels


@functools.cache
def _entry_reader(T: Tile, planar: bool) -> Callable[..., Values]:
    @njit
    def entry(table: Pointer, row: int, channel: int, count: int, g: Images) -> Values:
        place = table + (row * g.layout.channels + channel)
        return splat(T, place) if planar else load(T, place, count)

    return entry


def moments(shape: Shape, planar: bool) -> Kernel:
    reduce_block = moment_reducer(shape, planar)

    @njit
    def kernel(item: int, g: Images, x: Pointer, pivots: Pointer, parts: Pointer) -> None:
        block, data, _, part = _locate(item, g)
        reduce_block(block, g.layout, parts + part, g, (x + data, pivots + item // g.items * g.pivot_pitch))

    return kernel


@njit
def _sums(parts: Pointer, image: int, channel: int, g: Groups) -> tuple[float, float]:
    first = second = 0.0
    for part in range(image * g.parts, (image + 1) * g.parts):
        first += parts[2 * part * g.channels + channel]
        second += parts[(2 * part + 1) * g.channels + channel]
    return first, second


def statistics() -> Kernel:
    """From the moments to `mean` and `rstd`. An item is a group of one image."""

    @njit
    def kernel(item: int, g: Groups, pivots: Pointer, parts: Pointer, mean: Pointer, rstd: Pointer) -> None:
        image, first = divmod(item * g.width, g.channels)
        pivots += image * g.pivot_pitch
        origin, total, squares = pivots[first * g.pivot_stride] + 0.0, 0.0, 0.0
        for channel in range(first, first + g.width):  # Each channel's sums move to the first one's pivot.
            (plain, squared), distance = _sums(parts, image, channel, g), pivots[channel * g.pivot_stride] - origin
            total += plain + g.pixels * distance
            squares += squared + (2.0 * plain + g.pixels * distance) * distance
        shift = total / (g.width * g.pixels)
        variance = squares / (g.width * g.pixels) - shift * shift
        mean[item] = origin + shift
        rstd[item] = inverse_root((0.0 if variance < 0.0 else variance) + g.eps)

    return kernel


def tabulate() -> Kernel:
    """Both directions use this, so the gradient sees the very value that was activated."""

    @njit
    def kernel(
        item: int, g: Groups, mean: Pointer, rstd: Pointer, weight: Pointer, bias: Pointer, table: Pointer
    ) -> None:
        image, first = divmod(item * g.width, g.channels)
        for channel in range(first, first + g.width):
            entries = table + (image * TABLE_ROWS * g.channels + channel)
            entries[_MEAN * g.channels] = mean[item]
            entries[_SCALE * g.channels] = rstd[item] * (weight[channel] if weight else 1.0)
            entries[_BIAS * g.channels] = bias[channel] if bias else 0.0

    return kernel


@functools.cache
def _normaliser(T: Tile, planar: bool) -> Callable[..., tuple[Values, Values]]:
    entry = _entry_reader(T, planar)

    @njit
    def normalise(at: int, channel: int, count: int, g: Images, x: Pointer, table: Pointer) -> tuple[Values, Values]:
        """The activation's input, and `x - mean`."""
        deviation = read(T, x, at, count, g.layout) - entry(table, _MEAN, channel, count, g)
        return deviation * entry(table, _SCALE, channel, count, g) + entry(table, _BIAS, channel, count, g), deviation

    return normalise


def forward(shape: Shape, dtype: str, planar: bool, activation: str) -> Kernel:
    T = Tile(*shape, dtype)
    normalise, activate = _normaliser(T, planar), activation_formula(activation, dtype).value

    @njit
    def handle(at: int, channel: int, count: int, g: Images, operands: Any) -> None:
        x, table, y = operands
        write(T, y, at, activate(normalise(at, channel, count, g, x, table)[0], g.a, g.b), count, g.layout)

    map_block = mapper(T, planar, handle)

    @njit
    def kernel(item: int, g: Images, x: Pointer, table: Pointer, y: Pointer) -> None:
        block, data, entries, _ = _locate(item, g)
        map_block(block, g.layout, g, (x + data, table + entries, y + data))

    return kernel


def gradient_sums(shape: Shape, dtype: str, planar: bool, activation: str, keeps: bool) -> Kernel:
    """Sums of dz, the gradient at the activation's input, and of `dz * (x - mean)`. `keeps` also stores dz."""
    T = Tile(*shape, dtype)
    normalise, gradient = _normaliser(T, planar), activation_formula(activation, dtype).gradient

    @njit
    def terms(at: int, channel: int, count: int, g: Images, operands: Any) -> tuple[Values, Values]:
        dy, x, table, kept = operands
        values, deviation = normalise(at, channel, count, g, x, table)
        dz = gradient(read(T, dy, at, count, g.layout), values, g.a, g.b)
        if keeps:
            write(T, kept, at, dz, count, g.layout)
        return dz, dz * deviation

    reduce_block = reducer(T, planar, terms)

    @njit
    def kernel(item: int, g: Images, dy: Pointer, x: Pointer, table: Pointer, kept: Pointer, parts: Pointer) -> None:
        block, data, entries, part = _locate(item, g)
        reduce_block(block, g.layout, parts + part, g, (dy + data, x + data, table + entries, kept + data))

    return kernel


def merge_gradients() -> Kernel:
    """From those sums to each image's share of the parameters' gradients, and the statistics' shares in `dx`."""

    @njit
    def kernel(
        item: int, g: Groups, parts: Pointer, rstd: Pointer, weight: Pointer, table: Pointer, dweights: Pointer,
        dbiases: Pointer,
    ) -> None:  # fmt: skip
        image, first = divmod(item * g.width, g.channels)
        shift = tilt = 0.0
        for channel in range(first, first + g.width):
            (plain, weighted), gain = _sums(parts, image, channel, g), weight[channel] if weight else 1.0
            dbiases[image * g.channels + channel] = plain
            dweights[image * g.channels + channel] = weighted * rstd[item]
            shift, tilt = shift + plain * gain, tilt + weighted * gain * rstd[item]
        share = rstd[item] / (g.width * g.pixels)
        for channel in range(first, first + g.width):
            entries = table + (image * TABLE_ROWS * g.channels + channel)
            entries[_SHIFT * g.channels], entries[_TILT * g.channels] = shift * share, tilt * share
            entries[_RSTD * g.channels] = rstd[item]

    return kernel


def backward(shape: Shape, dtype: str, planar: bool, activation: str) -> Kernel:
    T = Tile(*shape, dtype)
    normalise, gradient = _normaliser(T, planar), activation_formula(activation, dtype).gradient
    entry = _entry_reader(T, planar)

    @njit
    def handle(at: int, channel: int, count: int, g: Images, operands: Any) -> None:
        dy, x, table, dx = operands
        values, deviation = normalise(at, channel, count, g, x, table)
        dz = gradient(read(T, dy, at, count, g.layout), values, g.a, g.b)
        unit = deviation * entry(table, _RSTD, channel, count, g)  # In the tilt, a second `rstd` could underflow.
        shares = entry(table, _SHIFT, channel, count, g) + entry(table, _TILT, channel, count, g) * unit
        write(T, dx, at, dz * entry(table, _SCALE, channel, count, g) - shares, count, g.layout)

    map_block = mapper(T, planar, handle)

    @njit
    def kernel(item: int, g: Images, dy: Pointer, x: Pointer, table: Pointer, dx: Pointer) -> None:
        block, data, entries, _ = _locate(item, g)
        map_block(block, g.layout, g, (dy + data, x + data, table + entries, dx + data))

    return kernel
