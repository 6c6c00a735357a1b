"""Of gathering by indices."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Lines(NamedTuple):
    """The strides of `(outer, lines, inner)`."""

    outer: int
    line: int
    inner: int


class Lookup(NamedTuple):
    places: int  # How many indices there are.
    step: int
    size: int  # Of the axis that they index.
    frozen: int


class Gathering(NamedTuple):
    lookup: Lookup
    source: Lines
    target: Lines
    lines: Cut  # Of the target.
    columns: Cut
    accumulate: bool
