"""The geometry of large depthwise filters on tensor cores."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor, Long
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.fragments import BLOCK, RUN
from ...skeletons.window.geometry import Plane
from ...target import WARP

STRIPES = 8  # In a tile. A fragment has one row of each.
SUM_PADDING = 4  # Floats that put an accumulator's columns in different banks.


class Layout(NamedTuple):
    """How a tile of halves lies in shared memory, so that the stripes begin in different banks.

    Rows are loaded in pairs, and the two of a pair are always `pitch` apart.
    """

    tall: int  # Rows from one stripe to the next.
    reach: int  # Rows that a stripe reads.
    columns: int

    @property
    def rows(self) -> int:
        return (STRIPES - 1) * self.tall + self.reach + self.reach % 2

    @property
    def pitch(self) -> int:
        return self.columns | RUN if self.tall % 2 else self.columns

    @property
    def skew(self) -> int:
        """The gap after each stripe."""
        return 0 if self.tall % 2 else RUN

    @property
    def size(self) -> int:
        return self.rows * self.pitch + self.rows // self.tall * self.skew


class Tiling(NamedTuple):
    """What is compiled in: a block's tile of outputs, and the size of the band that slides over it."""

    tall: int  # Rows in a stripe.
    columns: int
    height: int  # Filter rows that a block takes.
    steps: int  # The BLOCKs of input columns that one accumulator meets.
    lanes: int  # Pixels in one access to global memory.


class Forward(Tiling):
    """Shared memory has the inputs, the table of taps, and the sums, in that order."""

    @property
    def threads(self) -> int:
        return min(self.columns // BLOCK, 4) * WARP

    @property
    def inputs(self) -> Layout:
        return Layout(self.tall, self.tall + self.height - 1, self.columns + (self.steps - 1) * BLOCK)

    @property
    def diagonals(self) -> int:
        """Of one filter row's band, zeros included. The table has a 32-bit word for each."""
        return (self.steps + 1) * BLOCK

    @property
    def sums_start(self) -> int:
        """In floats. The table spills over by a word, and the sums are aligned."""
        return self.inputs.size // 2 + self.height * self.diagonals + RUN // 2

    @property
    def sums_step(self) -> int:
        """From one stripe to the next."""
        return self.tall * self.columns + SUM_PADDING

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.sums_start + STRIPES * self.sums_step)


class Gradient(Tiling):
    """Shared memory has the inputs and then `dy`. At the end the sums replace both."""

    @property
    def threads(self) -> int:
        return self.steps * WARP

    @property
    def inputs(self) -> Layout:
        return Layout(self.tall, self.tall + self.height - 1, self.columns + self.steps * BLOCK - RUN)

    @property
    def slopes(self) -> Layout:
        return Layout(self.tall, self.tall, self.columns)

    @property
    def sums_step(self) -> int:
        """From one column of `dy` to the next."""
        return self.steps * BLOCK + SUM_PADDING

    @property
    def shared_bytes(self) -> int:
        return max(2 * (self.inputs.size + self.slopes.size), 4 * self.height * RUN * self.sums_step)


def steps_for(outputs: int, width: int, shift: int) -> int:
    """The BLOCKs that hold the windows of `outputs` neighbours, if the first begins `shift` columns in."""
    return ceil_div(shift + outputs + width - 1, BLOCK)


class Taps(NamedTuple):
    """A depthwise weight."""

    height: int
    width: int
    channel: Long
    row: Long
    column: Long


class Tiles(NamedTuple):
    """A channel's tiles count through `across`, `down` and the images. Each of its `parts` takes every so many."""

    total: int
    parts: Divisor
    across: Divisor
    down: Divisor
    top: int  # How far the first tile's inputs start before the image.
    left: int  # Likewise, and a multiple of the lanes.
    shift: int  # What that added to the padding.
    source: Plane
    target: Plane
    taps: Taps
