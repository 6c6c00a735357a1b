"""The geometry of the elementwise kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long

RANK = 5  # The most axes that one launch covers.
THREADS = 256
UNROLL = 4  # Vectors that each thread has under way.
TILE = 64  # A transposition moves tiles of this many elements each way.


class Strided(NamedTuple):
    data: Any
    steps: tuple[Long, ...]  # For each digit of the index, fastest first.


class Span(NamedTuple):
    items: int
    radices: tuple[Divisor, ...]  # One fewer than the digits.
