"""The weight gradient of a channels-last depthwise convolution. Vectors run along the channels.

It does few products for each element that it reads, so the loads bound it.
"""

from collections.abc import Callable

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cropped,
    full,
    load,
    padded,
    patch,
    prefetch,
    row_products,
    store,
    strided,
)
from ...skeletons.indexing import block_of, ceil_div, offset, peel, row_at
from ...skeletons.window.geometry import Sliding
from ...skeletons.window.kernels import output_row, source, source_row
from ...variants import Shape
from .depthwise_kernels import patch_wiring, run_wiring
from .geometry import DepthwiseGradient


def _run_correlator(T: Tile, run: int, stride: int) -> Callable[..., Values]:
    """The rows of `T` are taps. They share the loads of a run of outputs."""
    wiring, reach, _ = run_wiring(run, T.rows, stride, transposed=False)
    INPUTS, OUTPUTS = T.with_rows(reach), T.with_rows(run)
    add_products = row_products([(tap, i, o) for o, i, tap in sorted(wiring, key=lambda wire: wire[1])])

    @njit
    def add_run(sums: Values, dy: Pointer, line: Pointer, w: int, tap: int, count: int, window: Sliding) -> Values:
        axis = window.width
        pixels = padded(INPUTS, line, window.x.width, source(axis, w, tap), axis.dilation, axis.inputs)
        gradients = strided(OUTPUTS, dy + w * window.y.width, window.y.width)
        return add_products(sums, load(INPUTS, pixels, count), load(OUTPUTS, gradients, count))

    return add_run


def rows(shape: Shape, dtype: str, run: int, stride: int) -> Kernel:
    """An item is a split of the rows with a block of channels, and sums into `parts`, `(split, tap, channel)`.

    A tile is a few adjacent taps, whose sums stay in registers along a segment of a row. With a `run` of 1 it
    takes any stride and dilation.
    """
    T, ROW, width, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.rows, shape.columns
    add_run, add_one = _run_correlator(T, run, stride), _run_correlator(T, 1, stride)

    @njit
    def correlate(
        sums: Pointer, dy: Pointer, line: Pointer, begin: int, end: int, count: int, g: DepthwiseGradient
    ) -> None:
        window, axis, rest = g.window, g.window.width, end - (end - begin) % run
        for tap in range(0, axis.taps, width):
            products = full(T, 0.0)
            for w in range(begin, rest, run):
                products = add_run(products, dy, line, w, tap, count, window)
            if run > 1:
                for w in range(rest, end):
                    products = add_one(products, dy, line, w, tap, count, window)
            targets = cropped(T, sums, g.channels.size, tap, 1, axis.taps)
            store(targets, load(T, targets, count) + products, count)

    @njit
    def fetch_next_row(dy: Pointer, x: Pointer, begin: int, end: int, window: Sliding) -> None:
        for w in range(begin, end):
            prefetch(dy + (window.y.height + w * window.y.width), ROW)
        for i in range(min(window.height.stride, window.height.taps)):
            for w in range(begin * window.width.stride, end * window.width.stride):
                prefetch(x + ((window.height.stride - i) * window.x.height + w * window.x.width), ROW)

    @njit
    def kernel(item: int, g: DepthwiseGradient, dy: Pointer, x: Pointer, parts: Pointer) -> None:
        window, channels = g.window, g.channels.size
        split, first_channel, end_channel = peel(item, g.channels)
        part = parts + split * window.taps * channels
        for tap in range(window.taps):
            for c in range(first_channel, end_channel, columns):
                store(part + (tap * channels + c), full(ROW, 0.0), end_channel - c)

        first_segment, end_segment = block_of(g.splits, split)
        for segment in range(first_segment, end_segment):
            number, begin, end = peel(segment, g.segments)
            row = output_row(number, window)
            for c in range(first_channel, end_channel, columns):
                gradients, sums = dy + (offset(window.y, row) + c), part + c
                _, newest = source_row(window, row, window.depth.taps - 1, window.height.taps - 1)
                fetch_next_row(gradients, x + (newest + c), begin, end, window)
                for depth_tap in range(window.depth.taps):
                    for height_tap in range(window.height.taps):
                        exists, line = source_row(window, row, depth_tap, height_tap)
                        if exists and end_channel - c >= columns:  # Its loads then have no masks to choose.
                            correlate(sums, gradients, x + (line + c), begin, end, columns, g)
                        elif exists:
                            correlate(sums, gradients, x + (line + c), begin, end, end_channel - c, g)
                        sums += window.width.taps * channels

    return kernel


def _patch_correlator(height: int, width: int, lanes: int, dtype: str, stride: int) -> Callable[..., None]:
    wiring, reach, inputs_of = patch_wiring(height, width, stride, transposed=False)
    TAPS, INPUTS, OUTPUTS = (Tile(count, 1, lanes, dtype) for count in (9, reach, height * width))
    add_products, output_patch = row_products([(tap, i, o) for o, i, tap in wiring]), patch(height, width)

    @njit
    def correlate(sums: Pointer, dy: Pointer, x: Pointer, h: int, w: int, channels: int, g: DepthwiseGradient) -> None:
        window, H, W, inputs = g.window, g.window.height, g.window.width, inputs_of(x, h, w, g.window)
        gradients = output_patch(dy, (window.y.height, h, H.outputs), (window.y.width, w, W.outputs))
        for c in range(0, channels, lanes):
            if g.fetches:
                prefetch(gradients + (c + width * window.y.width))
                prefetch(inputs + (c + width * stride * window.x.width))
            products = add_products(full(TAPS, 0.0), load(INPUTS, inputs + c), load(OUTPUTS, gradients + c))
            targets = strided(TAPS, sums + 9 * c, lanes)
            store(targets, load(TAPS, targets) + products)

    return correlate


def patches(height: int, width: int, lanes: int, dtype: str, stride: int) -> Kernel:
    """For a 3×3 filter. An item is a split of the strips of patches, with a block of channels.

    It sums into `parts`, `(split, vector, tap, lane)`. A patch that the image does not fill is taken a
    pixel at a time, since a zero in place of a missing gradient would make a NaN of an infinite input.
    """
    ROW = Tile(1, 1, lanes, dtype)
    whole, single = (_patch_correlator(*size, lanes, dtype, stride) for size in ((height, width), (1, 1)))

    @njit
    def kernel(item: int, g: DepthwiseGradient, dy: Pointer, x: Pointer, parts: Pointer) -> None:
        window, bottom = g.window, g.window.height.outputs
        split, channel, end_channel = peel(item, g.channels)
        sums, channels = parts + 9 * (split * g.channels.size + channel), end_channel - channel
        for i in range(0, 9 * channels, lanes):
            store(sums + i, full(ROW, 0.0))

        first_segment, end_segment = block_of(g.splits, split)
        for segment in range(first_segment, end_segment):
            number, begin, end = peel(segment, g.segments)
            image, depth, strip = row_at(number, window.depth.outputs, ceil_div(bottom, height))
            gradients = dy + (offset(window.y, (image, depth, 0)) + channel)
            inputs, top = x + (offset(window.x, (image, depth, 0)) + channel), strip * height
            for left in range(begin, end, width):
                if top + height <= bottom and left + width <= end:
                    whole(sums, gradients, inputs, top, left, channels, g)
                    continue
                for h in range(top, min(top + height, bottom)):
                    for w in range(left, min(left + width, end)):
                        single(sums, gradients, inputs, h, w, channels, g)

    return kernel
