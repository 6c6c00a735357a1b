"""The arguments of the plain pooling kernels."""

from __future__ import annotations

from typing import NamedTuple

from numdnn.backend import Window


class Axis(NamedTuple):
    """How a pool's windows lie along one spatial axis."""

    inputs: int
    outputs: int
    size: int  # 0 for an adaptive pool.
    stride: int
    dilation: int
    before: int
    after: int


Axes = tuple[Axis, ...]  # Depth, height and width.


def axes_of(window: Window | None, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> Axes:
    return tuple(map(Axis, x_shape[2:], y_shape[2:], *(window or Window(size=(0, 0, 0)))))
