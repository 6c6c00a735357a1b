"""The arguments of the norm kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Long
from ...skeletons.epilogue.geometry import PerChannel
from ...skeletons.normalisation.geometry import Affine, Runs


class Rows(NamedTuple):
    """An `(outer, channels, inner)` array that is dense but for its first axis, as a slice of the channels is."""

    data: Any
    step: Long


class Statistics(NamedTuple):
    mean: Any
    rstd: Any
    running_mean: PerChannel
    running_var: PerChannel
    momentum: float
    eps: float
    unbias: float  # n / (n - 1).
    batch_mean: Any  # Null unless the moments are known.
    batch_variance: Any
    x: Any
    runs: Runs  # Of a channel.


class Slopes(NamedTuple):
    """What the backward pass reads."""

    dy: Rows
    x: Rows
    y: Rows
    affine: Affine


class Gradients(NamedTuple):
    dx: Rows
    dresidual: Rows
    dweight: PerChannel
    dbias: PerChannel
    share: float  # 1 / n in training, and otherwise 0: how much the statistics depend on each value.
