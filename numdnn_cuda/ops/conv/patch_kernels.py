"""3×3 filters on Hopper, with each input copied to shared memory once for a whole plane of taps.

A warpgroup's 64 pixels are a square patch. The copy engine brings the inputs under it, and `wgmma` reads each tap's
from where they lie. Gathering windows would copy them nine times, which is what bounds a layer with few filters.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import ACCUMULATOR, WARP, Pointer, Registers, registers, unroll, within, zeros
from ...language.hopper import (
    WARPGROUP,
    Panels,
    Patch,
    await_products,
    await_total,
    elected,
    load_box,
    multiplier,
    prefetch_map,
    store_box,
)
from ...language.tuples import digits_of
from ...skeletons.contraction.duet_kernels import my_group
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Correlation, Pixels, Sliding
from ...skeletons.contraction.panel_kernels import store_sums
from ...skeletons.contraction.pipeline_geometry import run_across
from ...skeletons.contraction.pipeline_kernels import (
    SQUARE,
    Corner,
    Job,
    Pipeline,
    Taps,
    corner_of,
    filter_loader,
    no_errand,
    opener,
)
from ...skeletons.contraction.ring_kernels import Ring, Turn, ring_of
from ...tensor_map import PANEL
from .wgmma_geometry import REACH, SIZE, Form, patch_bytes, patch_stages


@cuda.jit(device=True)
def patch_of(pixels: Pixels, g: Sliding, pixel: int) -> Corner:
    """Pixels are counted patch by patch, and `g` has the number of patches along each axis."""
    return corner_of(pixels, g, pixel // PANEL)


@cuda.jit(device=True)
def load_patch(panel: Pointer, full: Pointer, pixels: Pixels, at: Corner, channel: int) -> None:
    load_box(panel, pixels.layout, full, channel, at.w, at.h, at.d, at.image)


@cuda.jit(device=True)
def store_patch(panel: Pointer, pixels: Pixels, at: Corner, channel: int) -> None:
    store_box(panel, pixels.layout, channel, at.w, at.h, at.d, at.image)


@cuda.jit(device=True)
def _under(at: Corner, g: Sliding, plane: int) -> Corner:
    """Of the inputs that one plane of taps meets."""
    return Corner(at.pixel, at.w, at.h, at.d + plane * g.dilation[0], at.image)


def _pipeline(ring: Ring, multiply: Callable[..., None], meanwhile: Callable[..., None]) -> Pipeline:
    @cuda.jit(device=True)
    def drain(totals: Registers, turn: Turn, steps: int, errand: object) -> Turn:
        """A stage is given back as soon as it is read. The other warpgroups keep the tensor cores busy."""
        group, leads = my_group(), cuda.threadIdx.x % WARPGROUP == 0
        for step in range(steps):
            multiply(totals, ring.take(turn), group)
            await_products(0)
            if leads:
                ring.release(turn.stage)
            if leads and step == 0:
                meanwhile(errand)
            turn = ring.advance(turn)
        await_total(totals, 0)
        return turn

    return Pipeline(opener(ring), ring, drain)


def over_patches(
    dtype: str, form: Form, filters_transposed: bool, meanwhile: Callable[..., None]
) -> tuple[Pipeline, Callable[..., Turn]]:
    """The forward product, and the function that fills its stages for one Job."""
    (rows, columns), depth, run = form.tile[:2], form.depth, run_across(form.tile.columns)
    groups, patch, deep = rows // PANEL, sum(patch_bytes(depth)) // 2, SIZE * SIZE * depth
    ring, load_filters = ring_of(dtype, form.stages, groups), filter_loader(columns, filters_transposed, deep)
    filters = Panels(True, deep, 2 * run) if filters_transposed else Panels(False, columns, 2 * depth)
    product = multiplier(Patch(False, SIZE, 2 * depth), filters, 2 * deep)
    tap_size, gaps = depth * (run if filters_transposed else columns), groups * patch_bytes(depth)[1]

    @cuda.jit(device=True)
    def multiply(totals: Registers, stage: Pointer, group: int) -> None:
        product(totals, stage + group * patch, stage + groups * patch)

    @cuda.jit(device=True)
    def fill(turn: Turn, x: Pixels, weight: Pointer, taps: Taps, g: Sliding, job: Job) -> Turn:
        for q in range(g.size[0]):
            for channel in range(job.first * depth, job.end * depth, depth):
                stage, full = ring.claim_less(turn, gaps + (2 * deep * columns if job.kept else 0))
                for group in unroll(groups):
                    at = _under(corner_of(x, g, job.row * groups + group), g, q)
                    load_patch(stage + group * patch, full, x, at, channel)
                if not job.kept:
                    for k in unroll(SIZE * SIZE):
                        tap = taps[0] + q * taps[1] + k // SIZE * taps[2] + k % SIZE * taps[3]
                        target = stage + (groups * patch + k * tap_size)
                        load_filters(target, full, weight, tap, (job.column * columns, channel))
                turn = ring.advance(turn)
        return turn

    return _pipeline(ring, multiply, meanwhile), fill


def correlate(dtype: str, rows: int, run: int, stages: int) -> Callable[..., None]:
    """The weight gradient of `rows` filters, `run` channels and a plane of taps. Each warpgroup has one row of those.

    A block takes some of the patches, and writes its own `(filters, taps, channels)` part. With 32 filters, two planes
    of `dy` fill the instruction's rows, and each has a part. They meet a plane of `x` under neighbouring taps.
    """
    blocks, ring = run // BLOCK, ring_of(dtype, patch_stages(run, stages), SIZE)
    gap = patch_stages(run, stages).each - 2 * SQUARE - patch_bytes(run)[0]
    Totals, layers = registers(ACCUMULATOR, SIZE * blocks), PANEL // rows
    product = multiplier(Panels(True, PANEL, 2 * rows), Patch(True, SIZE, 2 * run), 2 * PANEL)

    @cuda.jit(device=True)
    def multiply(totals: Registers, stage: Pointer, group: int) -> None:
        product(totals, stage, stage + (SQUARE + group * REACH * run))

    open_, _, drain = _pipeline(ring, multiply, no_errand)

    @cuda.jit
    def kernel(dy: Pixels, x: Pixels, parts: Pointer, g: Sliding, c: Correlation) -> None:
        column, row, part = digits_of(cuda.blockIdx.x, (c.across, c.down))
        plane, left = column // g.panels, column % g.panels * run
        start, length = part * c.span, min(c.span, c.pixels - part * c.span)
        group, turn = my_group(), Turn(0, 0)
        if cuda.threadIdx.x == WARP:
            prefetch_map(dy.layout)
            prefetch_map(x.layout)
        open_()
        if group == SIZE:
            if elected():
                for pixel in range(start, start + length, PANEL):
                    stage, full = ring.claim_less(turn, gap)
                    for k in unroll(layers):
                        load_patch(stage + k * PANEL * rows, full, dy, _under(patch_of(dy, g, pixel), g, k), row * rows)
                    load_patch(stage + SQUARE, full, x, _under(patch_of(x, g, pixel), g, plane), left)
                    turn = ring.advance(turn)
            return

        totals = zeros(Totals)
        drain(totals, turn, length // PANEL, None)
        first, taps = cuda.threadIdx.x % WARPGROUP // WARP * BLOCK, g.size[0] * SIZE * SIZE
        layer, top, plane = first // rows, row * rows + first % rows, plane - first // rows
        filters = c.filters - top if within(plane, g.size[0]) else 0
        for s in unroll(SIZE):
            tap = (plane * SIZE + group) * SIZE + s
            corner = parts + (((int64(part * layers + layer) * c.filters + top) * taps + tap) * c.channels + left)
            for block in unroll(blocks):
                sums, room = totals[s * blocks + block], c.channels - left - block * BLOCK
                store_sums(corner + block * BLOCK, taps * c.channels, sums, filters, room)

    return kernel
