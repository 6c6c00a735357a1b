"""Winograd's F(size × size, 3 × 3) for channels-last images: `A^T [(G w G^T) * (B^T x B)] A`.

`winograd_guard_kernels` finds the results that the transforms may have spoilt, and computes those directly.
"""

from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    cropped,
    full,
    largest_by_column,
    load,
    local,
    maximum,
    padded,
    prefetch,
    prefetch_to_write,
    row_transform,
    store,
    strided,
)
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.epilogue.kernels import Affine, epilogue, load_or, scaled
from ...skeletons.indexing import block_of, offset, peel
from ...variants import Shape
from .geometry import WIDTH, Winograd, WinogradGradient
from .winograd_filter_kernels import Matrix, filter_fetcher, filter_transformer, toom_cook, transposed
from .winograd_guard_kernels import (
    corner,
    direct_convolver,
    faint_shares,
    gradient_mender,
    output_judge,
    patch_judge,
    weigh,
)

Results = tuple[Pointer, Pointer, Pointer, Affine]  # Bias, residual, `y` and any scales.
Weights = tuple[Pointer, Pointer, Pointer]  # Transformed panels, or else the filters and room to transform a slab.


def _analyser(
    matrix: Matrix, size: int, lanes: int, dtype: str, by_pixel: bool = False, of_outputs: bool = False, least: int = 0
) -> Callable[..., None]:
    """`matrix @ patch @ matrix^T`, for a patch of `x` or else one of outputs, with zeros beyond the image.

    Zeros also fill it up to `least` channels, since what memory held might be subnormal, and so slow to multiply.
    `peaks` keeps each channel's largest magnitude, and then their totals. If `by_pixel`, it instead keeps the largest
    of each pixel of this patch, as `(row, column, lane)`.
    """
    span, side, transform = len(matrix), len(matrix[0]), row_transform(matrix)
    SPAN, SIDE, SIZE, ONE = (Tile(rows, 1, lanes, dtype) for rows in (span, side, size, 1))
    add_rows = row_transform([[1] * side])
    HALF = Tile(span, side, lanes, dtype)  # A patch that has been transformed along one axis.

    def analyse(
        patch: int, pixels: Pointer, channels: int, spectrum: Pointer, plane: int, peaks: Pointer,
        g: Any,
    ) -> None:  # fmt: skip
        (image, _, top), left = corner(patch, size, g)
        H, W, half = g.window.height, g.window.width, local(HALF)
        if of_outputs:
            strides, height, width = g.window.y, H.outputs, W.outputs
        else:
            strides, height, width, top, left = g.window.x, H.inputs, W.inputs, top - H.before, left - W.before
        for c in range(0, max(channels, least), lanes):
            highest = sizes = full(SIDE, 0.0)
            for row in range(side):
                line = pixels + (offset(strides, (image, 0, top + row)) + c)
                length = width if (top + row >= 0) & (top + row < height) else 0
                prefetch(strided(SIZE, line + (left + side) * strides.width, strides.width))  # The next patch's.
                values = load(SIDE, padded(SIDE, line, strides.width, left, 1, length), channels - c)
                store(strided(SPAN, half + row * lanes, side * lanes), transform(values))
                if by_pixel:
                    known = strided(SIDE, peaks + row * side * lanes, lanes)
                    store(known, maximum(abs(values), load(SIDE, known)))
                else:
                    highest, sizes = maximum(highest, abs(values)), sizes + abs(values)
            if not by_pixel:
                totals = peaks + (c + (g.outputs.block if of_outputs else g.inputs.block))
                store(peaks + c, maximum(load(ONE, peaks + c), largest_by_column(highest)))
                store(totals, load(ONE, totals) + add_rows(sizes))
            for column in range(span):
                values = load(SIDE, strided(SIDE, half + column * side * lanes, lanes))
                store(strided(SPAN, spectrum + (column * plane + c), span * plane), transform(values))

    return analyse


