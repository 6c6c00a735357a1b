"""The arguments of the interpolation kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend.problems.interpolate import Ruler


class Table(NamedTuple):
    """What a small kernel first works out for one axis."""

    ruler: Ruler
    spans: Any  # For each target, where its sources begin and end.
    lows: Any  # The first input of each output.
    weights: Any  # A row for each output.


class Axis(NamedTuple):
    """A Table, for a tile kernel."""

    taps: int  # The length of a row of weights.
    spans: Any
    lows: Any
    weights: Any
