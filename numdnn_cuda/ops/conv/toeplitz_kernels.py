"""Large depthwise filters of stride 1 on `mma.sync` tensor cores, in float16 or bfloat16.

Sliding one filter row along the image's rows is a product with a banded Toeplitz matrix. A block takes
tiles of one channel, each with its halo in shared memory. A tile is eight stripes of rows, and a fragment
holds the same row of every stripe, so that one fragment serves all the rows of a stripe, each through
another filter row. That leaves the tensor cores as the bound, and memory for a filter of few rows.

A block holds one tile at a time. While it waits for the next, the multiprocessor's other blocks work.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import (
    WARP,
    Pointer,
    Registers,
    Vector,
    join,
    load,
    recast,
    registers,
    scalar,
    store,
    unroll,
    vector,
    within,
    zeros,
)
from ...language.memory import await_copies, commit_copies, copy_async
from ...language.tensor_cores import FRAGMENT, load_fragment, load_fragment_transposed, multiply_add
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.definition_kernels import Output, defined_sum
from ...skeletons.contraction.fragments import BLOCK, RUN
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...skeletons.window.geometry import Plane
from .toeplitz_geometry import STRIPES, Forward, Gradient, Layout, Tiles

_IN_FLIGHT = 8  # Loads that a thread starts before it stores the first.

Float, Words, Accumulator = vector("float32"), vector("int32", 2), vector("float32", 4)
await_all = await_copies(0)


class Corner(NamedTuple):
    image: int
    channel: int
    row: int
    column: int


@cuda.jit(device=True)
def corner_of(g: Tiles, channel: int, tile: int, tall: int, columns: int) -> Corner:
    rest, across = divmod(tile, g.across)
    image, down = divmod(rest, g.down)
    return Corner(image, channel, down * STRIPES * tall, across * columns)


@cuda.jit(device=True)
def pixel_of(plane: Plane, at: Corner, row: int, column: int) -> tuple[int, bool]:
    """The offset of a pixel that is counted from a corner, and whether it exists."""
    i, j = at.row + row, at.column + column
    offset = at.image * plane.image + at.channel * plane.channel + i * plane.row + j
    return offset, within(i, plane.height) & within(j, plane.width)


@cuda.jit(device=True)
def row_of(pair: Vector, row: int) -> Vector:
    """One of the two rows that were loaded together."""
    return join(pair[row % 2 * 2], pair[row % 2 * 2 + 1])


def _copier(V: Any, count: int, threads: int, find: Any, put: Any) -> Callable[[Pointer, Any], None]:
    """The block loads `count` vectors, each from `find(source, index)`, and calls `put(target, index, value)`."""
    batch = min(_IN_FLIGHT, ceil_div(count, threads))
    Values = registers(V, batch)

    @cuda.jit(device=True)
    def copy(target: Pointer, source: Any) -> None:
        values = zeros(Values)
        for first in range(cuda.threadIdx.x, count, batch * threads):
            for k in unroll(batch):
                address, inside = find(source, first + k * threads)
                values[k] = load(V, address, inside & (first + k * threads < count))
            for k in unroll(batch):
                if first + k * threads < count:
                    put(target, first + k * threads, values[k])

    return copy


class _Stage(NamedTuple):
    fetch: Callable[[Pointer, tuple[Pointer, Plane, Corner]], None]  # Zeros outside the image. Await it.
    row: Callable[[Pointer, int], Pointer]  # In the stripe that this thread names to ldmatrix.
    pair: Callable[[Pointer, int], Pointer]  # For a BLOCK of an even row and of the next, in all the stripes.


def _stage(dtype: str, layout: Layout, lanes: int, threads: int) -> _Stage:
    runs, count = layout.columns // lanes, layout.rows * layout.columns // lanes

    @cuda.jit(device=True)
    def start_of(row: int) -> int:
        return row * layout.pitch + row // layout.tall * layout.skew

    @cuda.jit(device=True)
    def place(tile: Pointer, index: int) -> Pointer:
        return tile + (start_of(index // runs) + index % runs * lanes)

    @cuda.jit(device=True)
    def find(source: tuple[Pointer, Plane, Corner], index: int) -> tuple[Pointer, bool]:
        offset, inside = pixel_of(source[1], source[2], index // runs, index % runs * lanes)
        return source[0] + offset, inside

    @cuda.jit(device=True)
    def put(tile: Pointer, index: int, value: Vector) -> None:
        store(place(tile, index), value)

    @cuda.jit(device=True)
    def fetch(tile: Pointer, source: tuple[Pointer, Plane, Corner]) -> None:
        for index in range(cuda.threadIdx.x, count, threads):
            address, inside = find(source, index)
            copy_async(place(tile, index), address, inside)
        commit_copies()

    @cuda.jit(device=True)
    def row(tile: Pointer, index: int) -> Pointer:
        return tile + cuda.threadIdx.x % STRIPES * start_of(layout.tall) + start_of(index)

    @cuda.jit(device=True)
    def pair(tile: Pointer, index: int) -> Pointer:
        return row(tile + ((cuda.threadIdx.x & RUN) + cuda.threadIdx.x % WARP // BLOCK * layout.pitch), index)

    return _Stage(fetch if lanes == RUN else _copier(vector(dtype, lanes), count, threads, find, put), row, pair)


def _bands(dtype: str, tiling: Forward) -> tuple[Callable[..., None], Callable[..., Vector]]:
    """A fragment's word is two neighbouring taps. The table has each filter row's every such pair, last first."""
    diagonals, last = tiling.diagonals, tiling.steps * BLOCK

    @cuda.jit(device=True)
    def find(source: tuple[Pointer, Tiles], index: int) -> tuple[Pointer, bool]:
        weight, g = source
        tap = last - index % diagonals - g.shift
        return weight + index // diagonals * g.taps.row + tap * g.taps.column, within(tap, g.taps.width)

    @cuda.jit(device=True)
    def put(table: Pointer, index: int, tap: Vector) -> None:
        store(table + 2 * index, tap)
        store(table + 2 * index + 3, tap)

    @cuda.jit(device=True)
    def band(table: Pointer, row: int, step: int) -> Vector:
        """Outputs by inputs, with the even outputs first. A thread's two are then neighbours, as are their words."""
        lane = cuda.threadIdx.x % WARP
        words = recast("int32", table) + (last - step * BLOCK + 2 * (lane // 4 - lane % 4)) + row * diagonals
        return join(load(Words, words), load(Words, words - RUN))

    return _copier(vector(dtype), tiling.height * diagonals, tiling.threads, find, put), band


def convolve(dtype: str, tiling: Forward, formula: str) -> Callable[..., None]:
    """A warp owns 16 columns of the tile. Its sums are transposed, and turn in shared memory."""
    tall, columns, height, steps, lanes = tiling
    inputs, (fill_table, band) = _stage(dtype, tiling.inputs, lanes, tiling.threads), _bands(dtype, tiling)
    Totals, Bands, V = registers(Accumulator, tall), registers(FRAGMENT, height), vector("float32", lanes)
    end = hook(dtype, 1, lanes, formula)

    @cuda.jit(device=True)
    def multiply(sums: Pointer, tile: Pointer, table: Pointer) -> bool:
        """Returns whether this thread's sums are sound. An input that is not finite shows in all 16 that it meets."""
        totals, bands, pair = zeros(Totals), zeros(Bands), zeros(FRAGMENT)
        for step in range(steps):
            for j in unroll(tall + height - 1):
                if j % 2 == 0:
                    pair = load_fragment(inputs.pair(tile + step * BLOCK, j))
                if j < height:
                    bands[j] = band(table, j, step)
                for i in unroll(tall):
                    if within(j - i, height):
                        totals[i] = multiply_add(dtype, totals[i], bands[j - i], row_of(pair, j))
        lane = cuda.threadIdx.x % WARP
        corner, witness = sums + (lane % 4 * 2 * tiling.sums_step + lane // 4 * 2), zeros(Float)
        for i in unroll(tall):
            for k in unroll(2):
                store(corner + k * tiling.sums_step + i * columns, join(totals[i][k], totals[i][k + 2]))
                witness += totals[i][k]
        return scalar(abs(witness) < math.inf)

    @cuda.jit(device=True)
    def redo(sums: Pointer, definition: Definition, at: Corner, first: int) -> None:
        """Those of this thread's sums that are NaN, term by term."""
        lane = cuda.threadIdx.x % WARP
        for index in range(4 * tall):
            stripe, i, j = lane % 4 * 2 + index % 2, index // 4, first + lane // 4 * 2 + index // 2 % 2
            place, row = sums + (stripe * tiling.sums_step + i * columns + j), at.row + stripe * tall + i
            if scalar(math.isnan(load(Float, place))):
                store(place, defined_sum(definition, Output(at.image, at.channel, 0, row, at.column + j)))

    @cuda.jit(device=True)
    def fetch(x: Pointer, g: Tiles, channel: int, tile: int) -> None:
        at = corner_of(g, channel, tile, tall, columns)
        inputs.fetch(
            cuda.shared.array(0, dtype), (x, g.source, Corner(at.image, channel, at.row - g.top, at.column - g.left))
        )

    @cuda.jit
    def kernel(x: Pointer, weight: Pointer, y: Pointer, g: Tiles, definition: Definition, epilogue: Epilogue) -> None:
        channel, part = divmod(cuda.blockIdx.x, g.parts)
        shared = cuda.shared.array(0, dtype)
        table, sums = shared + tiling.inputs.size, cuda.shared.array(0, "float32") + tiling.sums_start
        fetch(x, g, channel, part)
        factors = end.factors(epilogue, channel)
        fill_table(table, (weight + channel * g.taps.channel, g))
        for tile in range(part, g.total, g.parts.value):
            await_all()
            cuda.syncthreads()  # The inputs are here, and the last sums have been read.
            for column in range(cuda.threadIdx.x // WARP * BLOCK, columns, tiling.threads // WARP * BLOCK):
                if not multiply(sums + column, shared + column, table):
                    redo(sums, definition, corner_of(g, channel, tile, tall, columns), column)
            cuda.syncthreads()  # The sums are here, and the inputs have been read.
            if tile + g.parts.value < g.total:
                fetch(x, g, channel, tile + g.parts.value)
            at = corner_of(g, channel, tile, tall, columns)
            for index in range(cuda.threadIdx.x * lanes, STRIPES * tall * columns, tiling.threads * lanes):
                offset, inside = pixel_of(g.target, at, index // columns, index % columns)
                total = load(V, sums + (index // (tall * columns) * tiling.sums_step + index % (tall * columns)))
                end.finish(y, offset, end.affine(total, factors), epilogue, inside)

    return kernel


def correlate(dtype: str, tiling: Gradient) -> Callable[..., None]:
    """The weight gradient. A block sums `height` filter rows over one part of a channel's tiles.

    For each filter row it multiplies columns of `x` by 8 columns of `dy`, and a tap is the sum along a
    diagonal. A warp owns 16 of the former. The product's depth is the stripes, twice: 8 columns on,
    the same diagonals mean the same taps.
    """
    tall, columns, height, steps, lanes = tiling
    span = steps * BLOCK
    inputs, slopes = (_stage(dtype, layout, lanes, tiling.threads) for layout in (tiling.inputs, tiling.slopes))
    Totals, Pairs = registers(Accumulator, height), registers(FRAGMENT, (tall + 1) // 2)

    @cuda.jit(device=True)
    def multiply(totals: Registers, x: Pointer, dy: Pointer) -> None:
        pairs, quarter = zeros(Pairs), cuda.threadIdx.x % WARP // STRIPES
        for j in unroll(tall + height - 1):
            if (j % 2 == 0) & (j < tall):
                pairs[j // 2] = load_fragment_transposed(slopes.pair(dy, j))
            pixels = load_fragment_transposed(inputs.row(x + (quarter + 1) // 2 * RUN, j))
            for i in unroll(tall):
                if within(j - i, height):
                    totals[j - i] = multiply_add(dtype, totals[j - i], pixels, row_of(pairs[i // 2], i))

    @cuda.jit
    def kernel(x: Pointer, dy: Pointer, parts: Pointer, g: Tiles, chunks: Any, part_step: int) -> None:
        block, chunk = divmod(cuda.blockIdx.x, chunks)
        channel, part = divmod(block, g.parts)
        shared = cuda.shared.array(0, dtype)
        x_tile, dy_tile, sums = shared, shared + tiling.inputs.size, cuda.shared.array(0, "float32")
        totals, first, mine = zeros(Totals), chunk * height, cuda.threadIdx.x // WARP * BLOCK
        for tile in range(part, g.total, g.parts.value):
            at = corner_of(g, channel, tile, tall, columns)
            inputs.fetch(x_tile, (x, g.source, Corner(at.image, channel, at.row + first - g.top, at.column - g.left)))
            slopes.fetch(dy_tile, (dy, g.target, at))
            await_all()
            cuda.syncthreads()
            for column in range(0, columns, BLOCK):
                multiply(totals, x_tile + column + mine, dy_tile + column)
            cuda.syncthreads()

        lane = cuda.threadIdx.x % WARP
        corner = sums + (lane % 4 * 2 * tiling.sums_step + lane // 4 + mine)
        for r in unroll(height):
            for k in unroll(4):
                store(corner + (r * RUN + k % 2) * tiling.sums_step + k // 2 * RUN, totals[r][k])
        cuda.syncthreads()
        taps = parts + part * part_step + channel * g.taps.channel
        for index in range(cuda.threadIdx.x, height * span, tiling.threads):
            r, s = index // span, index % span
            if (first + r < g.taps.height) & (s < g.taps.width):
                total = zeros(Float)
                for n in unroll(RUN):
                    total += load(Float, sums + (r * RUN + n) * tiling.sums_step + g.shift + s + n)
                store(taps + (first + r) * g.taps.row + s * g.taps.column, total)

    return kernel


def mend(tall: int, columns: int, threads: int) -> Callable[..., None]:
    """Where a tile overhangs `dy`, its zeros may have met a NaN or an infinity of `x` in `correlate`.

    A thread takes one tap of one part, and sums it again if it is NaN. `correlate` has no register to spare for that.
    """

    @cuda.jit(device=True)
    def tap_sum(x: Pointer, dy: Pointer, g: Tiles, channel: int, part: int, tap: int) -> Vector:
        total, down, across = zeros(Float), tap // g.taps.width - g.top, tap % g.taps.width + g.shift - g.left
        for tile in range(part, g.total, g.parts.value):
            at, own = corner_of(g, channel, tile, tall, columns), zeros(Float)
            for index in range(STRIPES * tall * columns):
                slope, is_output = pixel_of(g.target, at, index // columns, index % columns)
                pixel, is_input = pixel_of(g.source, at, index // columns + down, index % columns + across)
                if is_output & is_input:
                    own += load(Float, dy + slope) * load(Float, x + pixel)
                if scalar(math.isnan(own)):
                    return own
            total += own
        return total

    @cuda.jit
    def kernel(x: Pointer, dy: Pointer, parts: Pointer, g: Tiles, taps: Any, channels: Any, count: int) -> None:
        index = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if scalar(math.isnan(load(Float, parts + index, index < count))):
            rest, tap = divmod(index, taps)
            part, channel = divmod(rest, channels)
            store(parts + index, tap_sum(x, dy, g, channel, part, tap))

    return kernel
