"""Of group normalisation."""

from typing import NamedTuple

from ...skeletons.reduction.geometry import Channels

TABLE_ROWS = 6  # Group norm's coefficients for each channel of each image.


class Images(NamedTuple):
    """A batch in which each image has statistics of its own."""

    layout: Channels  # Of one image.
    items: int  # In one image.
    size: int
    parts: int  # Of each channel's sums in one image.
    a: float  # The activation's arguments.
    b: float
    pivot_pitch: int  # From one image's pivots to the next's.
    pivot_stride: int


class Groups(NamedTuple):
    channels: int
    width: int  # The channels in a group.
    pixels: int
    parts: int
    pivot_pitch: int
    pivot_stride: int
    eps: float
