"""The geometry of the elementwise kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numdnn.backend import Expr

from ...arguments import Divisor, Long

THREADS = 256
TILE = 64  # A transposition moves tiles of this many elements each way.


class Access(NamedTuple):
    """How a thread's vector lies in one array.

    "run": adjacent and aligned. "one": a single element serves every lane. "apart": at any stride.
    "index": as "apart", but the offsets themselves are the values, and there is no memory.
    """

    kind: str
    dtype: str
    still: bool = False  # All of a thread's vectors are the same one.


class Body(NamedTuple):
    """What is compiled in."""

    structure: Expr
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    lanes: int
    depth: int  # Vectors of each array that a thread has under way.


class Strided(NamedTuple):
    data: Any
    outer: tuple[Long, ...]  # A step for each digit of a thread's place, fastest first.
    inner: tuple[Long, ...]  # And for each digit of a vector's number among those that the thread visits.
    lane: Long


class Span(NamedTuple):
    items: int
    radices: tuple[Divisor, ...]  # One fewer than the digits.

    @classmethod
    def of(cls, sizes: Sequence[int], rank: int) -> Span:
        return cls(math.prod(sizes), tuple(Divisor.of(size) for size in padded(sizes, rank, 1)[:-1]))


class Finish(NamedTuple):
    """What a kernel compiles in of a Chain. Operand 0 of the structure is the link, and any sum is its last result."""

    body: Body
    link: str  # Its dtype.
    has_sum: bool


class Ending(NamedTuple):
    """A Chain's arrays. The outer digit of each is the column, and the inner ones are the row's."""

    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    numbers: tuple[Any, ...]
    rows: Span
    parts: Any  # Rows of float32, whose sum is the Chain's.


class Bound(NamedTuple):
    """A Map's thread visits places `gap` apart along one axis, from `dot(digits, steps)` on."""

    steps: tuple[Long, ...]
    gap: Long
    size: Long


class Teams(NamedTuple):
    """Threads whose indices differ only in the bits from `low` up to `high` sum one part of a vector of results."""

    low: int
    high: int
    groups: Divisor  # Blocks that cover the results once.
    span: int  # Terms in a part.


def padded(values: Sequence[int], multiple: int, filler: int) -> list[int]:
    """Fastest first, and filled up to a multiple, so that most shapes share one kernel."""
    return [*values[::-1], *[filler] * (-len(values) % multiple if values else multiple)]


def steps_of(strides: Sequence[int], multiple: int) -> tuple[Long, ...]:
    return tuple(map(Long, padded(strides, multiple, 0)))
