"""Finds the results that Winograd's transforms may have spoilt, and computes those directly.

The transforms mix all of a patch, so each result gets the rounding error of the whole patch, and its NaNs. That
error is in proportion to a *scale*: for an output, the total size of the products that are transformed back, and for a
weight's gradient, the product of its two channels' largest values. A result is sound if it is finite and the scale is
not far above the total size of its own terms. Those are added up only for a *faint* result, one that is tiny beside
the scale, and only until they are enough. No verdict depends on how work is shared among threads.
"""

import math
from collections.abc import Callable

from numba import njit

from ...encoding import PADDING
from ...language import (
    Pointer,
    Tile,
    Values,
    column_bits,
    full,
    indirect,
    largest,
    load,
    local,
    maximum,
    minimum,
    splat,
    store,
    strided,
    total,
    where,
)
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.indexing import Row, offset
from ...skeletons.window.geometry import Sliding
from ...skeletons.window.kernels import inside, source
from ...variants import Shape
from .gemm_kernels import packer
from .geometry import LONGEST_RUN, WIDTH, Winograd, WinogradGradient

Operands = tuple[Pointer, int, Pointer, int]  # `dy` and `x`, each with its number of channels.
Strip = tuple[int, int, int, int, int]  # An image, and the top, bottom, left and right of some outputs in it.

_UNEVEN = 32  # A patch is not transformed if its largest value is so many times that of one of its windows.
_HEADROOM = 16  # Transforming back multiplies by less, so it cannot overflow unless this times the scale does.
# As shares of the scale: what is faint, and what terms are enough. Of ordinary results one in a thousand is faint,
# and a few dozen terms clear it.
_FAINT_F2, _FAINT_F4, _ENOUGH = 2.0**-12, 2.0**-16, 2.0**-8
_FAINT_GRADIENT, _ENOUGH_GRADIENT = 2.0**-12, 2.0**-10
# Where fewer weights than this outweigh the rest of a filter, a result's terms may all be as small as it is.
_FEW_WEIGHTS, _FAINT_FEW = 8, 2.0**-9
# A channel's peak is lone if the channel's total is below so many peaks. One term then makes each of its results and
# the errors do not average out, so its scale is taken to be larger.
_LONE, _LONE_SCALE = 1.25, 16


@njit
def corner(patch: int, size: int, g: Winograd | WinogradGradient) -> tuple[Row, int]:
    rest, column = divmod(patch, g.patch_columns)
    image, row = divmod(rest, g.patch_rows)
    return (image, 0, row * size), column * size


@njit
def _strip(patch: int, count: int, size: int, g: Winograd | WinogradGradient) -> Strip:
    """The outputs of `count` patches side by side, as far as the image goes."""
    (image, _, top), left = corner(patch, size, g)
    return image, top, min(top + size, g.window.height.outputs), left, min(left + count * size, g.window.width.outputs)


