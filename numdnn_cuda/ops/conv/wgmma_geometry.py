"""What Hopper's convolutions of halves compile in, and the work that they are given."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long
from ...skeletons.blocking import round_up
from ...skeletons.contraction.geometry import Pixels, Sliding, Tile
from ...skeletons.contraction.pipeline_geometry import Stages
from ...tensor_map import PANEL

SIDE, SIZE = 8, 3  # Of a patch of outputs, and of a filter that slides over patches.
NARROW = PANEL // 2  # Channels in a row of 64 bytes.
REACH = SIDE + SIZE - 1  # The side of the inputs under a patch.
MOST_PARTS, ADDING_THREADS, ADDED_EACH = 8, 128, 4


def patch_bytes(channels: int) -> tuple[int, int]:
    """Of the inputs under a patch, and of the gap after them, up to where the swizzle starts again."""
    nbytes = 2 * REACH * REACH * channels
    return nbytes, -nbytes % (16 * channels)


class Form(NamedTuple):
    """Of the forward kernel."""

    tile: Tile
    depth: int  # Input channels in a stage.
    patched: bool  # A stage has a patch for each warpgroup, and a plane of taps.

    @property
    def stages(self) -> Stages:
        if not self.patched:
            return Stages.of(self.tile, 2 * self.depth)
        patches, (nbytes, gap) = self.tile.rows // PANEL, patch_bytes(self.depth)
        filters = 2 * SIZE * SIZE * self.depth * self.tile.columns
        return Stages(0, self.tile.stages, patches * (nbytes + gap) + filters)


def patch_stages(channels: int, number: int) -> Stages:
    """Of the weight gradient. Each has a patch of `dy`, and then the inputs under it."""
    nbytes = 2 * PANEL * PANEL + patch_bytes(channels)[0]
    return Stages(0, number, round_up(nbytes, 1024))


class Phase(NamedTuple):
    """A convolution that has some of a launch's blocks. Only a strided input gradient has several."""

    x: Pixels
    weight: Any  # A tensor map.
    taps: tuple[int, ...]
    y: Pixels
    residual: Pixels
    g: Sliding
    tiles: int
    settled: int  # From this tile on, a block finds its filters in the stages.
    first: int  # Block.
    blocks: int


class Shares(NamedTuple):
    """A convolution whose input channels are shared out. Blocks count through column tiles, row tiles and parts."""

    across: Divisor
    down: Divisor
    span: int  # Panels in a part.
    pixels: int
    filters: int


class Addition(NamedTuple):
    """The sum of those parts. An item is a few filters of one pixel."""

    items: int
    radices: tuple[Divisor, ...]  # Items in a pixel, and then the width, height and depth.
    strides: tuple[Long, ...]  # Of the result, for each digit.
    parts: int
