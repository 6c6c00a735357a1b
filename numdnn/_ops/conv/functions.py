"""Convolution, its gradients, and transposed convolution."""

from __future__ import annotations

from typing import Any

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Tensor
from ...backend.tensor import Shape
from ..arguments import (
    activation_named,
    check_float,
    check_given,
    check_matches,
    check_per_channel,
    integer,
    one_of,
    traced_activation,
)
from ..gradients import Form, LayerGradients, with_gradient
from ..registry import register
from ..spatial import Axes
from . import layer as layers
from .layer import Layer

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: Any = None,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`activation(convolution(x, weight) + bias + residual)`, in one pass.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    weight: `(out, C / groups, *kernel)`, of the dtype of `x`.
    bias: None, or `(out,)`.
    stride, dilation: an integer, or one for each spatial axis.
    padding: an integer, one for each axis, a `(before, after)` pair for each axis, "valid" or "same".
    groups: the number of separate blocks of channels. With `C` of them the convolution is depthwise.
    padding_mode: "zeros", or as in `pad`, "reflect", "replicate" or "circular".
    residual: None, or an array like the result. `out` may be exactly it.
    activation: None, or a `kind` of `activation`, which may be a function.
    """
    attributes = (stride, padding, dilation, groups, channel_axis, traced_activation(activation, "conv: activation"))
    return execute(_CONV, (x, weight, bias, residual), (*attributes, padding_mode), out, accumulate, save)


def conv_backward_input(
    dy: Any,
    weight: Any,
    input_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of a plain convolution's input.

    weight: as in `conv`.
    input_shape: the shape of its `x`, and so of the result.
    stride, padding, dilation, groups: as in `conv`.
    """
    attributes = (input_shape, stride, padding, dilation, groups, channel_axis)
    return execute(_INPUT_GRADIENT, (dy, weight), attributes, out, accumulate)


