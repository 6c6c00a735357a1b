"""Channels-first convolutions, in one launch and with no packed weights."""

from __future__ import annotations

import math

from numdnn.backend import CHANNELS_FIRST, Planner, Tensor, accumulator_dtype
from numdnn.backend.problems.conv import Conv

from ...launch import Private, Work, launch, threads_of
from ...skeletons.blocking import ceil_div, cut_into
from ...skeletons.epilogue import epilogue, operands
from ...skeletons.geometry import Cut
from ...skeletons.window import sliding, staging
from ...variants import Shape, Variant
from .geometry import PlanarDepthwise, PlanarGemm
from .rows import with_long_rows

_ITEMS_PER_THREAD = 4
_ROW_VECTORS = 4  # The width of a tile of one row.


def _contiguous_from(tensor: Tensor, axis: int) -> bool:
    """Whether the axes from `axis` on are dense."""
    return tensor.view(tensor.shape[axis:], tensor.strides[axis:]).is_dense()


def _scattered(conv: Conv, axis: int) -> dict[str, tuple[int, ...]]:
    results = {"residual": conv.residual, "y": conv.y}
    return {name: CHANNELS_FIRST for name, t in results.items() if t and not _contiguous_from(t, axis)}


def gemm(problem: Conv, shape: Shape, plan: Planner) -> None:
    weight, taps = problem.weight, problem.window.taps
    groups, outputs, inputs = weight.shape[:3]
    taps_outermost = _contiguous_from(weight.permute(0, 1, 3, 4, 5, 2), 2)
    if not (taps_outermost or _contiguous_from(weight, 2)):
        weight = plan.copy(weight)
    with plan.staged(problem, **_scattered(problem, 2)) as conv:
        conv, dtype = with_long_rows(conv, (2, 3, 4)), accumulator_dtype(conv.x.dtype)
        window, plane = sliding(conv.x, conv.y, conv.window), math.prod(conv.y.shape[2:])
        pixels = Cut(plane, shape.columns, ceil_div(plane, shape.columns))
        panels = conv.x.shape[0] * groups * pixels.blocks
        blocks = ceil_div(threads_of(plan) * _ITEMS_PER_THREAD, panels) if threads_of(plan) > 1 else 1
        g = PlanarGemm(
            window,
            epilogue(conv),
            groups,
            inputs,
            outputs=cut_into(outputs, min(blocks, outputs // shape.columns), shape.rows),
            pixels=pixels,
            padded=any(
                axis.before > 0 or (axis.outputs - 1) * axis.stride + reach - axis.before > axis.inputs
                for axis, reach in zip(window[:3], conv.window.reach, strict=True)
            ),
            weight_group=weight.strides[0],
            weight_output=weight.strides[1],
            weight_input=1 if taps_outermost else taps,
            weight_tap=inputs if taps_outermost else 1,
        )
        launch(
            plan,
            "conv.planar.gemm",
            (shape, dtype, conv.activation.formula),
            Work(panels * g.outputs.blocks, conv.bytes_moved, conv.flops),
            g,
            [*operands(plan, conv, weight), Private(taps * inputs * shape.columns, dtype)],
        )


def depthwise_tile(variant: Variant, conv: Conv) -> Shape:
    dtype = accumulator_dtype(conv.x.dtype)
    return (
        variant.shape(1, _ROW_VECTORS, dtype)
        if conv.y.shape[3] == conv.window.size[1] == 1
        else variant.shape(variant.run, 1, dtype)
    )


def depthwise(problem: Conv, shape: Shape, plan: Planner) -> None:
    weight = problem.weight if problem.weight.is_dense() else plan.copy(problem.weight)
    with plan.staged(problem, **_scattered(problem, 4)) as conv:
        (batch, _, depth), (groups, multiplier) = conv.y.shape[:3], weight.shape[:2]
        dtype, blocks = accumulator_dtype(conv.x.dtype), staging(conv.x, conv.y, conv.window, shape)
        launch(
            plan,
            "conv.planar.depthwise",
            (shape, dtype, conv.activation.formula),
            Work(batch * groups * depth * blocks.rows.blocks * blocks.columns.blocks, conv.bytes_moved, 2 * conv.flops),
            PlanarDepthwise(blocks, epilogue(conv), groups, multiplier),
            [*operands(plan, conv, weight), Private(blocks.size, dtype)],
        )