@njit
def _under(image: int, h: int, w: int, tap: int, g: Winograd | WinogradGradient) -> int:
    """The offset in `x` of the pixel that a tap of an output reads, or PADDING."""
    window = g.window
    row, column = source(window.height, h, tap // WIDTH), source(window.width, w, tap % WIDTH)
    at = offset(window.x, (image, 0, row)) + column * window.x.width
    return at if inside(window.height, row) & inside(window.width, column) else PADDING


@njit
def _seen(strip: Strip, tap: int, window: Sliding) -> tuple[Strip, int]:
    """The outputs at which a tap is not on padding, and how far on in `x` it reads."""
    (image, top, bottom, left, right), H, W = strip, window.height, window.width
    down, across = source(H, 0, tap // WIDTH), source(W, 0, tap % WIDTH)
    strip = image, max(top, -down), min(bottom, H.inputs - down), max(left, -across), min(right, W.inputs - across)
    return strip, down * window.x.height + across * window.x.width


def patch_judge(size: int, lanes: int, dtype: str) -> Callable[..., bool]:
    """Whether each window of a patch of `x` holds a value near the patch's largest, from the peaks of its pixels.

    This is stricter than the outputs' test, and sees large values whose products cancel. It cannot do alone, since
    a filter may ignore the channel that makes the windows alike. Nor may one peak outweigh all its window's others:
    the result is then nearly one term, whose weight may be tiny.
    """
    span = size + WIDTH - 1
    SPAN, ONE, SUMS = (Tile(rows, 1, lanes, dtype) for rows in (span, 1, size * span))

    @njit(inline="never")
    def is_even(patch: int, peaks: Pointer, g: Winograd) -> bool:
        (_, top, bottom, left, right), highest, sums = _strip(patch, 1, size, g), full(SPAN, 0.0), local(SUMS)
        for row in range(size):  # Each row becomes the peaks of the three from there on.
            line = strided(SPAN, peaks + row * span * lanes, lanes)
            own, second, third = load(SPAN, line), load(SPAN, line + span * lanes), load(SPAN, line + 2 * span * lanes)
            three = maximum(own, maximum(second, third))
            store(line, three)
            store(strided(SPAN, sums + row * span * lanes, lanes), own + second + third)
            highest = maximum(three, highest)
        least, even = full(ONE, largest(highest)) * (1 / _UNEVEN), True
        for row in range(bottom - top):
            for column in range(right - left):
                at, near = peaks + (row * span + column) * lanes, sums + (row * span + column) * lanes
                window = maximum(load(ONE, at), maximum(load(ONE, at + lanes), load(ONE, at + 2 * lanes)))
                together = total(load(ONE, near) + load(ONE, near + lanes) + load(ONE, near + 2 * lanes))
                even &= (column_bits(window >= least) != 0) & (column_bits(window + window > together) == 0)
        return even

    return is_even


@njit
def faint_shares(T: Tile, size: int, sizes: Pointer, count: int, g: Winograd) -> Values:
    """For `count` filters, from the sums of their weights' magnitudes and squares."""
    magnitudes, squares = load(T, sizes, count), load(T, sizes + g.outputs, count)
    usual = full(T, _FAINT_F4 if size == 4 else _FAINT_F2)
    return where(magnitudes * magnitudes < squares * _FEW_WEIGHTS, _FAINT_FEW, usual)


def output_judge(size: int, shape: Shape, dtype: str) -> Callable[..., bool]:
    """Whether a patch's `sums`, which are `(pixel, column)`, are sound for `count` filters."""
    lanes, columns = shape.lanes, shape.columns
    SIZE, ONE = Tile(size, 1, lanes, dtype), Tile(1, 1, lanes, dtype)

    @njit
    def spend(credit: int, needed: float, image: int, h: int, w: int, x: Pointer, weights: Pointer, g: Winograd) -> int:
        """What is left of `credit` when each term costs one, or -1 if the terms are not enough."""
        for tap in range(WIDTH * WIDTH):
            at = _under(image, h, w, tap, g)
            for c in range(0 if at == PADDING else g.inputs):
                needed -= abs(x[at + c] * weights[g.filters.taps[tap] + c * g.filters.input])
                credit -= 1
                if needed <= 0:
                    return credit
        return -1

    @njit(inline="never")
    def clears(
        strip: Strip, sums: Pointer, scales: Pointer, faints: Pointer, x: Pointer, weights: Pointer, g: Winograd
    ) -> bool:
        """For one vector of filters. It gives up once it has taken a fair part of the direct product's time."""
        (image, top, bottom, left, right), credit = strip, size * WIDTH * max(g.inputs, 64)
        limits = load(ONE, scales) * load(ONE, faints)
        for h in range(top, bottom):
            for w in range(left, right):
                suspects, o = column_bits(abs(load(ONE, sums + ((h - top) * size + w - left) * columns)) < limits), 0
                while suspects >> o:
                    if suspects >> o & 1:
                        credit = spend(credit, scales[o] * _ENOUGH, image, h, w, x, weights + o * g.filters.output, g)
                        if credit < 0:
                            return False
                    o += 1
        return True

    @njit
    def is_sound(
        patch: int, sums: Pointer, scales: Pointer, faints: Pointer, x: Pointer, weights: Pointer, count: int,
        g: Winograd,
    ) -> bool:  # fmt: skip
        strip = _strip(patch, 1, size, g)
        _, top, bottom, left, right = strip
        for c in range(0, count, lanes):
            scale, least = load(SIZE, scales + c), full(SIZE, math.inf)
            if column_bits(scale * _HEADROOM < math.inf) != (1 << lanes) - 1:
                return False
            pixels = strided(SIZE, sums + c, columns, right - left)
            for row in range(bottom - top):
                least = minimum(least, abs(load(SIZE, pixels + row * size * columns)))
            any_faint = column_bits(least < scale * load(SIZE, faints + c)) != 0
            filters = weights + c * g.filters.output
            if any_faint and not clears(strip, sums + c, scales + c, faints + c, x, filters, g):
                return False
        return True

    return is_sound


def direct_convolver(size: int, shape: Shape, dtype: str) -> Callable[..., None]:
    """The `sums` of a list of patches, as `(patch, pixel, column)`, for one panel's filters where they lie."""
    T, rows, columns = Tile(*shape, dtype), shape.rows, shape.columns
    multiply, pack, area = multiplier(T), packer(shape, dtype), size * size

    @njit(inline="never")
    def convolve(
        sums: Pointer, patches: Pointer, length: int, x: Pointer, weights: Pointer, count: int, table: Pointer,
        packed: Pointer, g: Winograd,
    ) -> None:  # fmt: skip
        pixels = length * area
        for i in range(pixels, pixels + -pixels % rows):
            table[i] = PADDING
        for tap in range(WIDTH * WIDTH):
            for i in range(length):
                (image, _, top), left = corner(patches[i], size, g)
                for pixel in range(area):
                    table[i * area + pixel] = _under(image, top + pixel // size, left + pixel % size, tap, g)
            for first in range(0, g.inputs, LONGEST_RUN):
                depth = min(g.inputs - first, LONGEST_RUN)
                pack(packed, weights + (g.filters.taps[tap] + first * g.filters.input), depth, count, g.filters)
                for m in range(0, pixels, rows):
                    inputs, targets = indirect(T, x + first, table + m), strided(T, sums + m * columns, columns)
                    some = multiply(full(T, 0.0), inputs, rows, 1, packed, depth, (packed, 0))
                    store(targets, some + load(T, targets) if tap + first else some)

    return convolve


@njit
def weigh(peaks: Pointer, count: int, copies: int) -> None:
    """From each channel's peak to its factor of the scale. Totals follow, with a pixel up to `copies` times."""
    for c in range(count):
        if peaks[count + c] < _LONE * copies * peaks[c]:
            peaks[c] *= _LONE_SCALE


def gradient_mender(size: int, shape: Shape, dtype: str) -> Callable[..., None]:
    """Checks the gradient of a tile's width of filters over the patches from `begin` up to `end`, and mends it.

    What is redone is one tap of one input channel, for all those filters: a channel that is active only along an edge
    is ordinary, and leaves some taps with no terms. A tile's rows are such channels, and its columns are outputs.
    """
    T, ONE, (rows, _, lanes), columns = Tile(*shape, dtype), Tile(1, 1, shape.lanes, dtype), shape, shape.columns
    taps, area, run = WIDTH * WIDTH, size * size, LONGEST_RUN // (size * size)
    TAPS = ONE.with_rows(taps)

    @njit(inline="never")
    def spend(
        credit: int, scale: float, dy: Pointer, x: Pointer, tap: int, begin: int, end: int, g: WinogradGradient
    ) -> int:
        """What is left of `credit` when each term costs one, or -1 if the terms that it buys are not enough."""
        needed, window = scale * _ENOUGH_GRADIENT, g.window
        for patch in range(begin, min(end, begin + credit // area)):
            (image, top, bottom, left, right), shift = _seen(_strip(patch, 1, size, g), tap, window)
            for h in range(top, bottom):
                gradients, pixels = dy + offset(window.y, (image, 0, h)), x + (offset(window.x, (image, 0, h)) + shift)
                for w in range(left, right):
                    needed -= abs(gradients[w * window.y.width] * pixels[w * window.x.width])
            if needed <= 0:
                return credit - (patch + 1 - begin) * area
        return -1

    @njit
    def judge(
        filters: Pointer, operands: Operands, dy_peaks: Pointer, x_peaks: Pointer, begin: int, end: int,
        credits: Pointer, g: WinogradGradient,
    ) -> None:  # fmt: skip
        """Leave a negative credit for each tap and input that is not sound in all the filters."""
        (dy, outputs, x, inputs), pitch = operands, g.inputs.block + rows
        for i in range(taps * pitch):
            credits[i] = max((end - begin) // 8, 16) * area  # Redoing it costs about as much.
        for o in range(outputs):
            for c in range(0, inputs, lanes):
                results = filters + (o * taps * g.inputs.size + c)
                values = abs(load(TAPS, strided(TAPS, results, g.inputs.size), inputs - c))
                limits = load(TAPS, x_peaks + c) * (dy_peaks[o] * _FAINT_GRADIENT)
                suspects, lane = column_bits((values < limits) | (values * 0.0 != 0.0)), 0
                while suspects >> lane:
                    scale = x_peaks[c + lane] * dy_peaks[o]
                    for tap in range(taps if suspects >> lane & 1 else 0):
                        value, credit = abs(results[tap * g.inputs.size + lane]), credits + (tap * pitch + c + lane)
                        if not value + scale < math.inf:
                            credit[0] = -1
                        elif value < scale * _FAINT_GRADIENT:
                            credit[0] = spend(credit[0], scale, dy + o, x + (c + lane), tap, begin, end, g)
                    lane += 1

    @njit(inline="never")
    def correlate(
        sums: Pointer, channels: Pointer, length: int, strip: Strip, tap: int, operands: Operands, g: WinogradGradient
    ) -> None:
        (dy, outputs, x, _), window = operands, g.window
        (image, top, bottom, left, right), shift = _seen(strip, tap, window)
        for m in range(0, length, rows):
            inputs, some = indirect(T, x + shift, channels + m), full(T, 0.0)
            for h in range(top, bottom):
                gradients, pixels = dy + offset(window.y, (image, 0, h)), inputs + offset(window.x, (image, 0, h))
                for w in range(left, right):
                    some += load(T, gradients + w * window.y.width, outputs) * splat(T, pixels + w * window.x.width)
            targets = strided(T, sums + m * columns, columns)
            store(targets, load(T, targets) + some)

    @njit(inline="never")
    def mend(
        filters: Pointer, operands: Operands, dy_peaks: Pointer, x_peaks: Pointer, begin: int, end: int,
        lists: Pointer, sums: Pointer, g: WinogradGradient,
    ) -> None:  # fmt: skip
        judge(filters, operands, dy_peaks, x_peaks, begin, end, lists, g)
        (_, outputs, _, inputs), pitch, patch = operands, g.inputs.block + rows, end
        for tap in range(taps):  # A tap's credits become its list of channels, whose last entry is its length.
            channels, length = lists + tap * pitch, 0
            for c in range(inputs):
                if channels[c] < 0:
                    channels[length], length, patch = c, length + 1, begin
            for i in range(length, length + -length % rows):
                channels[i] = 0
            for i in range(0, (length + -length % rows) * columns, lanes):
                store(sums + (tap * pitch * columns + i), full(ONE, 0.0))
            channels[pitch - 1] = length
        while patch < end:
            count = min(min(end - patch, run), g.patch_columns - patch % g.patch_columns)
            strip, patch = _strip(patch, count, size, g), patch + count
            for tap in range(taps):
                channels = lists + tap * pitch
                correlate(sums + tap * pitch * columns, channels, channels[pitch - 1], strip, tap, operands, g)
        for tap in range(taps):
            for i in range(tap * pitch, tap * pitch + lists[(tap + 1) * pitch - 1]):
                for o in range(outputs):
                    filters[(o * taps + tap) * g.inputs.size + lists[i]] = sums[i * columns + o]

    return mend
