"""The blocks of the float32 kernels on Hopper."""

from __future__ import annotations

from typing import NamedTuple

from ...skeletons.contraction.geometry import STAGE_BYTES, Matrix, Pixels, Tile
from ...skeletons.contraction.pipeline_geometry import Stages
from ...target import WARP
from ...tensor_map import PANEL

HELPERS = 3  # Warps that prepare the right operand. With the one that copies, they are the last warpgroup.
WARP_ROWS = 16


class Block(NamedTuple):
    """All that is compiled in but the activation."""

    rows: int
    columns: int
    stages: int
    held: int = 0  # A warp's panels for results on their way to the copy engine. With none, it stores them itself.
    in_turns: bool = False  # Two warpgroups take every other tile, so that one stores while the other multiplies.
    splits: bool = False
    helpers: int = 0

    @property
    def groups(self) -> int:
        """That multiply."""
        return 2 if self.in_turns else self.rows // PANEL

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.columns, (4 * self.groups + self.helpers + 1) * WARP, self.stages)

    @property
    def ready(self) -> int:
        """In bytes of shared memory, as the next are. After the ring, a barrier for each stage says it is prepared."""
        return Stages.of(self.tile).end

    @property
    def rests(self) -> int:
        """Of each stage's right operand, if that is split."""
        return Stages.of(self.tile).next_panel

    @property
    def outgoing(self) -> int:
        return self.rests + self.splits * self.stages * self.columns * STAGE_BYTES

    @property
    def nbytes(self) -> int:
        return self.outgoing + self.groups * self.held * PANEL * STAGE_BYTES


class Result(NamedTuple):
    matrix: Matrix
    pixels: Pixels | tuple[()]  # If the copy engine stores it.


class Factors(NamedTuple):
    """The product as `left @ right.T`, for the sums that must be worked out again."""

    left: Matrix
    right: Matrix
