"""Interpolation."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor
from ...backend.tensor import Shape
from ...backend.window import MAX_INTEGER
from ..arguments import check_float, check_matches, one_of, real
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .problems import UNCHANGED, Interpolate, InterpolateBackward, Line, Lines

_MODES = ("nearest", "linear", "cubic")
_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5  # PyTorch takes OpenCV's coefficient for one, and Pillow's for the other.


class Method(NamedTuple):
    """The fields of a Resampling."""

    linear: bool = False
    align_corners: bool = False
    cubic: float | None = None
    antialias: bool = False
    excludes: bool = False
    lines: Lines | None = None


def interpolate(
    x: Any,
    size: Any = None,
    *,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Resample the spatial axes.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    size: that of the result: an integer, or one for each spatial axis.
    scale_factor: in place of `size`, a positive number, or one for each spatial axis. The sizes are rounded down.
    mode: "nearest", "linear" or "cubic", along each axis.
    align_corners: unless "nearest", keep the centres of the corner pixels in place, and not their outer edges.
    antialias: unless "nearest", widen the filter along an axis that shrinks, as Pillow does.
    """
    attributes = (size, scale_factor, mode, align_corners, antialias, channel_axis)
    return execute(_INTERPOLATE, (x,), attributes, out, accumulate, save)


def resample(x: Any, size: Shape, method: Method) -> Any:
    """For an importer, which has other filters and places than PyTorch's. Nothing checks them."""
    return execute(_RESAMPLE, (x,), (size, method), None, False, False)


def _describe_placed(call: Description, x: Tensor, size: Shape, method: Method) -> None:
    axes = Axes.of(x, 1)
    _plan(call, x, axes, axes.per_axis("size", size), method)


def _describe(call: Description, x: Tensor, size: Any, scale_factor: Any, mode: Any, *attributes: Any) -> None:
    align_corners, antialias, channel_axis = attributes
    check_float(x)
    axes, mode = Axes.of(x, channel_axis), one_of("mode", mode, _MODES)
    aligned, smooth, blends = flag("align_corners", align_corners), flag("antialias", antialias), mode != "nearest"
    if (aligned or smooth) and not blends:
        raise ArgumentError(f'{"align_corners" if aligned else "antialias"}=True needs mode="linear" or "cubic"')
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give either size or scale_factor")
    if 0 in (extent := axes.five(x.shape)[2:]):
        raise ArgumentError(f"x has an empty spatial axis: its shape is {x.shape}")
    scales = [None] * 3 if scale_factor is None else _scales(axes, extent, scale_factor)
    sizes = axes.per_axis("size", size) if scale_factor is None else tuple(map(_scaled, extent, scales))
    lines = Lines(_line(*axis, blends, aligned, smooth) for axis in zip(extent, sizes, scales, strict=True))
    usual = tuple(Line.of(*axis, blends, aligned) for axis in zip(extent, sizes, strict=True))
    cubic = None if mode != "cubic" else _ANTIALIASED_CUBIC if smooth else _CUBIC
    method = Method(mode == "linear", aligned, cubic, smooth, smooth, None if lines == usual else lines)
    _plan(call, x, axes, sizes, method)


def _scaled(size: int, scale: Any) -> int:
    return math.floor(size * scale)


def _scales(axes: Axes, extent: Shape, scale_factor: Any) -> list[Any]:
    scales = [1.0] * (3 - axes.spatial) + [real("scale_factor", s, 0) for s in axes.each("scale_factor", scale_factor)]
    for size, scale in zip(extent, scales, strict=True):
        if not 1 <= _scaled(size, scale) <= MAX_INTEGER:
            raise ArgumentError(f"scale_factor={scale_factor!r} must give sizes from 1 to {MAX_INTEGER}")
    return scales


def _spacing_of(scale: float | Fraction) -> Fraction:
    """How far apart the outputs are. For 1.3 it is 10 / 13, and kernels need no rounding to place them."""
    return (1 / Fraction(scale)).limit_denominator(MAX_INTEGER)


def _line(inputs: int, outputs: int, scale: float | None, blends: bool, aligned: bool, antialias: bool) -> Line:
    if inputs == outputs:
        return UNCHANGED
    spacing = Fraction(inputs, outputs) if scale is None else _spacing_of(scale)
    if aligned and antialias:  # PyTorch then spaces the outputs as if the corners were aligned, and aligns the edges.
        spacing = Fraction(inputs - 1, outputs - 1) if outputs > 1 else Fraction(0)
    elif aligned or spacing == Fraction(inputs, outputs):
        return Line.of(inputs, outputs, blends, aligned)
    elif not blends:
        return Line(*float(np.float32(spacing)).as_integer_ratio(), 0)
    return Line(2 * spacing.numerator, spacing.numerator - spacing.denominator, 2 * spacing.denominator)


def _plan(call: Description, x: Tensor, axes: Axes, sizes: Shape, method: Method) -> None:
    source, form = axes.canonical(x), Form(x.shape, x.dtype, axes.order(x))
    y = call.result(axes.shape((*source.shape[:2], *sizes)), x.dtype, form.order)
    call.run(Interpolate(x=source, y=axes.canonical(y), **method._asdict()))
    call.batched(x)
    call.save((), axes, form, y.shape, method)


def _describe_backward(
    call: Description, dy: Tensor, needs: Any, axes: Axes, form: Form, shape: Shape, method: Method
) -> None:
    check_matches(dy, shape, form.dtype)
    if (dx := gradient(call, wanted(needs, x=form)[0])) is not None:
        call.run(InterpolateBackward(dy=axes.canonical(dy), dx=axes.canonical(dx), **method._asdict()))


_INTERPOLATE = with_gradient(Op("interpolate", _describe, ("x",)), _describe_backward)
_RESAMPLE = Op("interpolate", _describe_placed, ("x",))

register(interpolate, _INTERPOLATE)
