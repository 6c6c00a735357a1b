"""The geometry of the kernel that collects a result's terms."""

from __future__ import annotations

from typing import NamedTuple

from ...arguments import Divisor, Long

THREADS = 256
CHANNELS = 4  # Of one thread.


class Reach(NamedTuple):
    """One spatial axis of a window, whose stride or dilation is 1."""

    stride: Divisor
    dilation: int
    before: int
    size: int
    outputs: int
    tap_step: Long  # Among the terms.
    output_step: Long


class Collection(NamedTuple):
    items: int
    # Channels, width, height, depth and channels again, fastest first. One of the two is 1.
    radices: tuple[Divisor, ...]
    axes: tuple[Reach, ...]
    channels: int
    image_step: Long  # Among the terms.
    channel_step: Long
    steps: tuple[Long, ...]  # Of the result.
