"""The arguments of the norm kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...skeletons.epilogue.geometry import PerChannel
from ...skeletons.normalisation.geometry import Affine, Runs


class Statistics(NamedTuple):
    mean: Any
    rstd: Any
    running_mean: PerChannel
    running_var: PerChannel
    momentum: float
    eps: float
    unbias: float  # n / (n - 1).
    x: Any
    runs: Runs  # Of a channel.


class Slopes(NamedTuple):
    """What the backward pass reads."""

    dy: Any
    x: Any
    y: Any
    affine: Affine


class Gradients(NamedTuple):
    dx: Any
    dresidual: Any
    dweight: PerChannel
    dbias: PerChannel
    share: float  # 1 / n in training, and otherwise 0: how much the statistics depend on each value.
