"""What is compiled into Hopper's attention, and the arguments that its kernels add to Attending."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor
from ...skeletons.contraction.pipeline_geometry import Stages
from ...skeletons.contraction.stack_geometry import Stack
from ...tensor_map import PANEL
from .geometry import SUMMARY

ROWS = 2 * PANEL  # That a block owns at a time, half for each warpgroup.
WARPS = 8  # Of those two.

_OWN_ARRAYS = {"y": 1, "dq": 3, "dk": 2}


class Duet(NamedTuple):
    """A ring brings a block its own rows, which are queries or keys, and a second one the tiles of the others.

    For the `result` "y" it owns q, and k and v pass in a stage each. For "dq" it owns q, dy and y, and k and v pass
    together. For "dk" it owns k and v, and q and dy pass with the queries' summaries.
    """

    result: str
    dtype: str
    width: int  # Head sizes are padded to it.
    mask: str | None  # Its dtype.
    drops: bool
    scales_late: bool
    others: int  # In a tile.
    own_stages: int
    passing_stages: int

    @property
    def own_arrays(self) -> int:
        return _OWN_ARRAYS[self.result]

    @property
    def own(self) -> Stages:
        """A stage has each warpgroup's panels of each array. Results leave through them too."""
        return Stages(0, self.own_stages, 2 * self.own_arrays * ROWS * self.width)

    @property
    def summary_bytes(self) -> int:
        return 4 * SUMMARY * self.others * (self.result == "dk")

    @property
    def passing(self) -> Stages:
        tiles = 1 if self.result == "y" else 2
        return Stages(
            self.own.next_panel, self.passing_stages, 2 * tiles * self.others * self.width + self.summary_bytes
        )


class Flow(NamedTuple):
    """A launch's arrays, and its jobs: one for each ROWS of each head."""

    own: tuple[Stack, ...]
    passing: tuple[Stack, ...]
    results: tuple[Stack, ...]
    jobs: int
    tiles: Divisor  # Jobs in a head.
    run: int  # A block takes so many jobs in a row: 1, or under a band 2, a long one and a short one.
    doubts: Any  # Under a band, a byte for each warp of each block: whether it had a sum that is not finite.
