"""A convolution as its definition has it, for the kernels that must sometimes work a sum out again."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import Tensor, Window

from ...arguments import Divisor, Long


class Reach(NamedTuple):
    """Along one spatial axis, output `p` meets input `p * stride - before + tap * dilation`."""

    inputs: int
    outputs: Divisor
    size: int
    stride: int
    dilation: int
    before: int
    input_step: Long
    tap_step: Long
    gaps: int = 0  # 1 if only the even inputs exist.


class Definition(NamedTuple):
    """The weight may be a bundle's, with the filters of several groups on the diagonal of each block."""

    x: Any
    weight: Any
    axes: tuple[Reach, ...]
    batch: int
    filters: int  # In all.
    in_block: Divisor  # Filters.
    in_group: Divisor
    channels: int  # In a group.
    input_steps: tuple[Long, ...]  # Image, channel.
    weight_steps: tuple[Long, ...]  # Block, filter, channel.

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, y: Tensor, window: Window, members: int = 1) -> Definition:
        """Each block of the weight has `members` groups."""
        steps = map(Long, x.strides[2:]), map(Long, weight.strides[3:])
        columns = x.shape[2:], map(Divisor.of, y.shape[2:]), window.size, window.stride, window.dilation, window.before
        axes = tuple(Reach(*fields) for fields in zip(*columns, *steps, strict=True))
        filters, channels = weight.shape[1:3]
        sizes = Divisor.of(filters), Divisor.of(filters // members), channels // members
        input_steps, weight_steps = tuple(map(Long, x.strides[:2])), tuple(map(Long, weight.strides[:3]))
        return cls(x, weight, axes, y.shape[0], y.shape[1], *sizes, input_steps, weight_steps)
