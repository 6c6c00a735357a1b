"""Views, and the copies that join, repeat and pad."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import numdnn

from ..._ops.pad.problems import widest
from ...backend import FLOATS, Tensor
from ...backend.planner import scratch
from .._folding import known
from .._lowering import lowering
from .._table import operator
from .._values import (
    Numbers,
    axes_of,
    axis_of,
    common_shape,
    joined,
    last_order,
    listed,
    require,
    reshaped,
    scalar,
    taken,
)


@operator()
def Reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(listed(shape))]
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) and not x.size % rest:
        sizes[sizes.index(-1)] = x.size // rest
    require(min(sizes, default=0) >= 0, f"the shape {x.shape} cannot become {listed(shape)}")
    return reshaped(x, sizes)


@operator()
def Flatten(x: Tensor, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for {x.ndim} axes")
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator()
def Squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    gone = axes_of(axes or (), x.ndim) or [axis for axis, size in enumerate(x.shape) if size == 1]
    require(all(x.shape[axis] == 1 for axis in gone), f"the axes {gone} of {x.shape} are not all of size 1")
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator()
def Unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    rank, sizes = x.ndim + len(listed(axes)), iter(x.shape)
    new = axes_of(axes, rank)
    return reshaped(x, [1 if axis in new else next(sizes) for axis in range(rank)])


@operator()
def Transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    axes = range(x.ndim)[::-1] if perm is None else axes_of(perm, x.ndim)
    require(len(axes) == x.ndim, f"perm={perm} does not have {x.ndim} axes")
    return x.permute(*axes)


@operator()
def Expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(common_shape(x.shape, tuple(listed(shape))))


@operator()
def Slice(
    x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None
) -> Tensor:
    count = len(listed(starts))
    chosen = range(count) if axes is None else axes_of(axes, x.ndim)
    for axis, start, end, step in zip(chosen, listed(starts), listed(ends), listed(steps) or [1] * count, strict=True):
        size = x.shape[axis]
        indices = range(size)[max(start, -size) : end : step]  # Unlike Python's, a start before the first is the first.
        x = x.slice(axis, indices.start, len(indices), step if len(indices) > 1 else 1)
    return x


@operator()
def Split(x: Tensor, split: Numbers | None = None, axis: int = 0, num_outputs: int | None = None) -> list[Tensor]:
    size, count = x.shape[axis := axis_of(axis, x.ndim)], len(lowering().outputs)
    share = -(-size // count)
    sizes = listed(split) or [min(share, max(size - part * share, 0)) for part in range(count)]
    require(min(sizes) >= 0 and sum(sizes) == size, f"the parts {sizes} do not make up an axis of size {size}")
    return [x.slice(axis, end - part, part) for part, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@operator()
def Concat(*parts: Tensor, axis: int) -> Tensor:
    return joined(parts, axis)


@operator()
def Tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = listed(repeats)
    require(min(counts, default=0) >= 0, f"the repeats {counts} are negative")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return x.broadcast(shape)
    return lowering().repeat(x, counts, scratch(shape, x.dtype))


def _rearranged(x: Tensor, split: Sequence[int], axes: Sequence[int], shape: Sequence[int]) -> Tensor:
    """One copy, which keeps channels last if they are."""
    parts, y = reshaped(x, split).permute(*axes), scratch(shape, x.dtype, last_order(x) if x.channels_last else None)
    lowering().copy(parts, y.reshape(*parts.shape))
    return y


@operator(mode=("DCR", "CRD"))
def DepthToSpace(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, h, w), b = x.shape, blocksize
    c = channels // b**2
    split, axes = ((b, b, c), (3, 4, 1, 5, 2)) if mode == "DCR" else ((c, b, b), (1, 4, 2, 5, 3))
    return _rearranged(x, (n, *split, h, w), (0, *axes), (n, c, h * b, w * b))


@operator(mode=("DCR", "CRD"))
def SpaceToDepth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, height, width), b = x.shape, blocksize
    h, w, axes = height // b, width // b, (3, 5, 1) if mode == "DCR" else (1, 3, 5)
    return _rearranged(x, (n, c, h, b, w, b), (0, *axes, 2, 4), (n, c * b * b, h, w))


def sides_of(x: Tensor, pads: Numbers, axes: Tensor | None = None) -> list[tuple[int, int]]:
    """A Pad's before and after, for every axis."""
    chosen, amounts = range(x.ndim) if axes is None else axes_of(axes, x.ndim), listed(pads)
    given = dict(zip(chosen, zip(amounts[: len(chosen)], amounts[len(chosen) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(x.ndim)]


@operator(mode=("constant", "reflect", "edge", "wrap"))
def Pad(x: Tensor, pads: Numbers, value: Any = None, axes: Tensor | None = None, mode: Any = "constant") -> Tensor:
    sides = sides_of(x, pads, axes)
    if not any(map(any, sides)):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)]
    left = [size + min(before, 0) + min(after, 0) for size, (before, after) in zip(x.shape, sides, strict=True)]
    fits = min(shape) >= 0 and (mode == "constant" or min(left) >= 0)
    require(fits, f"the pads {sides} crop more than there is of {x.shape}")
    if mode == "constant":
        value = scalar(value.reshape() if value.size else 0) if isinstance(value, Tensor) else value or 0
        y = scratch(shape, x.dtype, x.order)
        return lowering().pad(x, sides, value, y) if min(left) > 0 else lowering().fill(value, y)
    own = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    is_spatial = 3 <= x.ndim <= 5 and x.dtype in FLOATS and x.size and not any((*sides[0], *sides[1]))
    if is_spatial and all(
        0 <= side <= widest(own, size) for size, pair in zip(x.shape, sides, strict=True) for side in pair
    ):
        return numdnn.pad(x, tuple(map(tuple, sides[2:])), mode=own)
    for axis, (before, after) in enumerate(sides):
        x = x.slice(axis, max(-before, 0), left[axis])
        if max(before, after) > 0:
            x = taken(x, known(np.pad(np.arange(left[axis]), (max(before, 0), max(after, 0)), mode)), axis)
    return x
