"""Finding an item's place in a Volume, for the window kernels that take any size."""

from __future__ import annotations

from typing import NamedTuple

from numba import cuda

from .geometry import Volume


class Position(NamedTuple):
    image: int
    outer: int
    middle: int
    inner: int


@cuda.jit(device=True)
def position_of(g: Volume, item: int, length: int) -> Position:
    """An item's place, where items are `length` apart on the middle axis."""
    by_inner, by_middle, by_outer = g.radices
    rest, inner = divmod(item, by_inner)
    rest, middle = divmod(rest, by_middle)
    image, outer = divmod(rest, by_outer)
    return Position(image, outer, middle * length, inner)


@cuda.jit(device=True)
def output_offset(g: Volume, at: Position, channel: int) -> int:
    outer, middle, inner = g.axes
    start = at.image * g.output_image + channel * g.output_channel
    return start + at.outer * outer.output_step + at.middle * middle.output_step + at.inner * inner.output_step
