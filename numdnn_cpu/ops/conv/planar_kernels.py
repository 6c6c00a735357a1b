"""Channels-first convolutions. Vectors run along the pixels, and the weights are read where they lie."""

from numba import njit

from ...language import Kernel, Pointer, Tile, full, load, prefetch, prefetch_to_write, splat, strided
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.epilogue.kernels import Affine, epilogue, scaled_planes
from ...skeletons.indexing import offset, peel, row_at
from ...skeletons.window.kernels import block_stager, clip, source, source_row, stagers
from ...variants import Shape
from .geometry import LONGEST_RUN, PlanarDepthwise, PlanarGemm

_TILES_AHEAD = 2  # Each channel is a stream of its own, and they are more than the processor follows.


def gemm(shape: Shape, dtype: str, activation: str) -> Kernel:
    """`weights @ im2col(x)`: a tile's rows are output channels, and its columns are adjacent pixels.

    An item is one tile's width of pixels with a block of output channels. It gathers just those
    columns of the im2col matrix into `panel`, in the order that the weights have in memory. The
    FMA units bound it once there are some dozens of output channels to pay for the gathering.
    """
    T, ROW, rows, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.rows, shape.columns
    multiply, finish = multiplier(T), epilogue(T, activation)
    clear, gather = stagers(shape.lanes, dtype)

    @njit(inline="never")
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

    @njit
    def kernel(
        item: int, g: PlanarGemm, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine, panel: Pointer,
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
            for k in range(0, depth, LONGEST_RUN):
                steps, upcoming = min(depth - k, LONGEST_RUN), (ahead + k * rows, rows)
                sums += multiply(full(T, 0.0), filters + k, left, 1, panel + k * columns, steps, upcoming)
            residuals = strided(T, residual + channel * e.residual.channel, e.residual.channel, left)
            finish(scaled_planes(T, sums, affine, channel, left), targets, residuals, end - begin, e)

    return kernel


def depthwise(shape: Shape, dtype: str, activation: str) -> Kernel:
    """An item is a block of one plane of `x`, for all the outputs that the multiplier makes of it.

    The block is first copied to `staged`, and the loads from there bound the speed.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    finish, stage = epilogue(T, activation), block_stager(shape.lanes, dtype, 0.0)

    @njit
    def kernel(
        item: int, g: PlanarDepthwise, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine, staged: Pointer,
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
                    sums = scaled_planes(T, sums, affine, channel, 1)
                    residuals = strided(T, addends + w, e.residual.height, bottom - h)
                    finish(sums, strided(T, outputs + w, window.y.height, bottom - h), residuals, right - w, e)

    return kernel