def conv_backward_weight(
    dy: Any,
    x: Any,
    weight_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of a plain convolution's weight.

    x: its input.
    weight_shape: the shape of its `weight`, and so of the result.
    stride, padding, dilation, groups: as in `conv`.
    """
    attributes = (weight_shape, stride, padding, dilation, groups, channel_axis)
    return execute(_WEIGHT_GRADIENT, (dy, x), attributes, out, accumulate)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Transposed convolution: the gradient of `conv` with respect to its input, plus a bias.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    weight: `(C, out / groups, *kernel)`.
    bias: None, or `(out,)`.
    stride, dilation, groups: as in `conv`.
    padding: what is cropped from the result, written as in `conv`. With "same", each size is multiplied by its stride.
    output_padding: what is added to the end of each axis. It is below the stride or the dilation.
    """
    attributes = (stride, padding, output_padding, dilation, groups, channel_axis)
    return execute(_TRANSPOSE, (x, weight, bias), attributes, out, accumulate, save)


def _filter(axes: Axes, shape: Shape, groups: Any) -> tuple[int, int, Shape, int]:
    """The output channels, input channels, three-axis size and groups of a weight's shape."""
    if len(shape) != axes.spatial + 2:
        raise ArgumentError(f"weight has shape {shape}; it must have {axes.spatial + 2} axes, as the input does")
    outputs, inputs, *size = Axes(axes.spatial, False).five(shape)
    groups = integer("groups", groups)
    if 0 in shape:
        raise ArgumentError(f"weight has shape {shape}, which is empty")
    if outputs % groups:
        raise ArgumentError(f"groups={groups} does not divide the first axis of weight, whose shape is {shape}")
    return outputs, inputs * groups, tuple(size), groups


def layer_of(axes: Axes, like: Tensor, x_shape: Shape, weight_shape: Shape, *arguments: Any) -> Layer:
    """The convolution of an input of `x_shape`, with activations typed and ordered as `like`."""
    stride, padding, dilation, groups = arguments
    batch, channels, *extent = axes.five(x_shape)
    outputs, inputs, size, groups = _filter(axes, weight_shape, groups)
    if channels != inputs:
        raise ArgumentError(
            f"the input of shape {x_shape} has {channels} channels, "
            f"and weight of shape {weight_shape} with groups={groups} takes {inputs}"
        )
    window = axes.window(tuple(extent), size, stride, padding, dilation)
    y_shape = axes.shape((batch, outputs, *axes.output_extent(tuple(extent), window)))
    x, y = (Form(shape, like.dtype, axes.order(like)) for shape in (x_shape, y_shape))
    return Layer(axes, window, groups, x, y)


def _describe(
    call: Description, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *attributes: Any
) -> None:
    *geometry, channel_axis, activation, padding_mode = (*attributes, "zeros")[:7]  # The last is optional.
    check_float(x)
    layer = layer_of(Axes.of(x, channel_axis), x, x.shape, check_given("weight", weight, x).shape, *geometry)
    check_per_channel(bias, weight.shape[0], x.dtype)
    layer = layer._replace(activation=activation_named(activation, x.dtype))
    layer = layer.padded(one_of("padding_mode", padding_mode, _PADDING_MODES))
    call.batched(x, residual)
    layers.forward(call, layer, x, weight, bias, residual)


def _describe_input_gradient(call: Description, dy: Tensor, weight: Tensor, x_shape: Any, *attributes: Any) -> None:
    *geometry, channel_axis = attributes
    check_float(dy)
    axes, weight = Axes.of(dy, channel_axis), check_given("weight", weight, dy)
    layer = layer_of(axes, dy, axes.given_shape("input_shape", x_shape), weight.shape, *geometry)
    check_matches(dy, layer.y.shape, dy.dtype)
    layers.convolve_backwards(call, layer, dy, weight, *call.accumulating_result(*layer.x))


def _describe_weight_gradient(call: Description, dy: Tensor, x: Tensor, weight_shape: Any, *attributes: Any) -> None:
    *geometry, channel_axis = attributes
    check_float(dy)
    axes = Axes.of(dy, channel_axis)
    weight_shape = axes.given_shape("weight_shape", weight_shape)
    if check_given("x", x, dy).ndim != dy.ndim:
        raise ArgumentError(f"x has shape {x.shape}; it must have {dy.ndim} axes, as dy does")
    layer = layer_of(axes, dy, x.shape, weight_shape, *geometry)
    check_matches(dy, layer.y.shape, dy.dtype)
    order = Axes(axes.spatial, False).memory_order(channels_last=(layer.y.order is None) == axes.last)
    layers.correlate(call, layer, dy, x, *call.accumulating_result(weight_shape, dy.dtype, order))


def _describe_transpose(call: Description, x: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> None:
    stride, padding, output_padding, dilation, groups, channel_axis = attributes
    check_float(x)
    axes = Axes.of(x, channel_axis)
    batch, channels, *extent = axes.canonical(x).shape
    inputs, outputs, size, groups = _filter(axes, check_given("weight", weight, x).shape, groups)
    if channels != inputs:
        raise ArgumentError(f"x has {channels} channels, and weight of shape {weight.shape} takes {inputs}")
    check_per_channel(bias, outputs, x.dtype)
    extras = axes.per_axis("output_padding", output_padding, 0)
    stride, dilation = axes.per_axis("stride", stride), axes.per_axis("dilation", dilation)
    limits = map(max, stride, dilation)
    if any(extra >= (1 if padding == "same" else limit) for extra, limit in zip(extras, limits, strict=True)):
        raise ArgumentError(
            f'output_padding={output_padding!r} must be below the stride or the dilation, and 0 with padding="same"'
        )
    sizes = tuple(n * step for n, step in zip(extent, stride, strict=True))
    window = axes.padded(sizes, size, stride, padding, dilation)
    if padding != "same":
        sides = zip(extent, window.stride, window.reach, window.before, window.after, extras, strict=True)
        sizes = tuple((n - 1) * step + reach - before - after + extra for n, step, reach, before, after, extra in sides)
    if min(*sizes, *extent) < 1:
        raise ArgumentError(f"x of shape {x.shape} with padding={padding!r} leaves no output")
    forms = (Form(shape, x.dtype, axes.order(x)) for shape in (x.shape, axes.shape((batch, outputs, *sizes))))
    layer = Layer(axes, window, groups, next(forms), next(forms), transposed=True)
    call.batched(x)
    layers.forward(call, layer, x, weight, bias, None)


_CONV = with_gradient(
    Op("conv", _describe, ("x", "weight", "bias", "residual")),
    layers.describe_backward,
    "x weight result",
    LayerGradients,
)
_TRANSPOSE = with_gradient(
    Op("conv_transpose", _describe_transpose, ("x", "weight", "bias")),
    layers.describe_backward,
    "x weight result",
    LayerGradients,
)
_INPUT_GRADIENT = Op("conv_backward_input", _describe_input_gradient, ("dy", "weight"))
_WEIGHT_GRADIENT = Op("conv_backward_weight", _describe_weight_gradient, ("dy", "x"))

register(conv, _CONV)
register(conv_transpose, _TRANSPOSE)
register(conv_backward_input, _INPUT_GRADIENT)
register(conv_backward_weight, _WEIGHT_GRADIENT)
