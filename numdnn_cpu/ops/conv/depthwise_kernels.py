"""Channels-last depthwise convolution and its input gradient. Vectors run along the channels.

Weights are `(tap, channel)`. With few operations per byte, memory bounds these kernels on large
images, and the load units do on small ones.
"""

import itertools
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
    prefetch_to_write,
    row_products,
    strided,
)
from ...skeletons.epilogue.kernels import Affine, epilogue, load_or, requantizer, scaled
from ...skeletons.indexing import Row, offset, peel, row_at
from ...skeletons.window.geometry import Axis, Sliding
from ...skeletons.window.kernels import inside, output_row, source, source_row
from ...variants import Shape
from .geometry import Depthwise, Patches

Wire = tuple[int, int, int]  # An output, and an input and a tap whose product it gets.


@njit
def origin_of(axis: Axis, output: int, tap: int) -> int:
    """In a transposed convolution, the input that reaches `output` through `tap`, or -1 if it lies between two."""
    position, remainder = divmod(output + axis.before - tap * axis.dilation, axis.stride)
    return -1 if remainder else position


@njit
def transposed_source_row(window: Sliding, row: Row, depth_tap: int, height_tap: int) -> tuple[bool, int]:
    n, d, h = row[0], origin_of(window.depth, row[1], depth_tap), origin_of(window.height, row[2], height_tap)
    return inside(window.depth, d) & inside(window.height, h), offset(window.x, (n, d, h))


def _line_lister(find_row: Callable[..., tuple[bool, int]]) -> Callable[..., int]:
    @njit
    def list_lines(lines: Pointer, row: Row, g: Depthwise) -> int:
        """List the rows of `x` that reach an output row, each with its row of the filter, as pairs of offsets."""
        window, filter_row, count = g.window, g.window.width.taps * g.channels.size, 0
        for depth_tap in range(window.depth.taps):
            for height_tap in range(window.height.taps):
                exists, line = find_row(window, row, depth_tap, height_tap)
                lines[2 * count] = line
                lines[2 * count + 1] = (depth_tap * window.height.taps + height_tap) * filter_row
                count += exists
        return count

    return list_lines


