"""A matrix product on Hopper's ring.

One thread, in the last warp, fills stages with both operands; a warpgroup for each 64 rows of the tile drains them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from numdnn.backend import ITEMSIZES

from ...arguments import Divisor
from ...language import WARP, Pointer, Registers, unroll
from ...language.hopper import (
    WARPGROUP,
    Panels,
    await_products,
    await_total,
    await_turn,
    load_rows,
    load_tap,
    load_windows,
    multiplier,
    store_rows,
    store_windows,
)
from ...tensor_map import PANEL
from .duet_kernels import my_group, pass_turn, take_turn
from .fragments import BLOCK
from .geometry import Pixels, Sliding, Tile
from .pipeline_geometry import Stages, run_across
from .ring_kernels import Ring, Turn, open_rings, ring_of

SQUARE = PANEL * PANEL  # Elements in a panel of 64 rows.

Taps = tuple[int, ...]  # The number of the first tap in the weight's map, and the step along each spatial axis.


class Pipeline(NamedTuple):
    open: Callable[[], None]
    ring: Ring
    drain: Callable[..., Turn]


@cuda.jit(device=True)
def no_errand(errand: None) -> None:
    pass


def opener(ring: Ring) -> Callable[[], None]:
    @cuda.jit(device=True)
    def open_() -> None:
        """A kernel touches no global memory before this."""
        if cuda.threadIdx.x == 0:
            ring.prepare()
        open_rings()
        await_turn()

    return open_


def pipeline(
    dtype: str,
    tile: Tile,
    left_transposed: bool,
    right_transposed: bool,
    meanwhile: Callable[..., None],
    depth: int = PANEL,
    in_turns: bool = False,
    run: int = PANEL,
) -> Pipeline:
    """A stage is `depth` elements deep. A transposed right operand has panels of `run` columns.

    `meanwhile(errand)` runs in each warpgroup's first thread, once a tile's first product has started.
    `in_turns`, two warpgroups take every other tile, and each has all of its rows.
    """
    slabs, panel_size, row_bytes = tile.rows // PANEL, PANEL * depth, depth * ITEMSIZES[dtype]
    ring = ring_of(dtype, Stages.of(tile, row_bytes), 1 if in_turns else slabs)
    left = Panels(True, depth) if left_transposed else Panels(False, PANEL, row_bytes)
    right = Panels(True, depth, 2 * run) if right_transposed else Panels(False, PANEL, row_bytes)
    multiply = multiplier(left, right, row_bytes, slabs if in_turns else 1)

    @cuda.jit(device=True)
    def drain(totals: Registers, turn: Turn, steps: int, errand: object) -> Turn:
        """Multiply the next `steps` stages into `totals`."""
        group, leads, previous = my_group(), cuda.threadIdx.x % WARPGROUP == 0, 0
        if in_turns:
            take_turn(group)
        for step in range(steps):
            panels = ring.take(turn)
            multiply(totals, panels if in_turns else panels + group * panel_size, panels + slabs * panel_size)
            await_products(1)
            if leads and step > 0:
                ring.release(previous)
            if leads and step == 0:
                meanwhile(errand)
            previous, turn = turn.stage, ring.advance(turn)
        if in_turns:
            pass_turn(group)
        await_total(totals, 0)
        if leads:
            ring.release(previous)
        return turn

    return Pipeline(opener(ring), ring, drain)


@cuda.jit(device=True)
def first_row(thread: int) -> int:
    """A thread's totals are of this row of the tile, and of the one 8 on."""
    return thread // WARP * BLOCK + thread % WARP // 4


@cuda.jit(device=True)
def first_column() -> int:
    """In every 8 columns, a thread's totals are of this one and the next."""
    return cuda.threadIdx.x % 4 * 2


class Job(NamedTuple):
    """A tile, and a range of the panels across the input channels."""

    row: int
    column: int
    first: int
    end: int
    kept: bool  # Each stage still has its filters, which are halves, from the last lap.


class Corner(NamedTuple):
    """The copy engine's coordinates for the window of an output pixel."""

    pixel: int
    w: int
    h: int
    d: int
    image: int


