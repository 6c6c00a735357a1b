"""The weight gradient of a channels-last convolution, as a matrix product with no im2col matrix."""

from numba import njit

from ...language import Kernel, Pointer, Tile, full, indirect, load, prefetch, prefetch_to_write, store, strided
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.indexing import block_of, peel
from ...variants import Shape
from .gemm_kernels import locate_inputs
from .geometry import WeightGradient


def backward_weight(shape: Shape, dtype: str) -> Kernel:
    """`dy^T @ im2col(x)`: a tile's rows are output channels, and its columns run on through `(tap, input)`.

    An item is a split of the pixels with a block of panels and of output channels. It packs
    one block of pixels of one panel at a time, and adds the products to its own part of `parts`,
    which is `(split, group, output, tap, input)`. The FMA units bound it, unless there are too few
    output channels to repay the packing.
    """
    T, ROW, rows, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.rows, shape.columns
    multiply = multiplier(T)

    @njit(inline="never")
    def pack(
        packed: Pointer, x: Pointer, table: Pointer, depth: int, column: int, count: int, g: WeightGradient
    ) -> None:
        """Each store may run on into the next row, which is written later."""
        first_tap, first_input = divmod(column, g.inputs)
        if first_input + count <= g.inputs:
            for i in range(depth):
                pixel = indirect(ROW, x + first_input, table + (first_tap * g.block + i))
                if not g.streams:
                    prefetch(pixel + g.next_block, ROW)
                store(packed + i * columns, load(ROW, pixel, count))
            return
        for i in range(depth):
            entry, channel, done = table + (first_tap * g.block + i), first_input, 0
            while done < count:
                pixel, run = indirect(ROW, x + channel, entry), min(g.inputs - channel, count - done)
                prefetch(pixel + g.next_block, ROW)
                store(packed + (i * columns + done), load(ROW, pixel, run))
                entry, channel, done = entry + g.block, 0, done + run

    @njit
    def kernel(
        item: int, g: WeightGradient, dy: Pointer, x: Pointer, parts: Pointer, table: Pointer, packed: Pointer
    ) -> None:
        rest, first_panel, end_panel = peel(item, g.panels)
        part, first_output, end_output = peel(rest, g.outputs)
        split, group = divmod(part, g.groups)
        begin, end = block_of(g.splits, split)
        pitch, filter_size = g.groups * g.outputs.size, g.window.taps * g.inputs

        for first in range(begin, end, g.block):
            depth = min(g.block, end - first)
            locate_inputs(table, g.block, first, first + depth, g.window)
            gradients = dy + (first * pitch + group * g.outputs.size)
            for panel in range(first_panel, end_panel):
                column, count = panel * columns, min(filter_size - panel * columns, columns)
                pack(packed, x + group * g.inputs, table, depth, column, count, g)
                later = depth * pitch if panel == first_panel else 3 * rows  # The next block, or a later tile.
                following, fetched = x + ((first + depth) * g.window.x.width + group * g.inputs + column), 0
                filters = parts + (part * g.outputs.size * filter_size + column)
                for m in range(first_output, end_output, rows):
                    outputs = strided(T, gradients + m, 1, end_output - m)
                    targets = strided(T, filters + m * filter_size, filter_size, end_output - m)
                    prefetch_to_write(targets, T)
                    ahead = (gradients + (m + later), pitch)
                    if g.streams and m % g.line >= rows and fetched < count:  # An earlier tile has that line of `dy`.
                        ahead, fetched = (following + fetched, g.window.x.width), fetched + g.line
                    sums = multiply(full(T, 0.0), outputs, end_output - m, pitch, packed, depth, ahead)
                    if first > begin:
                        sums += load(T, targets, count)
                    store(targets, sums, count)

    return kernel
