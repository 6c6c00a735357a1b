"""From the caller's axes and windows to the `(N, C, D, H, W)` that problems have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, overload

from .._errors import ArgumentError
from ..backend import Order, Tensor, Window
from ..backend.tensor import MAX_BYTES, Shape
from ..backend.window import MAX_INTEGER, window_counts
from .arguments import integer


@dataclass(frozen=True)
class Axes:
    """How a caller's arrays are arranged."""

    spatial: int  # The number of spatial axes.
    last: bool  # The channel axis comes after them.

    @classmethod
    def of(cls, tensor: Tensor, channel_axis: Any, least: int = 1) -> Axes:
        if not 2 + least <= tensor.ndim <= 5:
            raise ArgumentError(
                f"{tensor.buffer} has shape {tensor.shape}; it needs a batch axis, a channel axis "
                f"and {least} to 3 spatial axes"
            )
        if integer("channel_axis", channel_axis, -MAX_INTEGER) not in (1, -1, tensor.ndim - 1):
            raise ArgumentError(f"channel_axis={channel_axis!r} must be 1 or -1")
        return cls(tensor.ndim - 2, channel_axis != 1)

    @overload
    def canonical(self, tensor: Tensor) -> Tensor: ...
    @overload
    def canonical(self, tensor: Tensor | None) -> Tensor | None: ...
    def canonical(self, tensor: Tensor | None) -> Tensor | None:
        """The view with five axes."""
        return None if tensor is None else tensor.view(self.five(tensor.shape), self.five(tensor.strides, 0))

    def __call__(self, *tensors: Tensor | None) -> list[Any]:
        """`canonical` of each."""
        return [self.canonical(tensor) for tensor in tensors]

    def given_shape(self, name: str, shape: Any) -> Shape:
        """An argument that is the shape of an array."""
        if not isinstance(shape, tuple) or len(shape) != self.spatial + 2:
            raise ArgumentError(f"{name}={shape!r} must be a tuple of {self.spatial + 2} sizes")
        return tuple(integer(name, size, 0, MAX_BYTES) for size in shape)

    def five(self, values: Shape, filler: int = 1) -> Shape:
        """A shape or strides as `(N, C, D, H, W)`."""
        channel, spatial = (values[-1], values[1:-1]) if self.last else (values[1], values[2:])
        return (values[0], channel, *(filler,) * (3 - self.spatial), *spatial)

    def shape(self, canonical: Shape) -> Shape:
        """The caller's form of a shape with five axes."""
        batch, channels, spatial = canonical[0], canonical[1], canonical[5 - self.spatial :]
        return (batch, *spatial, channels) if self.last else (batch, channels, *spatial)

    def order(self, like: Tensor) -> Order | None:
        """The memory order for a result: that of `like`, or as the axes are given if both orders fit."""
        five = self.canonical(like)
        if five.shape[1] == 1 or not any(five.strides[2:]) or five.channels_last == self.last:
            return None
        return self.memory_order(five.channels_last)

    def memory_order(self, channels_last: bool) -> Order:
        axes = range(self.spatial + 2)
        channel, spatial = (axes[-1], axes[1:-1]) if self.last else (1, axes[2:])
        return (0, *spatial, channel) if channels_last else (0, channel, *spatial)

    def per_axis(self, name: str, value: Any, least: int = 1) -> Shape:
        """One integer for all spatial axes, or one for each, as three. The missing axes get `least`."""
        values = self.each(name, value)
        return (least,) * (3 - self.spatial) + tuple(integer(name, entry, least) for entry in values)

    def each(self, name: str, value: Any) -> tuple[Any, ...]:
        values = value if isinstance(value, tuple) else (value,) * self.spatial
        if len(values) != self.spatial:
            raise ArgumentError(f"{name}={value!r} must have one entry for each of the {self.spatial} spatial axes")
        return values

    def window(self, extent: Shape, size: Shape, stride: Any, padding: Any, dilation: Any) -> Window:
        """The window of `size` over an input of `extent`, from the caller's arguments."""
        return self.padded(extent, size, self.per_axis("stride", stride), padding, self.per_axis("dilation", dilation))

    def padded(self, extent: Shape, size: Shape, stride: Shape, padding: Any, dilation: Shape) -> Window:
        """As `window`, once the stride and the dilation have three axes."""
        window = Window(size, stride, tuple(d if taps > 1 else 1 for d, taps in zip(dilation, size, strict=True)))
        if max(window.reach) > MAX_INTEGER:
            raise ArgumentError(f"dilation={max(dilation)} makes the window wider than {MAX_INTEGER}")
        if padding == "valid":
            return window
        if padding == "same":  # TensorFlow's rule: ceil(n / stride) outputs, with any odd element after.
            sides = zip(extent, window.stride, window.reach, strict=True)
            totals = [max((-(-n // step) - 1) * step + reach - n, 0) for n, step, reach in sides]
            return window._replace(before=tuple(t // 2 for t in totals), after=tuple(t - t // 2 for t in totals))
        if isinstance(padding, str):
            raise ArgumentError(f'padding={padding!r} must be "valid", "same", integers or (before, after) pairs')
        pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in self.each("padding", padding)]
        if any(len(entry) != 2 for entry in pairs):
            raise ArgumentError(f"padding={padding!r}: a nested entry must be a (before, after) pair")
        before, after = (self.per_axis("padding", side, 0) for side in zip(*pairs, strict=True))
        return window._replace(before=before, after=after)

    def output_extent(self, extent: Shape, window: Window, ceil_mode: bool = False) -> Shape:
        """How many windows fit on each axis."""
        if min(extent) < 1:
            raise ArgumentError(f"the input has an empty spatial axis: {extent[3 - self.spatial :]}")
        counts = window_counts(window, extent, ceil_mode)
        for count, n, reach, *padding in zip(counts, extent, window.reach, window.before, window.after, strict=True):
            if count < 1:
                raise ArgumentError(
                    f"a window that spans {reach} does not fit an axis of size {n} with padding {tuple(padding)}"
                )
        return counts
