"""Where the kernels on Hopper's pipeline keep things in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ...tensor_map import PANEL
from .geometry import STAGE_BYTES, Tile

_BARRIER_ROOM, _PANEL_ALIGNMENT = 512, 1024  # Bytes.
_STAGING_PADDING = 16  # Bytes after each row of 8-bit results, against bank conflicts.
_TERMS = 3  # Words for each column of 8-bit results: its correction, gain and bias.


def run_across(columns: int) -> int:
    """The width of the panels that hold so many columns of halves."""
    return PANEL // 2 if columns % PANEL else PANEL


class Stages(NamedTuple):
    """Where a ring lies, in bytes: its stages, and then two barriers for each."""

    start: int
    number: int
    each: int

    @classmethod
    def of(cls, tile: Tile, depth_bytes: int = STAGE_BYTES, start: int = 0) -> Stages:
        """For both operands of a product."""
        return cls(start, tile.stages, depth_bytes * (tile.rows + tile.columns))

    @property
    def barriers(self) -> int:
        return self.start + self.number * self.each

    @property
    def end(self) -> int:
        return self.barriers + _BARRIER_ROOM

    @property
    def next_panel(self) -> int:
        return self.barriers + _PANEL_ALIGNMENT


class HalfLayout(NamedTuple):
    """After the ring come three arrays, each with a part for every warpgroup. Their offsets are in halves."""

    outgoing: int  # The results, in panels.
    factors: int  # In float32, the scale of each column, and then the bias.
    arrived: int  # The int64 barrier of the residual.
    nbytes: int

    @classmethod
    def of(cls, tile: Tile, stages: Stages) -> HalfLayout:
        groups, outgoing = tile.rows // PANEL, stages.next_panel // 2
        factors = outgoing + tile.rows * tile.columns
        arrived = factors + 4 * groups * tile.columns
        return cls(outgoing, factors, arrived, 2 * arrived + 8 * groups)


class ByteLayout(NamedTuple):
    """After the ring each warpgroup has a part: a table of its columns' terms, and then its rows of results."""

    ring: int
    part: int
    table: int
    pitch: int  # Of those rows.
    nbytes: int

    @classmethod
    def of(cls, tile: Tile, depth: int) -> ByteLayout:
        ring, table, pitch = Stages.of(tile, depth).end, 4 * _TERMS * tile.columns, tile.columns + _STAGING_PADDING
        part = table + PANEL * pitch
        return cls(ring, part, table, pitch, ring + tile.rows // PANEL * part)