def forward(shape: Shape, dtype: str, size: int, activation: str) -> Kernel:
    """An item is a block of output patches with a block of weight panels, and all three stages are fused.

    It transforms its patches' inputs into `spectra`. For each panel it then does one matrix
    product per coefficient, into `products`, and transforms those back. The products bound the
    speed. Transformed `panels` are (span / 3)² times the filters' size, so with few patches there are none,
    and the item transforms a slab of `weights` at a time, which stays in the cache.
    """
    span, (rows, _, lanes), columns = size + WIDTH - 1, shape, shape.columns
    T, SPAN, SIZE = Tile(*shape, dtype), Tile(span, 1, lanes, dtype), Tile(size, 1, lanes, dtype)
    HALF = Tile(span, span, lanes, dtype)  # A patch that has been transformed along one axis.
    ROW, SUMS, transforms = T.with_rows(1), T.with_rows(size * size), toom_cook(size)
    transform_input = njit(_analyser(transforms.inputs, size, lanes, dtype, by_pixel=True))
    from_spectrum, add_rows = row_transform(transforms.outputs), row_transform([[1] * span])
    multiply, finish = multiplier(T, hungry=True), epilogue(SIZE, activation)
    is_even, is_sound = patch_judge(size, lanes, dtype), output_judge(size, shape, dtype)
    convolve_directly = direct_convolver(size, shape, dtype)

    transform_filters, fetch_filters = filter_transformer(shape, dtype, size), filter_fetcher(shape, dtype)

    @njit
    def multiply_slab(
        products: Pointer, spectra: Pointer, count: int, panel: int, slab: int, operands: Weights, g: Winograd
    ) -> None:
        """Add one block of inputs to the products of `count` patches, and fetch the next block's filters."""
        (panels, weights, filters), (first, last) = operands, block_of(g.slabs, slab)
        source, depth = weights + (panel * columns * g.filters.output + first * g.filters.input), last - first
        if panels:
            filters = panels + panel * span * span * g.filter_plane
        else:
            transform_filters(filters, g.filter_plane, source, depth, g.outputs - panel * columns, g.filters)
        next_panel = weights + (panel + 1) * columns * g.filters.output
        following = source + depth * g.filters.input if last < g.inputs else next_panel
        for coefficient in range(span * span):
            spectrum = spectra + (slab * span * span + coefficient) * g.plane
            if not panels:
                fetch_filters(following, g.slabs.block, coefficient, span * span, g.filters)
            upcoming = filters + g.filter_plane if panels else spectrum + g.plane
            for m in range(0, count, rows):
                patches = strided(T, spectrum + m * g.slabs.block, g.slabs.block, count - m)
                targets = strided(T, products + (coefficient * g.product_plane + m * columns), columns)
                sums, ahead = load(T, targets) if slab else full(T, 0.0), (upcoming, g.prefetch_step)
                store(targets, multiply(sums, patches, count - m, 1, filters, depth, ahead))
                upcoming += depth * g.prefetch_step
            filters += g.filter_plane

    @njit
    def transform_output(sums: Pointer, scales: Pointer, product: Pointer, count: int, g: Winograd) -> None:
        half, plane = local(HALF), g.product_plane
        for c in range(0, count, lanes):
            sizes = full(SPAN, 0.0)
            for column in range(span):
                values = load(SPAN, strided(SPAN, product + (column * plane + c), span * plane))
                store(strided(SIZE, half + column * lanes, span * lanes), from_spectrum(values))
                sizes += abs(values)
            store(scales + c, add_rows(sizes))
            for row in range(size):
                values = from_spectrum(load(SPAN, strided(SPAN, half + row * span * lanes, lanes)))
                store(strided(SIZE, sums + (row * size * columns + c), columns), values)

    @njit
    def write(patch: int, sums: Pointer, channel: int, results: Results, g: Winograd) -> None:
        (bias, residual, y, affine), window, e = results, g.window, g.epilogue
        ((image, _, top), left), width = corner(patch, size, g), window.width.outputs
        for row in range(min(size, window.height.outputs - top)):
            line = (image, 0, top + row)
            for c in range(channel, min(channel + columns, g.outputs), lanes):
                values = load(SIZE, strided(SIZE, sums + (row * size * columns + c - channel), columns))
                targets = cropped(SIZE, y + (offset(window.y, line) + c), window.y.width, left, 1, width)
                residuals = padded(SIZE, residual + (offset(e.residual, line) + c), e.residual.width, left, 1, width)
                prefetch_to_write(targets + size * window.y.width)
                values = scaled(SIZE, values + load_or(SIZE, 0.0, bias, c, g.outputs - c), affine, c, g.outputs - c)
                finish(values, targets, residuals, g.outputs - c, e)

    @njit
    def kernel(
        item: int, g: Winograd, x: Pointer, panels: Pointer, bias: Pointer, residual: Pointer, y: Pointer,
        affine: Affine, weights: Pointer, sizes: Pointer, even: Pointer, spoilt: Pointer, table: Pointer,
        packed: Pointer, spectra: Pointer, products: Pointer, room: Pointer,
    ) -> None:  # fmt: skip
        block, first_panel, end_panel = peel(item, g.panels)
        (begin, end), results, evens, unevens = block_of(g.patches, block), (bias, residual, y, affine), 0, 0
        peaks, sums, scales, faints = local(HALF), local(SUMS), local(T), local(ROW)
        for patch in range(begin, end):
            store(strided(HALF, peaks, span * lanes), full(HALF, 0.0))
            for slab in range(g.slabs.blocks):
                first, last = block_of(g.slabs, slab)
                spectrum = spectra + (slab * span * span * g.plane + evens * g.slabs.block)
                transform_input(patch, x + first, last - first, spectrum, g.plane, peaks, g)
            if is_even(patch, peaks, g):
                even[evens], evens = patch, evens + 1
            else:
                spoilt[unevens], unevens = patch, unevens + 1
        for panel in range(first_panel, end_panel):
            for slab in range(g.slabs.blocks):
                multiply_slab(products, spectra, evens, panel, slab, (panels, weights, room), g)
            channel, count, redone = panel * columns, min(g.outputs - panel * columns, columns), unevens
            given = weights + channel * g.filters.output
            store(faints, faint_shares(ROW, size, sizes + channel, count, g))
            for i in range(evens):
                transform_output(sums, scales, products + i * columns, count, g)
                if is_sound(even[i], sums, scales, faints, x, given, count, g):
                    write(even[i], sums, channel, results, g)
                else:
                    spoilt[redone], redone = even[i], redone + 1
            if redone:
                convolve_directly(products, spoilt, redone, x, given, count, table, packed, g)
                for i in range(redone):
                    write(spoilt[i], products + i * size * size * columns, channel, results, g)

    return kernel


