"""The arguments of the kernels that sample at the points of a grid."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend.problems.grid_sample import Side

from ...arguments import Divisor, Long

CROWD, THRONG = 32, 1024  # A cell with more points is summed by a warp; by a block.
CELLS_EACH = 8  # Of a thread that allots room.


class Style(NamedTuple):
    """What is compiled in."""

    wide: str
    mode: str
    rank: int
    lanes: int  # The channels of a group, which one thread takes.
    across: bool  # They are adjacent, and so are the threads of a pixel's groups.


class Steps(NamedTuple):
    image: Long
    channel: Long  # In a grid, from one coordinate to the next.
    pixel: Long


class Points(NamedTuple):
    """A grid. Its points are numbered through all images."""

    data: Any
    steps: Steps
    each: Divisor  # Of an image.
    total: int
    sides: tuple[Side, ...]


class Images(NamedTuple):
    data: Any
    steps: Steps
    pixels: Divisor
    groups: Divisor
    channels: int


class Bins(NamedTuple):
    """The points, sorted by their cells. A cell has those with the same taps."""

    sizes: tuple[Divisor, ...]  # In cells, of each axis.
    cursors: Any  # How many points have been given room, how many crowds there are, and how many throngs.
    counts: Any  # Of each cell.
    starts: Any  # Where its points begin, in the next three:
    arrivals: Any  # As they came. For a crowd or a throng, the first is its number.
    members: Any  # In their order, unless they crowd.
    fractions: Any  # How far each lies beyond its base, on each axis.
    crowds: Any  # The cell of each number. Throngs count down from the end.
    room: int  # For those.
