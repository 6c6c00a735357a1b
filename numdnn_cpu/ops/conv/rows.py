"""A view that simplifies a pointwise convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from numdnn.backend import Tensor, coalesce
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

C = TypeVar("C", bound=Conv | ConvBackwardWeight)


def with_long_rows(problem: C, axes: tuple[int, ...]) -> C:
    """If each pixel depends on only itself, the problem with the pixels along `axes` as one row."""
    images = {name: tensor for name, tensor in problem.tensors.items() if tensor.ndim == 5}
    window = problem.window
    same_pixels = len({tensor.shape[2:] for tensor in images.values()}) == 1
    if window.taps > 1 or max(window.stride) > 1 or any(window.before) or not same_pixels:
        return problem
    rows = coalesce(*(t.view([t.shape[a] for a in axes], [t.strides[a] for a in axes]) for t in images.values()))
    if rows[0].ndim > 1:
        return problem
    merged: dict[str, Any] = dict(zip(images, map(partial(_as_row, axes), images.values(), rows), strict=True))
    return replace(problem, **merged)


def _as_row(axes: tuple[int, ...], image: Tensor, row: Tensor) -> Tensor:
    batch = 1 if 0 in axes else image.shape[0]
    return image.view((batch, image.shape[1], 1, 1, *row.shape), (*image.strides[:4], *row.strides))
