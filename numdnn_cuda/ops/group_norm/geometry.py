"""The arguments of the group norm kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor
from ...skeletons.sweep.geometry import Sweep


class Images(NamedTuple):
    """How the threads share out dense images. Each channel of each image is summed in `parts`.

    With the channels innermost, each image has its own blocks of `sweep`. Otherwise `2 ** sweep.shift`
    neighbouring threads take one part of a plane, and the sweep's items are that plane's vectors.
    """

    sweep: Sweep
    parts: Divisor
    batch: int
    channels: Divisor
    groups: int
    width: Divisor  # The channels in a group.


class Parts(NamedTuple):
    """Two partial results for each `(image, part, channel)`, and how many values they stand for."""

    first: Any
    second: Any
    span: float
    last_span: float
    whole: float  # Of a group.
