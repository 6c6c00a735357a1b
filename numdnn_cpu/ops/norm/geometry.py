"""Of batch normalisation."""

from typing import NamedTuple

from ...skeletons.reduction.geometry import Channels, Totals


class Norm(NamedTuple):
    layout: Channels
    a: float  # The activation's arguments.
    b: float
    training: bool
    x_gap: int = 0  # The elements after each pixel, where a tensor is a part of a concatenation.
    y_gap: int = 0
    pivot_stride: int = 0


class Statistics(NamedTuple):
    totals: Totals  # Its scale is one over the number of values in a channel.
    pivot_stride: int
    training: bool
    unbias: float
    momentum: float
    eps: float
