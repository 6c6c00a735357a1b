"""Channels-first convolutions. Vectors run along the pixels, and the weights are read where they lie."""

import functools
from collections.abc import Callable

from ..geometry.contraction import CHAIN, PlanarGemm
from ..geometry.sliding import Axis
from ..geometry.window import PlanarDepthwise, Staging
from ..simd import (
    Pointer,
    Tile,
    even_columns,
    full,
    inline,
    load,
    outlined,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    strided,
)
from ..variants import Shape
from . import Kernel
from .epilogue import epilogue
from .gemm import multiplier
from .indexing import ceil_div, inside, offset, peel, row_at, source, source_row

_TILES_AHEAD = 2  # Each channel is a stream of its own, and they are more than the processor follows.


@inline
def clip(axis: Axis, first: int, count: int) -> tuple[int, int]:
    """Of `count` inputs from `first` on, a stride apart, the range that is not padding."""
    return max(ceil_div(-first, axis.stride), 0), min(ceil_div(axis.inputs - first, axis.stride), count)


@functools.cache
def _stagers(lanes: int, dtype: str, padding: float = 0.0) -> tuple[Callable[..., None], Callable[..., None]]:
    ONE, TWO = Tile(1, 1, lanes, dtype), Tile(1, 2, lanes, dtype)

    @inline
    def clear(target: Pointer, count: int) -> None:
        for i in range(0, count, lanes):
            store(target + i, full(ONE, padding))

    @inline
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


def gemm(shape: Shape, dtype: str, activation: str) -> Kernel:
    """`weights @ im2col(x)`: a tile's rows are output channels, and its columns are adjacent pixels.

    An item is one tile's width of pixels with a block of output channels. It gathers just those
    columns of the im2col matrix into `panel`, in the order that the weights have in memory. The
    FMA units bound it once there are some dozens of output channels to pay for the gathering.
    """
    T, ROW, rows, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.rows, shape.columns
    multiply, finish = multiplier(T), epilogue(T, activation)
    clear, gather = _stagers(shape.lanes, dtype)

    @outlined
    def fill(panel: Pointer, image: Pointer, begin: int, end: int, g: PlanarGemm) -> None:
        window, axis, pixel = g.window, g.window.width, begin
        if g.padded or end - begin < columns:
            clear(panel, window.taps * g.inputs * columns)
        while pixel < end:
            number, first = divmod(pixel, axis.outputs)
            row = row_at(number, window.depth.outputs, window.height.outputs)
            run, target = min(end - pixel, axis.outputs - first), panel + (pixel - begin)
            for depth_tap in range(window.depth.taps):
                for height_tap in range(window.height.taps):
                    exists, line = source_row(window, row, depth_tap, height_tap)
                    for tap in range(axis.taps):
                        low, high = clip(axis, source(axis, first, tap), run)
                        pixels = image + (line + source(axis, first + low, tap) * window.x.width)
                        for c in range(g.inputs if exists else 0):
                            inputs, step = pixels + c * window.x.channel, axis.stride * window.x.width
                            prefetch(inputs + _TILES_AHEAD * columns * step, ROW)
                            gather(target + (c * g.weight_input * columns + low), inputs, step, high - low)
                        target += g.weight_tap * columns
            pixel += run

    def kernel(
        item: int, g: PlanarGemm, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        panel: Pointer,
    ) -> None:  # fmt: skip
        window, e, depth = g.window, g.epilogue, g.window.taps * g.inputs
        rest, first_output, end_output = peel(item, g.outputs)
        rest, begin, end = peel(rest, g.pixels)
        n, group = divmod(rest, g.groups)
        fill(panel, x + (n * window.x.batch + group * g.inputs * window.x.channel), begin, end, g)
        y, residual = y + (n * window.y.batch + begin), residual + (n * e.residual.batch + begin)

        for m in range(first_output, end_output, rows):
            channel, left = group * g.outputs.size + m, end_output - m
            filters = strided(T, weights + (group * g.weight_group + m * g.weight_output), g.weight_output, left)
            targets = strided(T, y + channel * window.y.channel, window.y.channel, left)
            prefetch_to_write(targets + _TILES_AHEAD * columns, T)
            sums = splat(T, strided(T, bias + channel, 1, left)) if bias else full(T, 0.0)
            ahead = weights + (group * g.weight_group + (m + rows) * g.weight_output)
            for k in range(0, depth, CHAIN):
                steps, upcoming = min(depth - k, CHAIN), (ahead + k * rows, rows)
                sums += multiply(full(T, 0.0), filters + k, left, 1, panel + k * columns, steps, upcoming)
            residuals = strided(T, residual + channel * e.residual.channel, e.residual.channel, left)
            finish(sums, targets, residuals, end - begin, e)

    return kernel


def block_stager(lanes: int, dtype: str, padding: float) -> Callable[..., None]:
    """Copy the inputs under a block of outputs to `(depth tap, phase, row, column)`, with their padding.

    The columns are sorted by their phase of the stride, so a tap is one contiguous load for each row of a tile.
    """
    clear, gather = _stagers(lanes, dtype, padding)

    @inline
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


def depthwise(shape: Shape, dtype: str, activation: str) -> Kernel:
    """An item is a block of one plane of `x`, for all the outputs that the multiplier makes of it.

    The block is first copied to `staged`, and the loads from there bound the speed.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    finish, stage = epilogue(T, activation), block_stager(shape.lanes, dtype, 0.0)

    def kernel(
        item: int, g: PlanarDepthwise, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        staged: Pointer,
    ) -> None:  # fmt: skip
        blocks, window, e = g.staging, g.staging.window, g.epilogue
        rest, left, right = peel(item, blocks.columns)
        rest, top, bottom = peel(rest, blocks.rows)
        n, group, d = row_at(rest, g.groups, window.depth.outputs)
        stage(staged, x + (n * window.x.batch + group * window.x.channel), d, top, left, blocks)
        step = window.height.stride * blocks.pitch

        for channel in range(group * g.multiplier, (group + 1) * g.multiplier):
            filters = weights + channel * window.taps
            for h in range(top, bottom, rows):
                outputs = y + (offset(window.y, (n, d, h)) + channel * window.y.channel)
                addends = residual + (offset(e.residual, (n, d, h)) + channel * e.residual.channel)
                for w in range(left, right, columns):
                    pixels = strided(T, staged + ((h - top) * step + w - left), step, bottom - h)
                    sums = splat(T, bias + channel) if bias else full(T, 0.0)
                    for tap in range(window.taps):
                        sums += load(T, pixels + blocks.taps[tap]) * splat(T, filters + tap)
                    residuals = strided(T, addends + w, e.residual.height, bottom - h)
                    finish(sums, strided(T, outputs + w, window.y.height, bottom - h), residuals, right - w, e)

    return kernel
