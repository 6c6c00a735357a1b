"""3×3 convolution with groups of 4 to 32 channels, on `mma.sync`, in float16 or bfloat16.

The images lie side by side in a mosaic, so that small ones fill a fragment's 16 pixels. A block takes a slab
of channels and walks down a strip of the mosaic, with the next rows and their halo on the way to shared
memory. A warp owns 16 filters and 16 columns. It reads each row at three shifts, and each fragment
serves all three filter rows. So a pixel comes from global memory about once, and that is the bound,
but for groups of 32, where the tensor cores take as long.

Stride 2 runs as stride 1, with gaps between the pixels of `y` or `dy`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from ...language import (
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    lane_sum,
    load,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.memory import await_copies, commit_copies, copy_async
from ...language.tensor_cores import ACCUMULATOR, FRAGMENT, load_fragment, load_fragment_transposed, multiply_add
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.definition_kernels import Output, mender
from ...skeletons.contraction.fragments import BLOCK, RUN
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from .halo_geometry import HALO, RUNS, SIZE, SLAB, STAGES, TAPS, Filters, Forward, Gradient, Mosaic, Variant
from .mosaic_kernels import (
    AHEAD,
    Job,
    column_of,
    fetch,
    fetch_inputs,
    following,
    has_row,
    job_of,
    pixel_of,
    place,
    transposed_corner,
    warp_corner,
)

Word, Quad = vector("int32"), vector("float32", 4)
await_table, await_row, await_all = await_copies(AHEAD), await_copies(AHEAD - 1), await_copies(0)


def _table(dtype: str, tiling: Forward, variant: Variant) -> tuple[Callable[..., None], Callable[..., Vector]]:
    """A slab's block-diagonal weight. A line is a filter's taps, or if transposed an input channel's."""
    lanes, group, bundle, pitch = variant.lanes, tiling.group, tiling.bundle, tiling.table_pitch
    V = vector(dtype, lanes)

    @cuda.jit(device=True)
    def move(target: Pointer, source: Pointer, inside: bool) -> None:
        store(target, load(V, source, inside))

    copy = copy_async if lanes == RUN else move

    @cuda.jit(device=True)
    def fill_table(table: Pointer, weight: Pointer, w: Filters, first: int, channels: int) -> None:
        for index in range(cuda.threadIdx.x * lanes, SLAB * bundle, tiling.threads * lanes):
            line, k = index // bundle, index % bundle
            source = weight + (first + line) // group * w.group + line % group * w.outer + k % group * w.inner
            inside = (line % bundle // group == k // group) & (first + line < channels)
            for tap in unroll(TAPS):
                offset = tap // SIZE * w.row + tap % SIZE * w.column
                copy(table + (line * pitch + k) + tap * bundle, source + offset, inside)
        commit_copies()

    @cuda.jit(device=True)
    def by_filter(table: Pointer, tap: int, step: int) -> Vector:
        line, k = warp_corner()[1] + cuda.threadIdx.x % BLOCK, cuda.threadIdx.x % WARP // BLOCK * RUN
        return load_fragment(table + (line * pitch + k) + (tap * bundle + step * BLOCK))

    @cuda.jit(device=True)
    def by_channel(table: Pointer, tap: int, step: int) -> Vector:
        mine, (depth, row) = warp_corner()[1], transposed_corner()
        corner = table + ((mine // bundle * bundle + depth) * pitch + mine % bundle + row)
        return load_fragment_transposed(corner + (tap * bundle + step * BLOCK * pitch))

    return fill_table, by_channel if variant.transposed else by_filter


@cuda.jit(device=True)
def _output(definition: Definition, state: tuple[Mosaic, Job, int], lane: int) -> Output:
    """Of the run that this thread writes in a row of the mosaic."""
    g, job, row = state
    (cell, i), (image, j) = divmod(row, g.cell_height), divmod(job.column + cuda.threadIdx.x // RUNS, g.cell_width)
    return Output(cell * g.across + image, job.channel + cuda.threadIdx.x % RUNS * RUN + lane, 0, i, j)


def convolve(dtype: str, tiling: Forward, variant: Variant) -> Callable[..., None]:
    """A warp keeps its filters and three rows of sums. A finished row turns in shared memory, into whole lines."""
    fill_table, fragment = _table(dtype, tiling, variant)
    Weights, Totals = registers(FRAGMENT, TAPS, tiling.steps), registers(ACCUMULATOR, SIZE)
    end, half = hook(dtype, RUN, RUN, variant.formula, variant.scaled, variant.adds), tiling.sums_half
    mended = mender(RUN, _output if variant.mends else None)

    @cuda.jit(device=True)
    def multiply(totals: Registers, weights: Registers, stage: Pointer) -> None:
        """`totals[r]` is the output row that meets this row of inputs through filter row `r`."""
        (column, mine), lane = warp_corner(), cuda.threadIdx.x % WARP
        for step in unroll(tiling.steps):
            channel = mine // tiling.bundle * tiling.bundle + step * BLOCK + lane // BLOCK * RUN
            for s in unroll(SIZE):
                pixels = load_fragment(place(stage, column + lane % BLOCK + s, channel))
                for k in unroll(SIZE):
                    r = HALO - k
                    totals[r] = multiply_add(dtype, totals[r], pixels, weights[r * SIZE + s, step])

    @cuda.jit(device=True)
    def put(sums: Pointer, total: Vector) -> None:
        (column, mine), lane = warp_corner(), cuda.threadIdx.x % WARP
        corner = sums + (((column + lane // 4) * 2 + lane // 2 % 2) * half + mine // 2 + lane % 2 * 2)
        for k in unroll(4):
            store(corner + (k % 2 * BLOCK * half + k // 2 * 4), join(total[2 * k], total[2 * k + 1]))

    @cuda.jit(device=True)
    def write(y: Pointer, sums: Pointer, ending: Any, g: Mosaic, job: Job, row: int, stop: int) -> int:
        """A thread stores no row from `stop` on, and returns where it stops: at its first that may be spoiled.

        A branch here would keep the stores from overlapping the products. An input that is not finite shows in
        every sum of its bundle, and such a weight only in its own filter's.
        """
        offset, inside = pixel_of(g, g.target, column_of(g, g.target, job, cuda.threadIdx.x), max(row, 0))
        run = sums + (cuda.threadIdx.x // RUNS * 2 * half + cuda.threadIdx.x % RUNS * 4)
        total, inside = join(load(Quad, run), load(Quad, run + half)), inside & (row >= job.first)
        if variant.mends:
            witness = lane_sum(total) if variant.skips else total[0]
            stop = where(inside & ~scalar(abs(witness) < math.inf), min(stop, row), stop)
            inside &= row < stop
        end.finish(y, offset, end.affine(total, ending[0]), ending[1], inside)
        return stop

    @cuda.jit(device=True)
    def mend(y: Pointer, definition: Definition, ending: Any, g: Mosaic, job: Job, stop: int) -> None:
        for row in range(stop, job.end):
            offset, inside = pixel_of(g, g.target, column_of(g, g.target, job, cuda.threadIdx.x), row)
            total = mended(fill(ACCUMULATOR, math.nan), definition, (g, job, row), inside)
            end.finish(y, offset, end.affine(total, ending[0]), ending[1], inside)

    @cuda.jit
    def kernel(
        x: Pointer, weight: Pointer, y: Pointer, g: Mosaic, w: Filters, definition: Definition, epilogue: Epilogue
    ) -> None:
        job, weights, totals = job_of(g, tiling.columns), zeros(Weights), zeros(Totals)
        shared = cuda.shared.array(0, dtype)
        table, sums = shared + STAGES * tiling.stage, cuda.shared.array(0, "float32") + STAGES * tiling.stage // 2
        fill_table(table, weight, w, job.channel, g.channels)
        for k in range(AHEAD):
            fetch_inputs(shared + k * tiling.stage, x, g, job, tiling.threads, job.first + k)
            commit_copies()
        ending = end.factors(epilogue, min(job.channel + cuda.threadIdx.x % RUNS * RUN, g.channels - RUN)), epilogue
        await_table()
        cuda.syncthreads()
        for tap in unroll(TAPS):
            for step in unroll(tiling.steps):
                weights[tap, step] = fragment(table, tap, step)

        full, empty, last, stop = 0, AHEAD * tiling.stage, 0, job.end
        for row in range(job.first, job.end + HALO):
            await_row()
            cuda.syncthreads()  # This row and the last sums are here, and those before them have been read.
            fetch_inputs(shared + empty, x, g, job, tiling.threads, row + AHEAD)
            commit_copies()
            stop = write(y, sums + last, ending, g, job, row - SIZE, stop)
            totals[2], totals[1], totals[0] = totals[1], totals[0], zeros(ACCUMULATOR)
            if has_row(g, g.source, row) | (not variant.skips):
                multiply(totals, weights, shared + full)
            last = tiling.sums - last
            put(sums + last, totals[2])
            full, empty = following(full, tiling.stage), full
        await_all()
        cuda.syncthreads()
        mend(y, definition, ending, g, job, write(y, sums + last, ending, g, job, job.end - 1, stop))

    return kernel


@cuda.jit(device=True)
def _mask(g: Mosaic, job: Job, column: int) -> Vector:
    """A word for two neighbouring columns, with ones in the half of each that has outputs."""
    low, high = column_of(g, g.target, job, column * RUNS), column_of(g, g.target, job, (column + 1) * RUNS)
    return fill(Word, where(low.images > 0, 0xFFFF, 0) | where(high.images > 0, ~0xFFFF, 0))


def correlate(dtype: str, tiling: Gradient) -> Callable[..., None]:
    """The weight gradient. A warp keeps its filters' sums and three rows of `dy`, and a product's depth is 16 columns.

    Where the mosaic has no output, columns of `x` are masked and rows skipped: zeros in `dy` would not stop a NaN.
    """
    group, bundle, pitch = tiling.group, tiling.bundle, tiling.sums_pitch
    Totals, Slopes = registers(ACCUMULATOR, TAPS, tiling.steps), registers(FRAGMENT, SIZE)
    Pixels = registers(FRAGMENT, SIZE, tiling.steps)

    @cuda.jit(device=True)
    def fetch_both(stage: Pointer, x: Pointer, dy: Pointer, g: Mosaic, job: Job, row: int) -> None:
        fetch_inputs(stage, x, g, job, tiling.threads, row)
        fetch(stage + tiling.inputs, dy, g, g.target, job, cuda.threadIdx.x, row, job.end)
        commit_copies()

    @cuda.jit(device=True)
    def multiply(totals: Registers, slopes: Registers, stage: Pointer, mask: Vector, present: int) -> None:
        """`slopes[r]` is the row of `dy` that is `r` above this one, and bit `r` of `present` says if it exists."""
        (column, mine), (depth, row), pixels = warp_corner(), transposed_corner(), zeros(Pixels)
        slopes[2], slopes[1] = slopes[1], slopes[0]
        slopes[0] = load_fragment_transposed(place(stage + tiling.inputs, column + depth, mine + row))
        for s in unroll(SIZE):
            for step in unroll(tiling.steps):
                channel = mine // bundle * bundle + step * BLOCK + row
                pixels[s, step] = load_fragment_transposed(place(stage, column + depth + s, channel)) & mask
        for r in unroll(SIZE):
            if present >> r & 1:
                for s in unroll(SIZE):
                    for step in unroll(tiling.steps):
                        tap = r * SIZE + s
                        totals[tap, step] = multiply_add(dtype, totals[tap, step], slopes[r], pixels[s, step])

    @cuda.jit(device=True)
    def write(target: Pointer, totals: Registers, tap: int, filters: int) -> None:
        """Add up the teams' sums for one tap, on the diagonal."""
        sums, lane = cuda.shared.array(0, "float32"), cuda.threadIdx.x % WARP
        corner = sums + ((cuda.threadIdx.x // WARP * BLOCK + lane // 4) * pitch + lane % 4 * 2)
        cuda.syncthreads()
        for step in unroll(tiling.steps):
            for k in unroll(4):
                pair = join(totals[tap, step][2 * k], totals[tap, step][2 * k + 1])
                store(corner + (k % 2 * RUN * pitch + step * BLOCK + k // 2 * RUN), pair)
        cuda.syncthreads()
        for index in range(cuda.threadIdx.x * 4, filters * group, tiling.threads * 4):
            line, total = index // group, zeros(Quad)
            diagonal = sums + (line * pitch + line % bundle // group * group + index % group)
            for team in unroll(tiling.columns // BLOCK):
                total += load(Quad, diagonal + team * SLAB * pitch)
            store(target + ((line * TAPS + tap) * group + index % group), total)

    @cuda.jit
    def kernel(x: Pointer, dy: Pointer, parts: Pointer, g: Mosaic) -> None:
        job, totals, slopes = job_of(g, tiling.columns), zeros(Totals), zeros(Slopes)
        shared = cuda.shared.array(0, dtype)
        for k in range(AHEAD):
            fetch_both(shared + k * tiling.stage, x, dy, g, job, job.first + k)
        column = warp_corner()[0] + cuda.threadIdx.x % 4 * 2
        near, far = _mask(g, job, column), _mask(g, job, column + RUN)
        full, empty, present, mask = 0, AHEAD * tiling.stage, 0, join(near, near, far, far)
        for row in range(job.first, job.end + HALO):
            await_row()
            cuda.syncthreads()  # This row is here, and the last has been read.
            fetch_both(shared + empty, x, dy, g, job, row + AHEAD)
            present = present << 1 | where(has_row(g, g.target, row) & (row < job.end), 1, 0)
            multiply(totals, slopes, shared + full, mask, present)
            full, empty = following(full, tiling.stage), full
        await_all()
        first = int64(divmod(cuda.blockIdx.x, g.slabs)[0]) * g.channels + job.channel
        for tap in unroll(TAPS):
            write(parts + first * (TAPS * group), totals, tap, min(SLAB, g.channels - job.channel))

    return kernel