def run_wiring(run: int, taps: int, stride: int, transposed: bool) -> tuple[list[Wire], int, Callable[..., int]]:
    """On one axis: the products that make a run of outputs, how many inputs they read, and where those begin."""
    lead, pairs = (taps - 1) // stride, list(itertools.product(range(run), range(taps)))
    if transposed:  # A run begins at an output that an input reaches through the first tap.
        wires = [(o, (o - tap) // stride + lead, tap) for o, tap in pairs if (o - tap) % stride == 0]
    else:
        wires = [(o, o * stride + tap, tap) for o, tap in pairs]

    @njit
    def first_input(axis: Axis, output: int) -> int:
        return (output + axis.before) // stride - lead if transposed else source(axis, output, 0)

    return wires, max(pixel for _, pixel, _ in wires) + 1, first_input


def patch_wiring(
    height: int, width: int, stride: int, transposed: bool
) -> tuple[list[Wire], int, Callable[..., Pointer]]:
    """For a 3×3 filter: the products that make a patch of outputs, how many inputs they read, and where those are."""
    down, rows, top_input = run_wiring(height, 3, stride, transposed)
    across, columns, left_input = run_wiring(width, 3, stride, transposed)
    wires = [(o * width + p, i * columns + j, s * 3 + t) for o, i, s in down for p, j, t in across]
    input_patch = patch(rows, columns)

    @njit
    def inputs_of(x: Pointer, h: int, w: int, window: Sliding) -> Pointer:
        H, W = window.height, window.width
        return input_patch(
            x, (window.x.height, top_input(H, h), H.inputs), (window.x.width, left_input(W, w), W.inputs)
        )

    return sorted(wires, key=lambda wire: wire[1]), rows * columns, inputs_of


def patches(height: int, width: int, lanes: int, dtype: str, stride: int, transposed: bool, activation: str) -> Kernel:
    """A 3×3 convolution, or if `transposed` its input gradient. An item is a strip of patches with a block of channels.

    A tile is one vector of channels for a patch of outputs. So small a filter has too few products
    to pay for finding its pixels, so they are found once for all the channels, which must fill whole vectors.
    """
    wiring, reach, inputs_of = patch_wiring(height, width, stride, transposed)
    T = Tile(height * width, 1, lanes, dtype)
    INPUTS, TAPS = T.with_rows(reach), T.with_rows(9)
    add_products, finish = row_products(wiring), epilogue(T, activation)
    residual_patch, output_patch = patch(height, width), patch(height, width, to_write=True)

    @njit
    def kernel(
        item: int, g: Patches, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine,
    ) -> None:  # fmt: skip
        window, e, H, W = g.window, g.epilogue, g.window.height, g.window.width
        rest, channel, end_channel = peel(item, g.channels)
        rest, begin, end = peel(rest, g.pixels)
        image, top, _ = peel(rest, g.rows)
        plane, h = row_at(image, window.depth.outputs, 1), g.top + top
        x, y = x + (offset(window.x, plane) + channel), y + (offset(window.y, plane) + channel)
        residual, weights = residual + (offset(e.residual, plane) + channel), weights + 9 * channel

        for w in range(g.left + begin, g.left + end, width):
            inputs = inputs_of(x, h, w, window)
            targets = output_patch(y, (window.y.height, h, H.outputs), (window.y.width, w, W.outputs))
            addends = residual_patch(residual, (e.residual.height, h, H.outputs), (e.residual.width, w, W.outputs))
            for c in range(0, end_channel - channel, lanes):
                if g.fetches_y:
                    prefetch_to_write(targets + (c + width * window.y.width))
                sums, taps = (
                    load_or(T, 0.0, bias, channel + c, lanes),
                    load(TAPS, strided(TAPS, weights + 9 * c, lanes)),
                )
                sums = scaled(T, add_products(sums, load(INPUTS, inputs + c), taps), affine, channel + c, lanes)
                finish(sums, targets + c, addends + c, lanes, e)

    return kernel


def sliding(
    shape: Shape, dtype: str, width: int, stride: int, transposed: bool, activation: str, quantized: str | None = None
) -> Kernel:
    """The convolution, or if `transposed` its input gradient. An item is a block of one row's pixels and channels.

    A tile is a run of adjacent outputs. With the filter's `width` and `stride` compiled in, each
    input is loaded once for all the outputs that it reaches. With a width of 1 the kernel takes
    the taps one by one instead, for any filter, stride and dilation.

    With `quantized`, the dtype of an 8-bit convolution's result, `residual` holds the weights' scales.
    """
    run, columns, any_filter = shape.rows, shape.columns, width == 1
    wiring, reach, first_input = run_wiring(run, width, stride, transposed)
    T = Tile(*shape, dtype)
    INPUTS, TAPS = T.with_rows(reach), T.with_rows(width)
    ADVANCE = T.with_rows(run // stride if transposed else run * stride)  # The inputs from one run to the next.
    add_products, is_float = row_products(wiring), quantized is None
    finish = epilogue(T, activation) if is_float else requantizer(T, activation, quantized != "float32")
    list_lines = _line_lister(transposed_source_row if transposed else source_row)

    @njit
    def fetch_next_row(x: Pointer, y: Pointer, window: Sliding) -> None:
        """The processor does not foresee these accesses, which step through pixels and channels at once."""
        for i in range(1 if transposed else window.height.stride):
            prefetch(strided(ADVANCE, x + (i + 1) * window.x.height, window.x.width), T)
        prefetch_to_write(strided(T, y + window.y.height, window.y.width), T)

    @njit
    def convolve(
        sums: Values, x: Pointer, weights: Pointer, lines: Pointer, line_count: int, first: int, count: int,
        g: Depthwise,
    ) -> Values:  # fmt: skip
        """Add the products of a run, whose inputs begin at pixel `first` of each line, for `count` channels."""
        axis, pitch, channels = g.window.width, g.window.x.width, g.channels.size
        for i in range(line_count):
            line, filters = x + lines[2 * i], weights + lines[2 * i + 1]
            for tap in range(axis.taps if any_filter else 1):
                start, step = first + tap * axis.dilation, axis.stride if any_filter else 1
                pixels = load(INPUTS, padded(INPUTS, line, pitch, start, step, axis.inputs), count)
                taps = load(TAPS, strided(TAPS, filters + tap * channels, channels), count)
                sums = add_products(sums, pixels, taps)
        return sums

    @njit
    def kernel(
        item: int, g: Depthwise, x: Pointer, weights: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine, lines: Pointer,
    ) -> None:  # fmt: skip
        window, axis, e = g.window, g.window.width, g.epilogue
        rest, first_channel, end_channel = peel(item, g.channels)
        number, begin, end = peel(rest, g.pixels)
        row = output_row(number, window)
        line_count = list_lines(lines, row, g)
        y, residual = y + offset(window.y, row), residual + offset(e.residual, row)
        newest = x + lines[0 if transposed else max(2 * line_count - 2, 0)]

        for w in range(g.origin + begin, g.origin + end, run):
            first = first_input(axis, w)
            for c in range(first_channel, end_channel, columns):
                count = end_channel - c
                fetch_next_row(newest + (first * window.x.width + c), y + (w * window.y.width + c), window)
                sums = load_or(T, 0.0, bias, c, count) if is_float else full(T, 0.0)
                if count >= columns:  # A choice of masks at each load would put all the inputs on the stack.
                    sums = convolve(sums, x + c, weights + c, lines, line_count, first, columns, g)
                else:
                    sums = convolve(sums, x + c, weights + c, lines, line_count, first, count, g)
                targets = cropped(T, y + c, window.y.width, w, 1, axis.outputs)
                if is_float:
                    sums = scaled(T, sums, affine, c, count)
                    finish(sums, targets, padded(T, residual + c, e.residual.width, w, 1, axis.outputs), count, e)
                else:
                    finish(sums, targets, residual, bias, c, count, e)

    return kernel
