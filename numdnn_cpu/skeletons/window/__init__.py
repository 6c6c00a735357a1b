"""A window that slides over an image: of a convolution or a pool."""

from __future__ import annotations

import itertools

from numdnn.backend import Tensor, Window

from ...variants import Shape
from ..blocking import ITEM_ELEMENTS, cut, round_up, strides_of
from .geometry import Axis, Sliding, Staging


def sliding(x: Tensor, y: Tensor, window: Window) -> Sliding:
    sizes = zip(x.shape[2:], y.shape[2:], window.size, window.stride, window.dilation, window.before, strict=True)
    depth, height, width = (Axis(*axis) for axis in sizes)
    return Sliding(depth, height, width, window.taps, strides_of(x), strides_of(y))


def staging(x: Tensor, y: Tensor, window: Window, shape: Shape) -> Staging:
    (height, width), (_, row_stride, phases) = y.shape[3:], window.stride
    budget = ITEM_ELEMENTS // (window.size[0] * row_stride * phases)
    columns = cut(width, budget // shape.rows, shape.columns)
    rows = cut(height, budget // columns.block, shape.rows)
    pitch = round_up(columns.block + (window.reach[2] - 1) // phases, shape.lanes)
    staged_rows = (min(rows.block, height) - 1) * row_stride + window.reach[1]

    def staged_offset(d: int, h: int, w: int) -> int:
        column, phase = divmod(w * window.dilation[2], phases)
        return ((d * phases + phase) * staged_rows + h * window.dilation[1]) * pitch + column

    taps = tuple(itertools.starmap(staged_offset, itertools.product(*map(range, window.size))))
    size = window.size[0] * phases * staged_rows * pitch
    return Staging(sliding(x, y, window), rows, columns, staged_rows, pitch, taps, size)
