"""How Hopper's product shares out its tiles, and where it keeps things in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor
from ...skeletons.contraction.geometry import Tile
from ...skeletons.contraction.pipeline_geometry import Stages
from ...target import WARP
from ...tensor_map import PANEL

BAND = 16  # Rows of tiles that are taken column by column, so that a wave's operands stay in the cache.
ADDING_THREADS = 256  # In a block that adds parts.


class Tiling(NamedTuple):
    """`in_turns`, two warpgroups take every other tile. Otherwise there is one for each 64 rows of every tile."""

    rows: int
    columns: int
    stages: int
    in_turns: bool = False
    rounds: int = 1  # In which a tile's columns leave. More of them leave room for another stage.

    @property
    def groups(self) -> int:
        return 2 if self.in_turns else self.rows // PANEL

    @property
    def height(self) -> int:
        """A warpgroup's rows."""
        return self.rows if self.in_turns else PANEL

    @property
    def width(self) -> int:
        """The columns of a round."""
        return self.columns // self.rounds

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.columns, 4 * WARP * self.groups + WARP, self.stages)

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}"
        return f"duet/wgmma/{size}" if self.in_turns else f"choir/wgmma/{size}x{self.stages}"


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
    def of(cls, t: Tiling) -> Layout:
        ring = Stages.of(t.tile)
        table = ring.next_panel + t.groups * (2 * t.height * t.width)
        return cls(ring.end, ring.next_panel, table, table + t.groups * (8 * t.width))
