"""Inference on 8-bit integers and floats."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..._arrays.library import dtype_name
from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import FLOAT8, IDENTITY, Tensor, Window, coalesce
from ...backend._rules import REALS, SCALES
from ...backend.planner import scratch
from ..arguments import activation_named, axis_index, check_matches, integer, real, traced_activation
from ..conv.functions import layer_of
from ..conv.layer import grouped
from ..dense import read_dense, write_dense
from ..elementwise.mapping import activating
from ..gradients import Form
from ..linear.functions import check_shapes
from ..matmul.problems import as_pixels
from ..registry import register
from ..spatial import Axes
from .problems import MAX_TERMS, ZERO_POINTS, Dequantize, Quantize, QuantizedConv, Rescale, weight_dtype

_Layer = tuple[Callable[..., list[Tensor]], Window, int, Form]  # What gives x and y five axes, and last y's form.

_PIXEL_AXES = 4  # The batch, and three spatial axes.
_POSITIVE = "positive, from 2**-126 to 2**126"


def quantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: Any = "int8",
    axis: int | None = None,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`round(x / scale) + zero_point`, with ties to even, and saturated. NaN gives the zero point.

    x: float32, float16 or bfloat16.
    scale: a positive number, or a float32 array with an entry for each index of `axis`.
    zero_point: an integer, or beside an array of scales, such an array of int32, int64 or the bytes' dtype.
    dtype: "int8" or "uint8". Or "float8_e4m3fn", which has no zero point, saturates at ±448 and keeps NaN.
    axis: the axis of `x` that arrays of scales and zero points run along.
    """
    arrays, scalars = zip(_split(scale), _split(zero_point), strict=True)
    return execute(_QUANTIZE, (x, *arrays), (*scalars, dtype, axis), out, accumulate)


def dequantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: Any = "float32",
    axis: int | None = None,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`(x - zero_point) * scale`.

    x: int8, uint8 or float8_e4m3fn.
    scale, zero_point, axis: as in `quantize`.
    dtype: "float32", "float16" or "bfloat16".
    """
    arrays, scalars = zip(_split(scale), _split(zero_point), strict=True)
    return execute(_DEQUANTIZE, (x, *arrays), (*scalars, dtype, axis), out, accumulate)


def quantized_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    x_scale: float,
    weight_scale: Any,
    x_zero_point: int = 0,
    y_scale: float | None = None,
    y_zero_point: int = 0,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`conv` of the real numbers that bytes stand for. Sums of integers are exact.

    x: int8, uint8 or float8_e4m3fn, shaped as in `conv`.
    weight: int8, with no zero point, and at most 65,536 elements in a filter. Beside float8, float8 too.
    bias: None, or float32 `(out,)`.
    x_scale, x_zero_point: numbers, as in `quantize`.
    weight_scale: a number, or a float32 array with one for each output channel.
    y_scale, y_zero_point: quantise the result to the dtype of `x`. Without `y_scale` it is float32.
    stride, padding, dilation, groups, activation: as in `conv`.
    """
    scales, scale = _split(weight_scale)
    geometry = (stride, padding, dilation, groups, channel_axis)
    activation = traced_activation(activation, "quantized_conv: activation")
    attributes = (geometry, activation, scale, x_scale, x_zero_point, y_scale, y_zero_point)
    return execute(_CONV, (x, weight, bias, scales), attributes, out, accumulate)


