"""Where the kernels on Hopper's pipeline keep things in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ...tensor_map import PANEL
from .geometry import Tile

_BARRIER_ROOM = 512  # Elements after the stages.
_STAGING_PADDING = 16  # Bytes after each row of 8-bit results, against bank conflicts.
_TERMS = 3  # Words for each column of 8-bit results: its correction, gain and bias.


def ring_size(tile: Tile, depth: int = PANEL) -> int:
    """Elements in the stages and their barriers, which come first."""
    return tile.stages * depth * (tile.rows + tile.columns) + _BARRIER_ROOM


class HalfLayout(NamedTuple):
    """After the ring come three arrays, each with a part for every warpgroup. Their offsets are in halves."""

    outgoing: int  # The results, in panels.
    factors: int  # In float32, the scale of each column, and then the bias.
    arrived: int  # The int64 barrier of the residual.
    nbytes: int

    @classmethod
    def of(cls, tile: Tile) -> HalfLayout:
        groups, outgoing = tile.rows // PANEL, ring_size(tile)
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
        ring, table, pitch = ring_size(tile, depth), 4 * _TERMS * tile.columns, tile.columns + _STAGING_PADDING
        part = table + PANEL * pitch
        return cls(ring, part, table, pitch, ring + tile.rows // PANEL * part)
