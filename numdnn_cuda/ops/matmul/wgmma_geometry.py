"""How Hopper's batched product shares out its tiles, and where it keeps things in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor
from ...skeletons.contraction.geometry import Tile
from ...skeletons.contraction.pipeline_geometry import Stages

BAND = 16  # Rows of tiles that are taken column by column, so that a wave's operands stay in the cache.
ADDING_THREADS, ADDED_EACH = 256, 4  # In a block that adds parts, and the results of each.


class Jobs(NamedTuple):
    """The first `whole` jobs are tiles. Each later tile is `parts` jobs, which share its depth."""

    number: int
    whole: int
    parts: Divisor
    span: int  # Steps in a part.
    steps: int
    down: int
    across: int
    radices: tuple[Divisor, ...]  # The tiles of a matrix, and the batch's two inner axes.
    rows: int
    columns: int


class Layout(NamedTuple):
    """In bytes. After the ring each warpgroup has its part of an Exit's three arrays."""

    arrived: int
    outgoing: int
    table: int
    nbytes: int

    @classmethod
    def of(cls, tile: Tile) -> Layout:
        ring = Stages.of(tile)
        table = ring.next_panel + 2 * (2 * tile.rows * tile.columns)
        return cls(ring.end, ring.next_panel, table, table + 2 * (8 * tile.columns))
