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
)
from ...tensor_map import PANEL
from .duet_kernels import pass_turn, take_turn
from .fragments import BLOCK
from .geometry import Pixels, Sliding, Tile
from .pipeline_geometry import Stages
from .ring_kernels import Ring, Turn, open_rings, ring_of

SQUARE = PANEL * PANEL  # Elements in a panel of 64 rows.

Taps = tuple[int, int, int]  # Tap (r, s) is number `taps[0] + r * taps[1] + s * taps[2]` in the weight's map.


class Pipeline(NamedTuple):
    open: Callable[[], None]
    ring: Ring
    drain: Callable[..., Turn]


@cuda.jit(device=True)
def no_errand(errand: None) -> None:
    pass


def pipeline(
    dtype: str,
    tile: Tile,
    left_transposed: bool,
    right_transposed: bool,
    meanwhile: Callable[..., None],
    depth: int = PANEL,
    in_turns: bool = False,
) -> Pipeline:
    """A stage is `depth` elements deep.

    `meanwhile(errand)` runs in each warpgroup's first thread, once a tile's first product has started.
    `in_turns`, two warpgroups take every other tile, and each has all of its rows.
    """
    slabs, panel_size, row_bytes = tile.rows // PANEL, PANEL * depth, depth * ITEMSIZES[dtype]
    ring = ring_of(dtype, Stages.of(tile, row_bytes), 1 if in_turns else slabs)
    left, right = (Panels(transposed, PANEL, row_bytes) for transposed in (left_transposed, right_transposed))
    multiply = multiplier(left, right, row_bytes, slabs if in_turns else 1)

    @cuda.jit(device=True)
    def open_() -> None:
        """A kernel touches no global memory before this."""
        if cuda.threadIdx.x == 0:
            ring.prepare()
        open_rings()
        await_turn()

    @cuda.jit(device=True)
    def drain(totals: Registers, turn: Turn, steps: int, errand: object) -> Turn:
        """Multiply the next `steps` stages into `totals`."""
        group, leads, previous = cuda.threadIdx.x // WARPGROUP, cuda.threadIdx.x % WARPGROUP == 0, 0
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

    return Pipeline(open_, ring, drain)


@cuda.jit(device=True)
def first_row(thread: int) -> int:
    """A thread's totals are of this row of the tile, and of the one 8 on."""
    return thread // WARP * BLOCK + thread % WARP // 4


@cuda.jit(device=True)
def first_column() -> int:
    """In every 8 columns, a thread's totals are of this one and the next."""
    return cuda.threadIdx.x % 4 * 2


class Corner(NamedTuple):
    """The copy engine's coordinates for the window of an output pixel."""

    pixel: int
    w: int
    h: int
    image: int


@cuda.jit(device=True)
def corner_of(pixels: Pixels, g: Sliding, pixel: int) -> Corner:
    line, w = divmod(pixel, g.width)
    image, h = divmod(line, g.height)
    return Corner(pixel, w * pixels.stride[1] + pixels.origin[1], h * pixels.stride[0] + pixels.origin[0], image)


@cuda.jit(device=True)
def load_pixels(panel: Pointer, full: Pointer, pixels: Pixels, at: Corner, channel: int, tap: tuple[int, int]) -> None:
    """Start copying a panel's channels of a run of windows, `tap` rows and columns in from their corners."""
    if pixels.flat:
        load_rows(panel, pixels.layout, full, channel, at.pixel)
    else:
        load_windows(panel, pixels.layout, full, (channel, at.w, at.h, at.image), tap)


def window_producer(ring: Ring, tile: Tile, filters_transposed: bool, depth: int = PANEL) -> Callable[..., None]:
    """Makes the loop of the thread that fills the stages of a convolution, for all its block's tiles."""
    groups, panels = tile.rows // PANEL, tile.columns // PANEL

    @cuda.jit(device=True)
    def produce(x: Pixels, weight: Pointer, taps: Taps, g: Sliding, tiles: int, across: Divisor) -> None:
        turn = Turn(0, 0)
        for index in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            row, column = divmod(index, across)
            at, (group, first) = corner_of(x, g, row * tile.rows), divmod(column * tile.columns, g.filters)
            skipped = group * g.panels * depth  # The input channels of the groups before.
            for r in range(g.size[0]):
                for s in range(g.size[1]):
                    tap = taps[0] + r * taps[1] + s * taps[2]
                    for channel in range(0, g.panels * depth, depth):
                        stage, full = ring.claim(turn)
                        load_pixels(stage, full, x, at, skipped + channel, (r * g.dilation[0], s * g.dilation[1]))
                        if filters_transposed:
                            for panel in unroll(panels):
                                target = stage + (groups + panel) * SQUARE
                                load_tap(target, weight, full, first + panel * PANEL, tap, skipped + channel)
                        else:
                            load_tap(stage + tile.rows * depth, weight, full, channel, tap, column * tile.columns)
                        turn = ring.advance(turn)

    return produce