def quantized_linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    x_scale: float,
    weight_scale: Any,
    x_zero_point: int = 0,
    y_scale: float | None = None,
    y_zero_point: int = 0,
    activation: Any = None,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`linear` of the real numbers that bytes stand for. Sums of integers are exact.

    x: int8, uint8 or float8_e4m3fn `(..., in)`.
    weight: int8 `(out, in)`, where `in` is at most 65,536. Beside float8, float8 too.
    bias, x_scale, weight_scale, x_zero_point, y_scale, y_zero_point, activation: as in `quantized_conv`.
    """
    scales, scale = _split(weight_scale)
    activation = traced_activation(activation, "quantized_linear: activation")
    attributes = (activation, scale, x_scale, x_zero_point, y_scale, y_zero_point)
    return execute(_LINEAR, (x, weight, bias, scales), attributes, out, accumulate)


def _split(value: Any) -> tuple[Any, Any]:
    """An argument that is an array or a number, as both, with None for the one that it is not."""
    return (None, value) if isinstance(value, numbers.Number | str) else (value, None)


def _scale(name: str, value: Any) -> float:
    if not SCALES[0] <= real(name, value) <= SCALES[1]:
        raise ArgumentError(f"{name}={value!r} must be {_POSITIVE}")
    return float(value)


def _zero_point(name: str, value: Any, dtype: str) -> int:
    if dtype == FLOAT8 and value != 0:
        raise ArgumentError(f"{name}={value!r} must be 0: {FLOAT8} has none")
    return integer(name, value, *ZERO_POINTS[dtype])


def _check_dtype(name: str, dtype: str, allowed: Any) -> None:
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name} is {dtype}, and must be {' or '.join(allowed)}")


def _rescaling(kind: type[Rescale], sources: Any, targets: Any) -> Callable[..., None]:
    def describe(call: Description, x: Tensor, scales: Any, zero_points: Any, *attributes: Any) -> None:
        scale, zero_point, dtype, axis = attributes
        _check_dtype("x", x.dtype, sources)
        _check_dtype("dtype", dtype := dtype_name(dtype), targets)
        stored = x.dtype if x.dtype in ZERO_POINTS else dtype
        if zero_points is not None:
            if stored == FLOAT8:
                raise ArgumentTypeError(f"zero_point is an array, and must be 0: {FLOAT8} has none")
            _check_dtype("zero_point", zero_points.dtype, (stored, "int32", "int64"))
            if scales is None:
                raise ArgumentTypeError(f"scale={scale!r} must be an array, as zero_point is")
        scale = 1.0 if scales else _scale("scale", scale)
        zero_point = 0 if zero_points else _zero_point("zero_point", zero_point, stored)
        axis = None if axis is None else axis_index(axis, x.ndim)
        call.limit(scales, *SCALES, _POSITIVE)
        call.limit(zero_points, *ZERO_POINTS[stored])
        scales = scales and _along(axis, x, scales, "float32")
        zero_points = zero_points and _along(axis, x, zero_points, zero_points.dtype)
        y = call.result(x.shape, dtype, x.order)
        call.stackable([x], scale, zero_point, dtype, None if axis is None or not x.ndim else axis + 1)
        call.run(kind(x=x, scales=scales, zero_points=zero_points, y=y, scale=scale, zero_point=zero_point))

    return describe


def _along(axis: int | None, x: Tensor, vector: Tensor, dtype: str) -> Tensor:
    """A value for each index of `axis`, or one for all, in the shape of `x`."""
    if vector.size == 1 and vector.ndim < 2:
        check_matches(vector, vector.shape, dtype)
        return vector.view(x.shape, (0,) * x.ndim)
    if axis is None or not x.ndim:
        raise ArgumentError(f"{vector.buffer} has shape {vector.shape}; name the axis of x that it runs along")
    check_matches(vector, (x.shape[axis],), dtype)
    return vector.view(x.shape, [vector.strides[0] * (other == axis) for other in range(x.ndim)])


def _check_operands(x: Tensor, weight: Tensor | None) -> None:
    _check_dtype("x", x.dtype, ZERO_POINTS)
    _check_dtype("weight", weight.dtype if weight else "None", [weight_dtype(x.dtype)])


def _describe_conv(call: Description, x: Tensor, weight: Tensor, bias: Any, scales: Any, *attributes: Any) -> None:
    (*geometry, channel_axis), *rest = attributes
    _check_operands(x, weight)
    call.batched(x)
    layer = layer_of(Axes.of(x, channel_axis), x, x.shape, weight.shape, *geometry)
    _run(call, (layer.axes, layer.window, layer.groups, layer.y), x, weight, bias, scales, *rest)


def _describe_linear(call: Description, x: Tensor, weight: Tensor, bias: Any, scales: Any, *attributes: Any) -> None:
    _check_operands(x, weight)
    check_shapes(x, weight)
    y = Form((*x.shape[:-1], weight.shape[0]), x.dtype, x.order)
    call.stackable([x], *attributes)
    _run(call, (partial(_as_images, call), Window(), 1, y), x, weight, bias, scales, *attributes)


def _as_images(call: Description, x: Tensor, y: Tensor) -> list[Tensor]:
    """Views whose pixels are the leading axes, merged where both allow it. Dense copies have only one."""
    rows = coalesce(*(t.view(t.shape[:-1], t.strides[:-1]) if t.size else t.view((0,), (0,)) for t in (x, y)))
    if rows[0].ndim > _PIXEL_AXES:
        return _as_images(call, read_dense(call, x), write_dense(call, y))
    pairs = zip((x, y), rows, strict=True)
    return [as_pixels(t.view((*own.shape, t.shape[-1]), (*own.strides, t.strides[-1]))) for t, own in pairs]


def _run(call: Description, layer: _Layer, x: Tensor, weight: Tensor, bias: Any, scales: Any, *attributes: Any) -> None:
    as_images, window, groups, form = layer
    activation, weight_scale, x_scale, x_zero_point, y_scale, y_zero_point = attributes
    if (terms := math.prod(weight.shape[1:])) > MAX_TERMS and x.dtype != FLOAT8:
        raise ArgumentError(f"weight has shape {weight.shape}: a 32-bit sum holds {MAX_TERMS} products, not {terms}")
    if y_scale is None and y_zero_point != 0:
        raise ArgumentError(f"y_zero_point={y_zero_point!r} needs a y_scale")
    call.limit(scales, *SCALES, _POSITIVE)
    if scales is not None and scales.size == 1 and scales.ndim < 2:
        scales = scales.view(weight.shape[:1], (0,))
    for vector in (bias, scales):
        check_matches(vector, weight.shape[:1], "float32")
    scale = _scale("x_scale", x_scale) * (1.0 if scales else _scale("weight_scale", weight_scale))
    y = call.result(*form._replace(dtype="float32" if y_scale is None else x.dtype))
    x, y = as_images(x, y)
    conv = QuantizedConv(
        x=x,
        weight=grouped(weight, groups),
        bias=bias,
        y=y,
        window=window,
        activation=activation_named(activation, "float32"),
        scales=scales,
        scale=scale,
        x_zero_point=_zero_point("x_zero_point", x_zero_point, x.dtype),
        y_scale=1.0 if y_scale is None else _scale("y_scale", y_scale),
        y_zero_point=_zero_point("y_zero_point", y_zero_point, x.dtype),
    )
    if not conv.activation.function:
        call.run(conv)
        return
    reals = y if y_scale is None else scratch(y.shape, "float32", y.order)
    call.run(replace(conv, y=reals, activation=IDENTITY, y_scale=1.0, y_zero_point=0))
    call.run(activating(conv.activation, reals, reals))
    if reals is not y:
        call.run(Quantize(x=reals, y=y, scale=conv.y_scale, zero_point=conv.y_zero_point))


_QUANTIZE = Op("quantize", _rescaling(Quantize, REALS, ZERO_POINTS), ("x", "scale", "zero_point"))
_DEQUANTIZE = Op("dequantize", _rescaling(Dequantize, ZERO_POINTS, REALS), ("x", "scale", "zero_point"))
_CONV = Op("quantized_conv", _describe_conv, ("x", "weight", "bias", "weight_scale"))
_LINEAR = Op("quantized_linear", _describe_linear, ("x", "weight", "bias", "weight_scale"))

register(quantize, _QUANTIZE)
register(dequantize, _DEQUANTIZE)
register(quantized_conv, _CONV)
register(quantized_linear, _LINEAR)
