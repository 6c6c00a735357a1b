"""Of padding."""

from typing import NamedTuple

from numdnn.backend.problems.pad import Border

from ...skeletons.geometry import Cut


class Frame(NamedTuple):
    """A dense source and target, each `(outer, depth, height, width, inner)`."""

    depth: Border
    height: Border
    width: Border
    inner: int
    rows: Cut  # Of the target.
    value: float
