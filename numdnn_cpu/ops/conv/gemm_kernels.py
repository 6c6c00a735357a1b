"""Channels-last convolution, as a matrix product with no im2col matrix."""

import functools
from collections.abc import Callable

from numba import njit

from ...encoding import PADDING
from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    column_bits,
    full,
    indirect,
    load,
    padded,
    prefetch,
    prefetch_to_write,
    store,
    strided,
    transpose,
    viewed,
)
from ...language.listing import list_bits
from ...skeletons.contraction.kernels import Ahead, multiplier
from ...skeletons.epilogue.kernels import Affine, epilogue, load_or, requantizer, scaled
from ...skeletons.geometry import Strides
from ...skeletons.indexing import block_of, offset, peel
from ...skeletons.window.geometry import Sliding
from ...skeletons.window.kernels import inside, output_row, source, source_row
from ...variants import Shape
from .geometry import Filters, Gemm

Slab = tuple[int, int, int, int]  # Its first tap and how many, and its first input channel and how many.

_LISTS_COST = 16  # Following a list takes as long as one step in so many.


@njit
def count_up(entries: Pointer, count: int, first: int, step: int) -> None:
    for i in range(0, count - 3, 4):  # The compiler unrolls nothing.
        at = first + i * step
        entries[i], entries[i + 1], entries[i + 2], entries[i + 3] = at, at + step, at + 2 * step, at + 3 * step
    for i in range(count - count % 4, count):
        entries[i] = first + i * step


@njit
def locate_inputs(table: Pointer, pitch: int, begin: int, end: int, window: Sliding) -> None:
    """Set `table[tap * pitch + i]` to the offset in `x` that a tap of pixel `begin + i` reads, or to PADDING."""
    axis, pixel = window.width, begin
    while pixel < end:
        number, first = divmod(pixel, axis.outputs)
        row, run = output_row(number, window), min(end - pixel, axis.outputs - first)
        entries = table + (pixel - begin)
        for depth_tap in range(window.depth.taps):
            for height_tap in range(window.height.taps):
                exists, line = source_row(window, row, depth_tap, height_tap)
                for tap in range(axis.taps):
                    left, low, high = source(axis, first, tap), 0 if exists else run, run
                    while low < high and not inside(axis, left + low * axis.stride):
                        low += 1
                    while low < high and not inside(axis, left + (high - 1) * axis.stride):
                        high -= 1
                    count_up(entries, run, line + left * window.x.width, axis.stride * window.x.width)
                    for i in range(low):
                        entries[i] = PADDING
                    for i in range(high, run):
                        entries[i] = PADDING
                    entries += pitch
        pixel += run


@njit
def locate_outputs(table: Pointer, begin: int, end: int, window: Sliding, strides: Strides) -> None:
    """Set `table[i]` to the offset of pixel `begin + i`."""
    pixel = begin
    while pixel < end:
        number, first = divmod(pixel, window.width.outputs)
        line, run = offset(strides, output_row(number, window)), min(end - pixel, window.width.outputs - first)
        count_up(table + (pixel - begin), run, line + first * strides.width, strides.width)
        pixel += run


@njit
def slab_at(number: int, g: Gemm) -> Slab:
    tap_block, first_input, end_input = peel(number, g.slab_inputs)
    first_tap, end_tap = block_of(g.slab_taps, tap_block)
    return first_tap, end_tap - first_tap, first_input, end_input - first_input


@njit
def list_of(lists: Pointer, tile: int, slab: int, g: Gemm) -> Pointer:
    return lists + (tile * g.slab_inputs.blocks + slab) * g.list_pitch


