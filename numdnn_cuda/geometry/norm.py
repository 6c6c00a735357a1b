"""The arguments of the norm kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arguments import Long
from .epilogue import PerChannel


class Runs(NamedTuple):
    """The values that share a mean: `number` runs, `step` apart, each of `length` adjacent ones."""

    number: Long
    step: Long
    length: Long
    share: float  # Of one value in their mean.

    @classmethod
    def of(cls, number: int, step: int, length: int) -> Runs:
        return cls(Long(number), Long(step), Long(length), 1 / (number * length))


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
    mean: Any
    rstd: Any
    weight: PerChannel
    bias: PerChannel
    a: float  # The activation's run-time arguments.
    b: float


class Gradients(NamedTuple):
    dx: Any
    dresidual: Any
    dweight: PerChannel
    dbias: PerChannel
    share: float  # 1 / n in training, and otherwise 0: how much the statistics depend on each value.
