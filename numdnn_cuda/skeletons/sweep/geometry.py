"""Sweep: how the window and reduction kernels share out channels and items among threads."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor, Long
from ...target import WARP
from ..blocking import ceil_div, round_up

DEPTH = 4  # Vectors of each array that a thread loads at once, so the fewest that it is worth giving one.
LARGEST_TEAM = 1024  # Its rows take all the registers of a multiprocessor.
_TOLERATED_WASTE = 1.15  # Of the threads of a block that lie past the last channel.


class Sweep(NamedTuple):
    """A thread keeps one vector of channels, and visits items: pixels, patches or rows.

    A block is `2 ** shift` threads wide across the channels, and as high across the items as its
    threads allow. It covers one part: `span` consecutive items.
    """

    vectors: int  # Of channels.
    shift: int
    columns: Divisor  # Blocks side by side across the channels.
    items: int
    span: int

    @classmethod
    def of(cls, vectors: int, items: int, width: int, span: int) -> Sweep:
        return cls(vectors, width.bit_length() - 1, Divisor.of(ceil_div(vectors, width)), items, min(span, items))

    @classmethod
    def filling(cls, vectors: int, items: int, width: int, threads: int, blocks: int, least: int = 1) -> Sweep:
        """A sweep of at most about `blocks` blocks, whose threads each visit `least` items or more."""
        height, parts = threads // width, max(blocks // ceil_div(vectors, width), 1)
        return cls.of(vectors, items, width, height * max(ceil_div(items, parts * height), least))

    @property
    def parts(self) -> int:
        return ceil_div(self.items, self.span)

    @property
    def blocks(self) -> int:
        return self.parts * self.columns.value


def width_for(vectors: int, widest: int = WARP) -> int:
    """The widest block that leaves few threads without a channel, but no narrower than 4 for that reason."""
    width = min(widest, 1 << (vectors - 1).bit_length())
    while width > 4 and round_up(vectors, width) > _TOLERATED_WASTE * vectors:
        width //= 2
    return width


class Items(NamedTuple):
    """Where the items of a dense `(outer, channels, inner)` array lie."""

    sweep: Sweep
    inner: Divisor  # In vectors. 1 if the vectors run along the channels.
    outer_step: Long
    channel_step: Long
