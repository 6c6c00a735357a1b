"""The arguments of the kernels that resample."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor, Long


class Grids(NamedTuple):
    """A dense source and target, each `(outer, depth, height, width, inner)`."""

    items: int
    outer: Long
    vectors: Divisor  # Of `inner`.
    target: tuple[Divisor, Divisor, Divisor]
    source: tuple[int, int, int]
    target_step: Long  # Along `outer`.
    source_step: Long
