"""Of gathering by indices."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long

RUN = 64  # Sorted places whose sum is made beforehand if all have one index, so that no thread has a long sum.


class Lookup(NamedTuple):
    indices: Any
    step: Long
    places: int  # How many there are.
    size: int  # Of the axis that they index.
    lowest: int
    frozen: int


class Lines(NamedTuple):
    """An `(outer, lines, inner)` array."""

    data: Any
    outer: Long
    line: Long
    inner: Long


class Spread(NamedTuple):
    """A thread has one vector of one line. A block is `2 ** shift` threads wide, and as high as its threads allow."""

    vectors: int
    shift: int
    across: Divisor  # Blocks side by side.
    lines: Divisor  # For each outer index.
    height: int  # All the lines.