@cuda.jit(device=True)
def corner_of(pixels: Pixels, g: Sliding, pixel: int) -> Corner:
    line, w = divmod(pixel, g.width)
    plane, h = divmod(line, g.height)
    image, d = divmod(plane, g.depth)
    stride, origin = pixels.stride, pixels.origin
    return Corner(pixel, w * stride[2] + origin[2], h * stride[1] + origin[1], d * stride[0] + origin[0], image)


@cuda.jit(device=True)
def offsets_of(g: Sliding, tap: int) -> tuple[int, int, int]:
    """From a window's corner."""
    line = tap // g.size[2]
    return line // g.size[1] * g.dilation[0], line % g.size[1] * g.dilation[1], tap % g.size[2] * g.dilation[2]


@cuda.jit(device=True)
def load_pixels(panel: Pointer, full: Pointer, pixels: Pixels, at: Corner, channel: int, tap: tuple[int, ...]) -> None:
    """Start copying a panel's channels of a run of windows, `tap` away from their corners."""
    if pixels.flat:
        load_rows(panel, pixels.layout, full, channel, at.pixel)
    elif pixels.deep:
        load_windows(panel, pixels.layout, full, (channel, at.w, at.h, at.d, at.image), tap)
    else:
        load_windows(panel, pixels.layout, full, (channel, at.w, at.h, at.image), (tap[1], tap[2]))


@cuda.jit(device=True)
def store_pixels(panel: Pointer, pixels: Pixels, at: Corner, channel: int) -> None:
    if pixels.flat:
        store_rows(panel, pixels.layout, channel, at.pixel)
    elif pixels.deep:
        store_windows(panel, pixels.layout, (channel, at.w, at.h, at.d, at.image))
    else:
        store_windows(panel, pixels.layout, (channel, at.w, at.h, at.image))


def filter_loader(columns: int, transposed: bool, depth: int) -> Callable[..., None]:
    """Makes the function that starts copying one tap of a tile's filters, into a stage that is `depth` deep."""
    run = run_across(columns)

    @cuda.jit(device=True)
    def load_filters(target: Pointer, full: Pointer, weight: Pointer, tap: int, at: tuple[int, int]) -> None:
        """`at` is the first filter, and the first channel."""
        if transposed:
            for panel in unroll(columns // run):
                load_tap(target + panel * run * depth, weight, full, at[0] + panel * run, tap, at[1])
        else:
            load_tap(target, weight, full, at[1], tap, at[0])

    return load_filters


def window_filler(ring: Ring, tile: Tile, filters_transposed: bool, depth: int) -> Callable[..., Turn]:
    """Makes the function with which one thread fills the stages of a convolution's tile."""
    load_filters, filter_bytes = filter_loader(tile.columns, filters_transposed, depth), 2 * depth * tile.columns

    @cuda.jit(device=True)
    def fill(turn: Turn, x: Pixels, weight: Pointer, taps: Taps, g: Sliding, job: Job) -> Turn:
        at, (group, first) = corner_of(x, g, job.row * tile.rows), divmod(job.column * tile.columns, g.filters)
        skipped = group * g.panels * depth  # The input channels of the groups before.
        first, deeper = (first, skipped) if filters_transposed else (job.column * tile.columns, 0)
        for q in range(g.size[0]):
            for r in range(g.size[1]):
                for s in range(g.size[2]):
                    tap = taps[0] + q * taps[1] + r * taps[2] + s * taps[3]
                    offsets = q * g.dilation[0], r * g.dilation[1], s * g.dilation[2]
                    for channel in range(job.first * depth, job.end * depth, depth):
                        stage, full = ring.claim_less(turn, filter_bytes if job.kept else 0)
                        load_pixels(stage, full, x, at, skipped + channel, offsets)
                        if not job.kept:
                            load_filters(stage + tile.rows * depth, full, weight, tap, (first, deeper + channel))
                        turn = ring.advance(turn)
        return turn

    return fill


def window_producer(ring: Ring, tile: Tile, filters_transposed: bool, depth: int = PANEL) -> Callable[..., None]:
    """Makes that thread's loop over all its block's tiles."""
    fill = window_filler(ring, tile, filters_transposed, depth)

    @cuda.jit(device=True)
    def produce(x: Pixels, weight: Pointer, taps: Taps, g: Sliding, tiles: int, across: Divisor) -> None:
        turn = Turn(0, 0)
        for index in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            row, column = divmod(index, across)
            turn = fill(turn, x, weight, taps, g, Job(row, column, 0, g.panels, False))

    return produce
