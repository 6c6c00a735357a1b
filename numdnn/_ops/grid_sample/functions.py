"""Sampling an image at the points of a grid."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor, accumulator_dtype
from ..arguments import check_float, check_given, check_matches, one_of
from ..dense import write_dense
from ..elementwise.problems import Zero
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .problems import (
    MAX_PIXELS,
    MAX_SIDE,
    PADDING_MODES,
    TAPS,
    GridSample,
    GridSampleBackwardGrid,
    GridSampleBackwardInput,
)


class SampleGradients(NamedTuple):
    """The gradients of `grid_sample`: None for one that is not needed."""

    x: Any
    grid: Any


class _Method(NamedTuple):
    mode: str
    padding_mode: str
    align_corners: bool


def grid_sample(
    x: Any,
    grid: Any,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """The values of `x` at the points of a grid.

    x: `(N, C, H, W)` or `(N, C, D, H, W)`.
    grid: `(N, *result's spatial sizes, 2 or 3)`. A point runs from -1 to 1 across the width, the height and the depth.
    mode: "nearest", "linear" or "cubic", along each axis.
    padding_mode: what lies outside `x`: "zeros", "border" or "reflection".
    align_corners: -1 and 1 are the centres of the corner pixels, and not their outer edges.
    """
    return execute(_GRID_SAMPLE, (x, grid), (mode, padding_mode, align_corners, channel_axis), out, accumulate, save)


def _points(call: Description, grid: Tensor) -> Tensor:
    shape = grid.shape[0], math.prod(grid.shape[1:-1]), grid.shape[-1]
    return grid.try_reshape(shape) or call.copy(grid).reshape(*shape)


def _describe(call: Description, x: Tensor, grid: Tensor | None, mode: Any, padding_mode: Any, *others: Any) -> None:
    align_corners, channel_axis = others
    check_float(x)
    axes, mode = Axes.of(x, channel_axis, 2), one_of("mode", mode, tuple(TAPS))
    method = _Method(mode, one_of("padding_mode", padding_mode, PADDING_MODES), flag("align_corners", align_corners))
    if grid is None or grid.dtype != accumulator_dtype(x.dtype):
        grid = check_given("grid", grid, x)
    batch, channels, *extent = axes.five(x.shape)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (batch, axes.spatial):
        raise ArgumentError(
            f"grid has shape {grid.shape}, and must have ({batch}, {'any, ' * axes.spatial}{axes.spatial})"
        )
    if not (1 <= min(extent) <= max(extent) <= MAX_SIDE and math.prod(extent) <= MAX_PIXELS):
        raise ArgumentError(
            f"x has shape {x.shape}; an image may have 1 to {MAX_SIDE} pixels a side, {MAX_PIXELS} in all"
        )
    form = Form(x.shape, x.dtype, axes.order(x))
    y = call.result(axes.shape((batch, channels, *(1, *grid.shape[1:-1])[-3:])), *form[1:])
    call.run(GridSample(grid=_points(call, grid), x=axes.canonical(x), y=axes.canonical(y), **method._asdict()))
    call.batched(x, grid)
    call.save((x, grid), axes, form, y.shape, method)


def _describe_backward(call: Description, dy: Tensor, x: Tensor, grid: Tensor, needs: Any, *attributes: Any) -> None:
    axes, form, shape, method = attributes
    check_matches(dy, shape, x.dtype)
    dx, dgrid = (gradient(call, each) for each in wanted(needs, x=form, grid=Form(grid.shape, grid.dtype)))
    fields = {"grid": _points(call, grid), "dy": axes.canonical(dy), **method._asdict()}
    if dx is not None:
        call.run(GridSampleBackwardInput(dx=axes.canonical(dx), **fields) if dy.size else Zero(y=dx))
    if dgrid is not None and (method.mode == "nearest" or not dy.size):
        call.run(Zero(y=dgrid))
    elif dgrid is not None:
        call.run(GridSampleBackwardGrid(x=axes.canonical(x), dgrid=_points(call, write_dense(call, dgrid)), **fields))


_GRID_SAMPLE = with_gradient(Op("grid_sample", _describe, ("x", "grid")), _describe_backward, "x grid", SampleGradients)

register(grid_sample, _GRID_SAMPLE)
