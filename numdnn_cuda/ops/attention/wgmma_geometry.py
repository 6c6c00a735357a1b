"""What is compiled into Hopper's attention, and the arguments that its kernels add to Attending."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.pipeline_geometry import Stages
from ...skeletons.contraction.stack_geometry import Stack
from ...target import WARP
from ...tensor_map import PANEL
from .geometry import SUMMARY

WARPS = 4  # In a warpgroup.

_OWN_ARRAYS = {"y": 1, "dq": 3, "dk": 2}
_LEAST_ROWS = 8  # Of a panel, since its swizzle repeats after so many.
_REGISTERS, _MOST_REGISTERS, _LEAST_REGISTERS = 512, 240, 24  # That a thread of each warpgroup shares with the others'.


class Crew(NamedTuple):
    """A block's warpgroups own 64 rows each, which are queries or keys. Rings bring those, and tiles of the others.

    For the `result` "y" they own q, k passes, and v follows in a ring of its own. For "dq" they own q, dy and y, and
    k and v pass. For "dk" they own k and v, and q and dy pass with the queries' summaries. A mask's tile passes too.
    """

    result: str
    dtype: str
    width: int  # Head sizes are padded to it.
    has_mask: bool
    mask_has_rows: bool
    drops: bool
    scales_late: bool
    groups: int
    others: int  # In a tile. For "dk" a multiple of 64, so that the summaries leave the next stage aligned.
    takes_turns: bool  # The warpgroups keep out of each other's way by barriers. Then each takes every tile.
    overlaps: bool  # A warpgroup starts the next tile's products before the last tile's sums are done.
    own_stages: int = 1
    passing_stages: int = 2

    @property
    def rows(self) -> int:
        return self.groups * PANEL

    @property
    def threads(self) -> int:
        """A further warpgroup starts the copies."""
        return (self.groups + 1) * WARPS * WARP

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread that copies, and for each that multiplies."""
        total = _REGISTERS // (self.groups + 1) // 8 * 8 * (self.groups + 1)
        most = min((total - _LEAST_REGISTERS) // self.groups // 8 * 8, _MOST_REGISTERS)
        return total - most * self.groups, most

    @property
    def reader(self) -> int:
        """The threads for which one gives a stage back. Racecheck follows only a thread's own reads of summaries."""
        return 1 if self.result == "dk" else WARP

    @property
    def panels(self) -> int:
        """Across a head."""
        return ceil_div(self.width, PANEL)

    @property
    def own_arrays(self) -> int:
        return _OWN_ARRAYS[self.result]

    @property
    def own_size(self) -> int:
        """The halves in a warpgroup's part of one array."""
        return PANEL * self.panels * PANEL

    @property
    def tile_size(self) -> int:
        return self.others * self.panels * PANEL

    @property
    def mask_rows(self) -> int:
        """They are queries."""
        return (self.others if self.result == "dk" else self.rows) if self.mask_has_rows else _LEAST_ROWS

    @property
    def mask_panels(self) -> int:
        return self.has_mask * (self.groups if self.result == "dk" else ceil_div(self.others, PANEL))

    @property
    def mask_start(self) -> int:
        """In a stage, after the tiles."""
        return self.tile_size * (1 if self.result == "y" else 2)

    @property
    def summary_start(self) -> int:
        return self.mask_start + self.mask_panels * self.mask_rows * PANEL

    @property
    def summary_bytes(self) -> int:
        return 4 * SUMMARY * self.others * (self.result == "dk")

    @property
    def own(self) -> Stages:
        """A stage has each warpgroup's panels of each array. Results leave through them too."""
        return Stages(0, self.own_stages, 2 * self.groups * self.own_arrays * self.own_size)

    @property
    def passing(self) -> Stages:
        return Stages(self.own.next_panel, self.passing_stages, 2 * self.summary_start + self.summary_bytes)

    @property
    def following(self) -> Stages:
        return Stages(self.passing.next_panel, self.passing_stages, 2 * self.tile_size)

    @property
    def shared_bytes(self) -> int:
        return (self.following if self.result == "y" else self.passing).end


class Order(NamedTuple):
    """Of a launch's jobs, which are a Crew's rows of a head. The blocks take them in rounds, forth and back."""

    jobs: int
    tiles: int  # Jobs in a head.
    radix: Divisor  # The tiles, or the heads if the jobs are sorted.
    is_sorted: bool  # Under a causal band the longest jobs of all the heads come first.
    is_paired: bool  # Or a block takes two of a head in a row, a long one and a short one.


class Flow(NamedTuple):
    own: tuple[Stack, ...]
    passing: tuple[Stack, ...]  # The third is the mask.
    results: tuple[Stack, ...]
    order: Order
    summaries: Any
    doubts: Any  # Under a band, a byte for each warp of each block: whether it had a sum that is not finite.
