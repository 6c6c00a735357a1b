"""Of sampling at the points of a grid."""

from typing import NamedTuple

from numdnn.backend.problems.grid_sample import Side

from ...skeletons.geometry import Cut

BLOCK = 128  # Points that are tabulated together.


class Distances(NamedTuple):
    image: int
    channel: int  # In a grid, from one coordinate to the next.
    pixel: int


class Scene(NamedTuple):
    width: Side
    height: Side
    depth: Side
    pixels: int  # Of one image.
    points: Cut
    channels: Cut
    x: Distances
    y: Distances
    grid: Distances
