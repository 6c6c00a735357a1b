"""Padding."""

from __future__ import annotations

import math
from typing import Any

from ..._errors import ArgumentError
from ..._numbers import FORMATS
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor, Window
from ..arguments import check_float, check_matches, one_of, real
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .margins import Margins
from .problems import MODES


def pad(
    x: Any,
    padding: Any,
    *,
    mode: str = "constant",
    value: float = 0.0,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Extend the spatial axes.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    padding: an integer, one for each axis, or a `(before, after)` pair for each axis.
    mode: "constant", "reflect" (about the edge, which is not repeated), "replicate" or "circular".
    value: the constant. It may be infinite.
    """
    return execute(_PAD, (x,), (padding, mode, value, channel_axis), out, accumulate, save)


def _describe(call: Description, x: Tensor, padding: Any, mode: Any, value: Any, channel_axis: Any) -> None:
    check_float(x)
    axes, mode = Axes.of(x, channel_axis), one_of("mode", mode, MODES)
    if isinstance(padding, str):
        raise ArgumentError(f"padding={padding!r} must be integers or (before, after) pairs")
    if value not in (math.inf, -math.inf):
        real("value", value, -FORMATS[x.dtype].largest, FORMATS[x.dtype].largest)
    if value and mode != "constant":
        raise ArgumentError(f'value={value!r} needs mode="constant"')
    window, form = axes.window((1, 1, 1), Window().size, 1, padding, 1), Form(x.shape, x.dtype, axes.order(x))
    margins = Margins.of(axes, form, window.before, window.after, mode)
    margins.pad(call, x, call.result(*margins.padded), float(value) + 0.0)  # Plans cannot tell -0.0 from 0.0.
    call.batched(x)
    call.save((), margins, form)


def _describe_backward(call: Description, dy: Tensor, needs: Any, margins: Margins, form: Form) -> None:
    check_matches(dy, margins.padded.shape, form.dtype)
    if (dx := gradient(call, wanted(needs, x=form)[0])) is not None:
        margins.gather(call, dy, dx)


_PAD = with_gradient(Op("pad", _describe, ("x",)), _describe_backward)

register(pad, _PAD)
