"""Of a sliding window."""

from typing import NamedTuple

from ..geometry import Cut, Strides


class Axis(NamedTuple):
    """Tap `t` of output `o` reads input `o * stride - before + t * dilation`."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int


class Sliding(NamedTuple):
    """A filter's way over `x`, and the pixels of `y` that it gives."""

    depth: Axis
    height: Axis
    width: Axis
    taps: int
    x: Strides
    y: Strides


class Staging(NamedTuple):
    """Blocks of a plane's outputs, and the padded copy of the inputs under one."""

    window: Sliding
    rows: Cut
    columns: Cut
    staged_rows: int  # Of one depth tap and one phase.
    pitch: int  # Of a staged row.
    taps: tuple[int, ...]  # Each tap's offset among the staged pixels.
    size: int
