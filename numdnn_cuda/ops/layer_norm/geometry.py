"""The arguments of the layer norm kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long


class Rows(NamedTuple):
    """A dense matrix, and the statistics of its rows. A team of threads holds one piece of a row."""

    height: int
    length: Long
    pieces: Divisor
    mean: Any  # Null for RMS norm.
    rstd: Any
    share: float  # 1 / length.


class Gradients(NamedTuple):
    """Any may be null. Those of the parameters have a row for each block of a piece, to be added up."""

    dx: Any
    dweights: Any
    dbiases: Any
    stride: int  # From one of a team's rows to the next.
