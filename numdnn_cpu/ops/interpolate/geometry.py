"""Of resampling."""

from typing import NamedTuple

from numdnn.backend.problems.interpolate import Ruler

from ...skeletons.geometry import Cut


class Tabulated(NamedTuple):
    ruler: Ruler
    sources: int  # The inputs, or in the gradient the outputs.
    targets: int
    taps: int  # The length of an output's row of weights.
    at: int  # Where this axis begins in the tables of spans and of origins.
    first_weight: int


class Grids(NamedTuple):
    """A dense source and target, each `(outer, depth, height, width, inner)`."""

    depth: Tabulated
    height: Tabulated
    width: Tabulated
    inner: int
    rows: Cut  # Of the target.
    pitch: int  # Of the private lines.
    backward: bool
