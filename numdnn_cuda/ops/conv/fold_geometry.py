"""The geometry of the copy that folds an image."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor, Long


class Fold(NamedTuple):
    """A copy that puts the rows under a filter side by side, as channels."""

    items: int
    width: Divisor  # Of the copy.
    height: Divisor
    depth: Divisor
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    extent: tuple[int, ...]  # Of the source.
    steps: tuple[Long, ...]  # Of the source: image, channel, plane, row, pixel.
