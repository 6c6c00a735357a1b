"""Channels-last depthwise convolution, which also serves groups of a very few channels."""

from __future__ import annotations

from dataclasses import replace

from numdnn.backend import Planner, Tensor, Window, accumulator_dtype
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Transform

from ...encoding import ZERO_ELEMENTS
from ...launch import Private, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, ceil_div, channels_adjacent, cut, round_up
from ...skeletons.epilogue import ending, epilogue, operands
from ...skeletons.reduction import add_up, split_weights
from ...skeletons.window import sliding
from ...variants import Shape, Variant
from .geometry import Depthwise, DepthwiseGradient, Patches
from .rows import C

_COMPILED_WIDTHS, _COMPILED_STRIDES = (3, 5, 7), (1, 2)
_TAPS_THEN_CHANNELS = (2, 3, 4, 5, 0, 1)
_VECTORS = 2
_ITEM_CHANNELS = 512
_GRADIENT_TAPS = 3
_SEGMENT_PIXELS = 256  # Summed in one register.
_SPLIT_PIXELS = 512  # Fewer would not pay for adding up the splits.
_MOST_SPLITS = 256
_MOST_SEGMENTS = 256  # In a split. More would let its sums drift.
_PATCH_SPLITS, _PATCH_SPLIT_PIXELS = 16, (128, 2048)  # The splits sought, and the same two limits on each.


def refuse(weight: Tensor, x: Tensor, y: Tensor, window: Window) -> str:
    _, outputs, inputs = weight.shape[:3]
    if inputs > 1 and outputs > 1:
        return "needs one input or one output channel per group"
    if inputs > 1 and (x.shape[2] > 1 or y.shape[2] > 1 or window.size[0] > 1 or window.before[0]):
        return "with three spatial axes, needs one input channel per group"
    return ""


def compiled_filter(window: Window) -> tuple[int, int] | None:
    """The filter's width and stride, if a kernel has them compiled in."""
    width, stride = window.size[2], window.stride[2]
    fits = width in _COMPILED_WIDTHS and stride in _COMPILED_STRIDES and window.dilation[2] == 1
    return (width, stride) if fits else None


def tile(variant: Variant, dtype: str, multiple: int = 1) -> Shape:
    return variant.shape(round_up(variant.run, multiple), _VECTORS, dtype)


def gradient_tile(variant: Variant, dtype: str) -> Shape:
    return variant.shape(_GRADIENT_TAPS, _VECTORS, dtype)


def _one_to_one(plan: Planner, problem: C, weight: Tensor) -> C:
    """The problem with an input channel for each output channel.

    In a copy of `x`, a multiplier repeats each channel, and a group's inputs become the depth axis.
    """
    (groups, outputs, inputs), x, window = weight.shape[:3], problem.x, problem.window
    if outputs == inputs == 1:
        return problem
    batch, channel, *pixel = x.strides
    spread = x.view((x.shape[0], inputs, *x.shape[2:], groups, outputs), (batch, channel, *pixel, channel * inputs, 0))
    x = plan.copy(spread).reshape(x.shape[0], inputs * x.shape[2], *x.shape[3:], groups * outputs)
    if inputs > 1:
        window = window._replace(size=(inputs, *window.size[1:]), dilation=(1, *window.dilation[1:]))
    return replace(problem, x=x.permute(0, 4, 1, 2, 3), window=window)


def forward(problem: Conv, shape: Shape, compiled: tuple[int, int], plan: Planner) -> None:
    weights = plan.copy(problem.weight, _TAPS_THEN_CHANNELS, accumulator_dtype(problem.x.dtype))
    with channels_adjacent(plan, _one_to_one(plan, problem, problem.weight), "x", "residual", "y") as conv:
        _slide(plan, conv, weights, shape, compiled, transposed=False)


def backward_input(problem: ConvBackwardInput, shape: Shape, plan: Planner) -> None:
    weights = plan.copy(problem.weight, _TAPS_THEN_CHANNELS, accumulator_dtype(problem.dy.dtype))
    with channels_adjacent(plan, problem, "dy", "dx") as p:
        _slide(plan, _as_conv(p), weights, shape, (p.window.size[2], p.window.stride[2]), transposed=True)


def _as_conv(p: ConvBackwardInput) -> Conv:
    """For a kernel that applies the window the other way round."""
    return Conv(x=p.dy, weight=p.weight, bias=p.bias, y=p.dx, window=p.window, accumulate=p.accumulate)