def list_channels(shape: Shape, dtype: str) -> Kernel:
    """For each tile of a 1×1 convolution and each slab, list the input channels that are not zero in all its pixels.

    An item is a block of pixels. Zero times infinity is NaN, so all are listed unless the weights' `total` is finite.
    """
    rows, lanes = shape.rows, shape.lanes
    T = Tile(rows, 1, lanes, dtype)

    @njit
    def kernel(item: int, g: Gemm, x: Pointer, total: Pointer, lists: Pointer, table: Pointer) -> None:
        begin, end = block_of(g.pixels, item)
        locate_inputs(table, g.pitch, begin, end, g.window)
        for i in range(end - begin, g.pitch):
            table[i] = PADDING
        always = 0 if total[0] - total[0] == 0 else -1
        for m in range(0, end - begin, rows):
            for slab in range(g.slab_inputs.blocks):
                first, last = block_of(g.slab_inputs, slab)
                pixels, steps = indirect(T, x + first, table + m), list_of(lists, (item * g.pitch + m) // rows, slab, g)
                count = 0
                for k in range(0, last - first, lanes):
                    live = always | column_bits(load(T, pixels + k, last - first - k) != 0.0)
                    count += list_bits(T, steps + (count + 1), live, k)
                steps[0] = min(count, last - first)

    return kernel


@functools.cache
def packer(shape: Shape, dtype: str) -> Callable[..., None]:
    lanes, columns = shape.lanes, shape.columns
    ROW, SQUARE = Tile(1, shape.vectors, lanes, dtype), Tile(lanes, 1, lanes, dtype)

    @njit(inline="never")
    def pack(panel: Pointer, weights: Pointer, depth: int, count: int, strides: Filters) -> None:
        """Copy one tap of `count` filters to `(input, column)`. This may write up to a vector's worth of rows more."""
        if strides.output == 1:
            for k in range(depth):
                store(panel + k * columns, load(ROW, weights + k * strides.input, count))
        elif strides.input == 1:
            for c in range(0, columns, lanes):
                for k in range(0, depth, lanes):
                    values = load(SQUARE, padded(SQUARE, weights + k, strides.output, c, 1, count), depth - k)
                    store(strided(SQUARE, panel + (k * columns + c), columns), transpose(values))
        else:
            for k in range(depth):
                store(panel + k * columns, full(ROW, 0.0))
                for c in range(min(count, columns)):
                    panel[k * columns + c] = weights[k * strides.input + c * strides.output]

    return pack


def forward(shape: Shape, dtype: str, skips: bool, activation: str, quantized: str | None = None) -> Kernel:
    """Indirect GEMM: a tile's rows are pixels, found through a table, and its columns are output channels.

    An item is a block of pixels with a block of weight panels. A panel is `(tap, input, column)`
    and is used a slab at a time, so that the slab stays in cache for all the pixels while the next
    one is fetched. Between slabs the sums wait in `partial`. If there are `weights` in place of
    `panels`, the item packs each slab itself, into `packed`. With `skips`, a tile takes only the input
    channels in its `lists`.

    With `quantized`, the dtype of an 8-bit convolution's result, `residual` holds the weights' scales.
    """
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    multiply, multiply_listed = multiplier(T), multiplier(T, skips)
    pack, is_float = packer(shape, dtype), quantized is None
    finish = epilogue(T, activation) if is_float else requantizer(T, activation, quantized != "float32")

    @njit
    def locate(table: Pointer, begin: int, end: int, g: Gemm) -> None:
        """A line of the table for each tap, then one for `y` and one for the residual."""
        pitch, taps, count = g.pitch, g.window.taps, end - begin
        locate_inputs(table, pitch, begin, end, g.window)
        for line in range(2 if g.epilogue.has_residual else 1):
            strides = g.epilogue.residual if line else g.window.y
            locate_outputs(table + (taps + line) * pitch, begin, end, g.window, strides)
        for i in range(count, count + -count % rows):  # The last tile repeats the last pixel.
            for line in range(taps + 2):
                table[line * pitch + i] = table[line * pitch + count - 1]

    @njit
    def unpacked(panel: int, first_input: int, weights: Pointer, g: Gemm) -> tuple[Pointer, int]:
        """Where a panel's filters are, from an input channel on, and how many its group has left."""
        group, column = divmod(panel * columns, g.group_panels * columns)
        first = group * g.filters.group + column * g.filters.output + first_input * g.filters.input
        return weights + first, g.outputs - column

    @njit
    def find_slab(panel: int, slab: Slab, panels: Pointer, weights: Pointer, packed: Pointer, g: Gemm) -> Pointer:
        first_tap, taps, first_input, depth = slab
        if panels:
            return panels + ((panel * g.window.taps + first_tap) * g.inputs + first_input) * columns
        source, count = unpacked(panel, first_input, weights, g)
        for i in range(taps):
            pack(packed + i * depth * columns, source + g.filters.taps[first_tap + i], depth, count, g.filters)
        return packed

    @njit
    def foresee(panel: int, number: int, filters: Pointer, weights: Pointer, g: Gemm) -> tuple[Ahead, int]:
        """What the first tile fetches while a slab is in use, and how much further on each later tile does."""
        (first_tap, taps, first_input, depth), step = slab_at(number, g), g.prefetch_step
        if not weights:
            return (filters + taps * depth * columns, step), taps * depth * step
        if g.filters.output == 1:  # The next slab's rows lie apart, so each tile runs down some of its columns.
            panels_on, following = divmod(number + 1, g.slab_taps.blocks * g.slab_inputs.blocks)
            tap, _, channel, _ = slab_at(following, g)
            source, _ = unpacked(panel + panels_on, channel, weights, g)
            return (viewed(T, source + g.filters.taps[tap]), g.row_step), step
        source, _ = unpacked(panel + 1, 0, weights, g)  # The next panel is one run, and this slab fetches its share.
        return (viewed(T, source + (first_tap * g.inputs + first_input) * columns), step), taps * depth * step

    @njit
    def convolve(
        sums: Values, x: Pointer, table: Pointer, m: int, count: int, filters: Pointer, slab: Slab, steps: Pointer,
        ahead: Ahead, g: Gemm,
    ) -> Values:  # fmt: skip
        """Add one slab's share to the tile that begins at pixel `m` of `count`, and fetch a part of the next slab."""
        (first_tap, taps, first_input, depth), (upcoming, pace) = slab, ahead
        for tap in range(first_tap, first_tap + taps):
            pixels = indirect(T, x + first_input, table + (tap * g.pitch + m))
            if skips and steps[0] < depth - depth // _LISTS_COST:
                sums = multiply_listed(sums, pixels, count - m, 1, filters, steps, (upcoming, pace))
            else:
                sums = multiply(sums, pixels, count - m, 1, filters, depth, (upcoming, pace))
            filters, upcoming = filters + depth * columns, upcoming + depth * pace
        return sums

    @njit
    def kernel(
        item: int, g: Gemm, x: Pointer, panels: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine, weights: Pointer, lists: Pointer, table: Pointer, partial: Pointer, packed: Pointer,
    ) -> None:  # fmt: skip
        if g.panels_outermost:
            item = item % g.pixels.blocks * g.panels.blocks + item // g.pixels.blocks
        block, first_panel, end_panel = peel(item, g.panels)
        begin, end = block_of(g.pixels, block)
        locate(table, begin, end, g)
        outputs, addends = table + g.window.taps * g.pitch, table + (g.window.taps + 1) * g.pitch
        last = g.slab_taps.blocks * g.slab_inputs.blocks - 1
        following, wait = viewed(T, x + (block + 1) * g.stream.block), g.stream.period

        for panel in range(first_panel, end_panel):
            group, column = divmod(panel * columns, g.group_panels * columns)
            channel, count = group * g.outputs + column, g.outputs - column
            for number in range(last + 1):
                slab = slab_at(number, g)
                filters = find_slab(panel, slab, panels, weights, packed, g)
                (upcoming, pace), per_tile = foresee(panel, number, filters, weights, g)
                for m in range(0, end - begin, rows):
                    if number == last and g.fetches_y:
                        prefetch_to_write(indirect(T, y + channel, outputs + m), T)
                    if number == last and g.epilogue.has_residual:
                        prefetch(indirect(T, residual + channel, addends + m), T)
                    sums = load_or(T, 0.0, bias, channel, count) if is_float and not number else full(T, 0.0)
                    steps = list_of(lists, (block * g.pitch + m) // rows, number, g)
                    wait -= 1
                    if wait:
                        ahead, upcoming = (upcoming, pace), upcoming + per_tile
                    else:
                        ahead, wait = (following, g.stream.pace), g.stream.period
                        following += slab[1] * slab[3] * g.stream.pace
                    sums = convolve(sums, x + group * g.inputs, table, m, end - begin, filters, slab, steps, ahead, g)
                    if skips:  # Which products are skipped depends on the tiling, and the sign of a zero must not.
                        sums += 0.0
                    waiting = strided(T, partial + m * columns, columns)
                    if number:  # Summing each slab alone keeps a long sum from drifting.
                        sums += load(T, waiting)
                    if number < last:
                        store(waiting, sums)
                    elif is_float:
                        sums = scaled(T, sums, affine, channel, count)
                        residuals = indirect(T, residual + channel, addends + m)
                        finish(sums, indirect(T, y + channel, outputs + m), residuals, count, g.epilogue)
                    else:
                        finish(sums, indirect(T, y + channel, outputs + m), residual, bias, channel, count, g.epilogue)

    return kernel
