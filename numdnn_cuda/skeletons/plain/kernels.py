"""What the plain kernels share. Like them, it is stock `numba.cuda`."""

from __future__ import annotations

import math
from typing import Any

from numba import cuda

Array = Any  # For annotations. Images are (images, channels, depth, height, width), with any strides.
Point = tuple[int, int, int]  # A depth, a row and a column.


@cuda.jit(device=True)
def unravel(item: int, shape: tuple[int, ...]) -> tuple[int, int, int, int, int]:
    """The indices of an item among five axes, of which the last moves fastest."""
    item, column = divmod(item, shape[4])
    item, row = divmod(item, shape[3])
    item, plane = divmod(item, shape[2])
    image, channel = divmod(item, shape[1])
    return image, channel, plane, row, column


@cuda.jit(device=True)
def add(total: float, lost: float, term: float) -> tuple[float, float]:
    """A step of Kahan's sum: what rounding took from the total joins the next term, so a long sum does not drift."""
    term += lost
    after = total + term
    return after, term - (after - total) if math.isfinite(after) else 0.0
