"""Interpolation."""

from __future__ import annotations

from typing import Any

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor
from ..arguments import check_float, check_matches
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .problems import Interpolate, InterpolateBackward

_MODES = ("nearest", "linear")


def interpolate(
    x: Any,
    size: Any,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Resample the spatial axes.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    size: that of the result: an integer, or one for each spatial axis.
    mode: "nearest" or "linear", which is bilinear or trilinear for more axes.
    align_corners: with "linear", keep the centres of the corner pixels in place, and not their outer edges.
    """
    return execute(_INTERPOLATE, (x,), (size, mode, align_corners, channel_axis), out, accumulate, save)


def _describe(call: Description, x: Tensor, size: Any, mode: Any, align_corners: Any, channel_axis: Any) -> None:
    check_float(x)
    axes, linear, aligned = Axes.of(x, channel_axis), mode == "linear", flag("align_corners", align_corners)
    if mode not in _MODES:
        raise ArgumentError(f"mode={mode!r} must be one of {_MODES}")
    if aligned and not linear:
        raise ArgumentError('align_corners=True needs mode="linear"')
    source = axes.canonical(x)
    if 0 in source.shape[2:]:
        raise ArgumentError(f"x has an empty spatial axis: its shape is {x.shape}")
    form = Form(x.shape, x.dtype, axes.order(x))
    y = call.result(axes.shape((*source.shape[:2], *axes.per_axis("size", size))), x.dtype, form.order)
    call.run(Interpolate(x=source, y=axes.canonical(y), linear=linear, align_corners=aligned))
    call.batched(x)
    call.save((), axes, form, y.shape, linear, aligned)


def _describe_backward(call: Description, dy: Tensor, needs: Any, axes: Axes, form: Form, *attributes: Any) -> None:
    shape, linear, aligned = attributes
    check_matches(dy, shape, form.dtype)
    if (dx := gradient(call, wanted(needs, x=form)[0])) is not None:
        call.run(
            InterpolateBackward(dy=axes.canonical(dy), dx=axes.canonical(dx), linear=linear, align_corners=aligned)
        )


_INTERPOLATE = with_gradient(Op("interpolate", _describe, ("x",)), _describe_backward)

register(interpolate, _INTERPOLATE)
