"""The geometry of the window kernels: depthwise convolution and pooling."""

from __future__ import annotations

from typing import NamedTuple

from numdnn.backend import Tensor

from ...arguments import Divisor, Long
from ..sweep.geometry import Sweep


class Patch(NamedTuple):
    """What is compiled into a patch kernel: a square filter, and the outputs that one thread keeps.

    A transposed patch runs the window backwards, from `dy` to `dx`, and meets only the taps that
    its stride phase has.
    """

    size: int
    stride: int
    lanes: int  # Channels in a thread's vector.
    rows: int
    columns: int
    unit_pixels: bool = False  # Neighbouring pixels are adjacent in memory.
    paired: bool = False  # And two of them are stored at once.
    transposed: bool = False
    phase: tuple[int, int] = (0, 0)  # If transposed, the padding modulo the stride.

    def back(self, axis: int) -> int:
        """How many sources before the patch's own a transposed patch reaches."""
        return (self.size - 1 - self.phase[axis]) // self.stride

    def reach(self, axis: int) -> int:
        """The sources that a patch reads along an axis."""
        count = (self.rows, self.columns)[axis]
        if self.transposed:
            return (count - 1 + self.phase[axis]) // self.stride + self.back(axis) + 1
        return (count - 1) * self.stride + self.size

    def step(self, axis: int) -> int:
        """The sources from one patch to the next."""
        count = (self.rows, self.columns)[axis]
        return count // self.stride if self.transposed else count * self.stride

    def tap_rule(self, axis: int) -> tuple[int, int, int]:
        """(a, b, c) such that source i meets output p through tap `a * i + b * p + c`."""
        if self.transposed:
            return -self.stride, 1, self.phase[axis] + self.back(axis) * self.stride
        return 1, -self.stride, 0


class Plane(NamedTuple):
    """A 2-D image's size and steps. Offsets within one image fit 32 bits."""

    height: int
    width: int
    image: Long
    channel: Long
    row: int
    pixel: int

    @classmethod
    def of(cls, tensor: Tensor) -> Plane:
        image, channel, _, row, pixel = tensor.strides
        return cls(tensor.shape[3], tensor.shape[4], Long(image), Long(channel), row, pixel)


class Patches(NamedTuple):
    sweep: Sweep  # Its items are patches.
    down: Divisor
    across: Divisor
    top: int  # How far the first patch's sources start before the image.
    left: int
    source: Plane
    target: Plane


class Axis(NamedTuple):
    """One spatial axis of a window whose size is a run-time value."""

    inputs: int
    outputs: int
    size: int  # 0 for an adaptive pool.
    stride: int
    dilation: int
    before: int
    after: int
    input_step: Long
    output_step: Long
    tap_step: Long


class Volume(NamedTuple):
    """The geometry of the window kernels that serve any shape. Items count through `radices`, fastest first."""

    sweep: Sweep
    radices: tuple[Divisor, Divisor, Divisor]
    axes: tuple[Axis, Axis, Axis]
    input_image: Long
    input_channel: Long
    output_image: Long
    output_channel: Long


class Filters(NamedTuple):
    """The channels of a convolution with few of them in a group."""

    outputs: Divisor  # In a group.
    inputs: int
    group_step: Long
    output_step: Long
    input_step: Long
