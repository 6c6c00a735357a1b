"""Margins: the padding of one call, which `pad` and `conv` share."""

from __future__ import annotations

from typing import NamedTuple

from ..._errors import ArgumentError
from ..._runtime.description import Description
from ...backend import Tensor, Window
from ...backend.planner import scratch
from ...backend.tensor import Shape, is_addressable
from ..gradients import Form
from ..spatial import Axes
from .problems import Pad, PadBackward, widest


class Margins(NamedTuple):
    axes: Axes
    window: Window
    mode: str
    padded: Form

    @classmethod
    def of(cls, axes: Axes, x: Form, before: Shape, after: Shape, mode: str) -> Margins:
        batch, channels, *extent = axes.five(x.shape)
        if 0 in extent:
            raise ArgumentError(f"x has an empty spatial axis: its shape is {x.shape}")
        for size, *sides in zip(extent, before, after, strict=True):
            if max(sides) > widest(mode, size):
                raise ArgumentError(
                    f"padding of {max(sides)} is too wide for an axis of size {size}: "
                    f"{mode!r} allows at most {widest(mode, size)}"
                )
        shape = axes.shape((batch, channels, *map(sum, zip(before, extent, after, strict=True))))
        margins = cls(axes, Window(before=before, after=after), mode, x._replace(shape=shape))
        if not is_addressable(margins.room()):
            raise ArgumentError(f"padding makes a shape of {shape}, which is too large to address")
        return margins

    def room(self) -> Tensor:
        return scratch(*self.padded)

    def pad(self, call: Description, x: Tensor, y: Tensor, value: float = 0.0) -> Tensor:
        call.run(
            Pad(window=self.window, mode=self.mode, value=value, x=self.axes.canonical(x), y=self.axes.canonical(y))
        )
        return y

    def gather(self, call: Description, dy: Tensor, dx: Tensor) -> None:
        """The gradient of `pad`."""
        call.run(
            PadBackward(window=self.window, mode=self.mode, dy=self.axes.canonical(dy), dx=self.axes.canonical(dx))
        )