def backward_weight(shape: Shape, dtype: str, size: int) -> Kernel:
    """`G^T [sum of (A dy A^T) * (B^T x B) over the patches] G`, into `parts`, which is `(split, output, tap, input)`.

    An item is a split of the patches with a block of input and of output channels. It transforms a
    block of patches of `x`, and then of `dy` for a chunk of channels at a time. A tile's rows are
    outputs and its columns are inputs. Its products for all the coefficients are transformed back
    at once, so they never leave the cache. The products bound the speed.
    """
    span, (rows, _, lanes), columns = size + WIDTH - 1, shape, shape.columns
    T, SPAN, TAPS = Tile(*shape, dtype), Tile(span, 1, lanes, dtype), Tile(WIDTH, 1, lanes, dtype)
    HALF = Tile(WIDTH, span, lanes, dtype)
    transforms, multiply = toom_cook(size), multiplier(T)
    transform_input = njit(inline="never")(_analyser(transforms.inputs, size, lanes, dtype, least=columns))
    transform_gradient = njit(inline="never")(
        _analyser(transposed(transforms.outputs), size, lanes, dtype, of_outputs=True)
    )
    to_taps = row_transform(transposed(transforms.filters))
    mend = gradient_mender(size, shape, dtype)

    @njit(inline="never")
    def add_to_filter(product: Pointer, taps: Pointer, count: int, fresh: bool, g: WinogradGradient) -> None:
        """Transform one row of the tiles back, for `count` input channels."""
        half, plane, inputs = local(HALF), g.product_plane, g.inputs.size
        for c in range(0, count, lanes):
            for column in range(span):
                values = load(SPAN, strided(SPAN, product + (column * plane + c), span * plane))
                store(strided(TAPS, half + column * lanes, span * lanes), to_taps(values))
            for row in range(WIDTH):
                sums = to_taps(load(SPAN, strided(SPAN, half + row * span * lanes, lanes)))
                targets = strided(TAPS, taps + (row * WIDTH * inputs + c), inputs)
                prefetch_to_write(targets + rows * WIDTH * WIDTH * inputs)  # The next tile's.
                store(targets, sums if fresh else sums + load(TAPS, targets, count - c), count - c)

    @njit
    def correlate(dy: Pointer, count: int, x: Pointer, depth: int, products: Pointer, g: WinogradGradient) -> None:
        """A tile for each coefficient, from the spectra of `depth` patches."""
        for coefficient in range(span * span):
            outputs, panel = strided(T, dy + coefficient * g.dy_plane, 1, count), x + coefficient * g.x_plane
            ahead = dy + (coefficient + 1) * g.dy_plane, g.chunk
            sums = multiply(full(T, 0.0), outputs, count, g.chunk, panel, depth, ahead)
            store(strided(T, products + coefficient * g.product_plane, columns), sums)

    @njit
    def kernel(
        item: int, g: WinogradGradient, dy: Pointer, x: Pointer, parts: Pointer, x_spectra: Pointer,
        dy_spectra: Pointer, products: Pointer, x_peaks: Pointer, dy_peaks: Pointer, lists: Pointer, sums: Pointer,
    ) -> None:  # fmt: skip
        rest, first_input, end_input = peel(item, g.inputs)
        split, first_output, end_output = peel(rest, g.outputs)
        (begin, end), inputs = block_of(g.splits, split), end_input - first_input
        filter_size = WIDTH * WIDTH * g.inputs.size
        filters = parts + (split * g.outputs.size * filter_size + first_input)
        for c in range(2 * g.inputs.block):
            x_peaks[c] = 0.0
        for c in range(2 * g.outputs.block):
            dy_peaks[c] = 0.0

        for first in range(begin, end, g.block):
            depth = min(g.block, end - first)
            for i in range(depth):
                for c in range(0, inputs, columns):
                    spectrum, count = x_spectra + (c * g.block + i * columns), min(inputs - c, columns)
                    transform_input(first + i, x + (first_input + c), count, spectrum, g.x_plane, x_peaks + c, g)
            for output in range(first_output, end_output, g.chunk):
                outputs = min(g.chunk, end_output - output)
                peaks = dy_peaks + (output - first_output)
                for i in range(depth):
                    transform_gradient(first + i, dy + output, outputs, dy_spectra + i * g.chunk, g.dy_plane, peaks, g)
                for c in range(0, inputs, columns):
                    for m in range(0, outputs, rows):
                        correlate(dy_spectra + m, outputs - m, x_spectra + c * g.block, depth, products, g)
                        for row in range(min(outputs - m, rows)):
                            taps, count = filters + ((output + m + row) * filter_size + c), min(inputs - c, columns)
                            add_to_filter(products + row * columns, taps, count, first == begin, g)
        weigh(x_peaks, g.inputs.block, 4)  # The patches of `x` overlap.
        weigh(dy_peaks, g.outputs.block, 1)
        for output in range(first_output, end_output, columns):
            operands = (dy + output, min(end_output - output, columns), x + first_input, inputs)
            peaks = dy_peaks + (output - first_output)
            mend(filters + output * filter_size, operands, peaks, x_peaks, begin, end, lists, sums, g)

    return kernel
