"""Of running totals and extremes."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Spacing(NamedTuple):
    """The strides of `(outer, size, inner)`."""

    outer: int
    along: int
    inner: int


class Scans(NamedTuple):
    lines: Cut  # One for each outer and inner index.
    size: int
    inner: int
    x: Spacing
    y: Spacing
    indices: Spacing