def _slide(
    plan: Planner, conv: Conv, weights: Tensor, shape: Shape, compiled: tuple[int, int], transposed: bool
) -> None:
    window, (batch, channels, depth, height, width) = conv.window, conv.y.shape
    origin = -(window.before[2] % window.stride[2]) if transposed else 0
    channel_blocks = cut(channels, _ITEM_CHANNELS, shape.columns)
    pixels = cut(width - origin, ITEM_ELEMENTS // channel_blocks.block, shape.rows)
    launch(
        plan,
        "conv.depthwise.sliding",
        (shape, weights.dtype, *compiled, transposed, *ending(conv)),
        Work(batch * depth * height * pixels.blocks * channel_blocks.blocks, conv.bytes_moved, conv.flops),
        Depthwise(sliding(conv.x, conv.y, window), epilogue(conv), channel_blocks, pixels, origin),
        [*operands(plan, conv, weights), Private(2 * window.size[0] * window.size[1], "int64")],
    )


def refuse_patches(weight: Tensor, x: Tensor, y: Tensor, window: Window, lanes: int) -> str:
    flat = x.shape[2] == y.shape[2] and (window.size[0], window.stride[0], window.before[0]) == (1, 1, 0)
    is_square = window.size[1:] == (3, 3) and window.dilation[1:] == (1, 1)
    if not (flat and is_square and window.stride[1:] in ((1, 1), (2, 2))):
        return "needs a 3×3 filter with a stride of 1 or 2"
    if weight.shape[1:3] != (1, 1) or weight.shape[0] % lanes:
        return f"needs groups of one channel, in a multiple of {lanes}"
    return ""


def _in_vectors(weight: Tensor, lanes: int) -> Tensor:
    groups, _, _, _, *taps = weight.strides
    return weight.view((weight.shape[0] // lanes, 3, 3, lanes), (groups * lanes, *taps, groups))


def patches(problem: Conv | ConvBackwardInput, size: tuple[int, int], plan: Planner) -> None:
    transposed = isinstance(problem, ConvBackwardInput)
    with channels_adjacent(plan, problem, "x", "residual", "y", "dy", "dx") as p:
        conv = p if isinstance(p, Conv) else _as_conv(p)
        window, (batch, channels, depth, height, width) = conv.window, conv.y.shape
        dtype = accumulator_dtype(conv.x.dtype)
        lanes = variant_of(plan).lanes(dtype)
        top, left = (-(before % window.stride[2]) if transposed else 0 for before in window.before[1:])
        channel_blocks, rows = cut(channels, ZERO_ELEMENTS, lanes), cut(height - top, size[0], size[0])
        pixels = cut(width - left, ITEM_ELEMENTS // (channel_blocks.block * size[0]), size[1])
        far = conv.y.nbytes > variant_of(plan).cache_bytes
        launch(
            plan,
            "conv.depthwise.patches",
            (*size, lanes, dtype, window.stride[2], transposed, conv.activation.formula),
            Work(batch * depth * rows.blocks * pixels.blocks * channel_blocks.blocks, conv.bytes_moved, conv.flops),
            Patches(sliding(conv.x, conv.y, window), epilogue(conv), channel_blocks, rows, pixels, top, left, far),
            operands(plan, conv, plan.copy(_in_vectors(conv.weight, lanes), dtype=dtype)),
        )


def backward_weight(problem: ConvBackwardWeight, shape: Shape, run: tuple[int, int], plan: Planner) -> None:
    """`run` is how many outputs the kernel takes at once, and their stride."""
    with channels_adjacent(plan, _one_to_one(plan, problem, problem.dweight), "x", "dy") as conv:
        batch, channels, depth, height, width = conv.dy.shape
        segments = cut(width, _SEGMENT_PIXELS, run[0])
        count = batch * depth * height * segments.blocks
        splits = cut(count, min(max(_SPLIT_PIXELS // segments.block, count // _MOST_SPLITS), _MOST_SEGMENTS))
        channel_blocks = cut(channels, _ITEM_CHANNELS // 2, shape.columns)
        with split_weights(plan, conv, _TAPS_THEN_CHANNELS, splits.blocks) as parts:
            launch(
                plan,
                "conv.depthwise_gradient.rows",
                (shape, parts.dtype, *run),
                Work(splits.blocks * channel_blocks.blocks, conv.bytes_moved, conv.flops),
                DepthwiseGradient(sliding(conv.x, conv.dy, conv.window), channel_blocks, segments, splits),
                [conv.dy, conv.x, parts],
            )


def patch_gradient(problem: ConvBackwardWeight, size: tuple[int, int], plan: Planner) -> None:
    with channels_adjacent(plan, problem, "x", "dy") as conv:
        (batch, channels, depth, height, width), dtype = conv.dy.shape, accumulator_dtype(conv.x.dtype)
        lanes, segments = variant_of(plan).lanes(dtype), cut(width, _SEGMENT_PIXELS, size[1])
        count, pixels = batch * depth * ceil_div(height, size[0]) * segments.blocks, size[0] * segments.block
        fewest, most = (limit // pixels for limit in _PATCH_SPLIT_PIXELS)
        splits = cut(count, min(max(fewest, count // _PATCH_SPLITS), most))
        channel_blocks = cut(channels, ZERO_ELEMENTS, lanes)
        far = conv.x.nbytes > variant_of(plan).cache_bytes
        parts, total = (plan.scratch((n, channels // lanes, 3, 3, lanes), dtype) for n in (splits.blocks, 1))
        launch(
            plan,
            "conv.depthwise_gradient.patches",
            (*size, lanes, dtype, conv.window.stride[2]),
            Work(splits.blocks * channel_blocks.blocks, conv.bytes_moved, conv.flops),
            DepthwiseGradient(sliding(conv.x, conv.dy, conv.window), channel_blocks, segments, splits, far),
            [conv.dy, conv.x, parts],
        )
        add_up(plan, parts.reshape(splits.blocks, total.size), total)
        vectors = _in_vectors(conv.dweight, lanes)
        plan.run(Transform(x=total.reshape(*vectors.shape), y=vectors, accumulate=conv.accumulate))
