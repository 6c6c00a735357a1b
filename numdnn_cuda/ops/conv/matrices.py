"""A convolution's tensors as the matrices of a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numdnn.backend import Tensor

from ...arguments import Long, check_counts
from ...skeletons.contraction.geometry import Matrix, Walk, group_steps
from ...skeletons.window import check_positions
from .roles import Roles


def _features(channels: int, size: Sequence[int], steps: Sequence[int], taps_first: bool, *moves: Any) -> Walk:
    """`steps` are those of the channel, depth, height and width."""
    if taps_first:
        return Walk.over((1, *size[::-1], channels), (0, *steps[::-1]), *moves)
    return Walk.over((channels, *size[::-1], 1), (steps[0], *steps[:0:-1], 0), *moves)


def windows(roles: Roles, taps_first: bool = False) -> Matrix:
    """The input: a row for each output pixel, and a column for each tap and channel under it."""
    x, weight, y, window = roles
    check_positions(x, window)
    steps, channels = x.strides[:1:-1], weight.shape[2]
    stride, dilation, before = window.stride[::-1], window.dilation[::-1], window.before[::-1]
    pixels = Walk.over(
        (1, *y.shape[:1:-1], y.shape[0]),
        (0, *(a * b for a, b in zip(steps, stride, strict=True)), x.strides[0]),
        stride,
        tuple(-padding for padding in before),
        Long(-sum(a * b for a, b in zip(steps, before, strict=True))),
    )
    apart = (a * b for a, b in zip(x.strides[2:], window.dilation, strict=True))
    features = _features(channels, window.size, (x.strides[1], *apart), taps_first, dilation)
    if max(*window.before, *window.after) <= 0:  # There is no padding to look out for.
        pixels, features = pixels._replace(moves=(0, 0, 0)), features._replace(moves=(0, 0, 0))
    return Matrix(x, pixels, features, group_steps(channels * x.strides[1]), x.shape[:1:-1], not x.channels_last)


def filters(weight: Tensor, taps_first: bool = False) -> Matrix:
    """A row for each output channel, and the columns of `windows`."""
    _, outputs, channels, *size = weight.shape
    features = _features(channels, size, weight.strides[2:], taps_first)
    rows = Walk.line(outputs, weight.strides[1])
    return Matrix(weight, rows, features, group_steps(weight.strides[0]), along_rows=weight.strides[1] == 1)


def outputs(y: Tensor, groups: int) -> Matrix:
    """A row for each pixel, and a column for each channel."""
    pixels = Walk.over((1, *y.shape[:1:-1], y.shape[0]), (0, *y.strides[:1:-1], y.strides[0]))
    check_counts(y.shape[1])
    channels = y.shape[1] // groups
    return Matrix(
        y,
        pixels,
        Walk.line(channels, y.strides[1]),
        group_steps(channels * y.strides[1]),
        along_rows=not y.channels_last,
    )
