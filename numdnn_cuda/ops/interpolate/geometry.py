"""The arguments of the interpolation kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long, Single


class Axis(NamedTuple):
    """The contract's Ruler, and tables made from it."""

    inputs: int
    outputs: int
    step: Long
    start: Long
    unit: Long
    ratio: Single  # inputs / outputs.
    blends: int
    lows: Any  # The first input of each output.
    weights: Any  # The two of each output.
    firsts: Any  # For each input, and one past the last: the first output whose low is not before it.


class Grids(NamedTuple):
    """A dense source and target, each `(outer, depth, height, width, inner)`."""

    items: int
    outer: Long
    vectors: Divisor  # Of `inner`.
    target: tuple[Divisor, Divisor, Divisor]
    source: tuple[int, int, int]
    target_step: Long  # Along `outer`.
    source_step: Long
