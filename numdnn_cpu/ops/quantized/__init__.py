"""The 8-bit problems. The convolutions are the channels-last float kernels, with other policies.

They work on a copy of `x` from which the zero point has been taken, so that padding is zero.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from numdnn.backend import CHANNELS_LAST, FLOAT8, Candidate, Order, Planner, Problem, Proposals, Refusal, Tensor
from numdnn.backend.problems.quantized import RANGES, Dequantize, Quantize, QuantizedConv, Rescale

from ...device import CpuDevice
from ...launch import Absent, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, ceil_div, cut
from ...variants import Shape, Variant
from ..conv import depthwise, gemm
from .geometry import Rescaling, Widening

_VECTORS = 2
_FILTERS_LAST: Order = (0, 1, 3, 4, 5, 2)
_EXACT_TERMS = 2**24 // (255 * 128)  # The longest sum of products of bytes that float32 always holds.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Rescale):
        return [Candidate(problem.op, partial(_rescale, problem))]
    assert isinstance(problem, QuantizedConv)
    if problem.x.dtype == FLOAT8:
        return [Candidate("floats", partial(problem.plan_in_floats, precision="strict"))]
    tile = gemm.tile_for(device.variant, problem.weight.shape[1], "int32")
    dense = Candidate(f"gemm/nhwc/{tile}", partial(_dense, problem, tile))
    return [_propose_depthwise(problem, device.variant), dense]


def _propose_depthwise(problem: QuantizedConv, variant: Variant) -> Candidate | Refusal:
    groups, _, inputs = problem.weight.shape[:3]
    if groups == 1 or inputs > 1 or problem.window.taps > _EXACT_TERMS:
        return Refusal("depthwise", f"needs groups of one input channel, and at most {_EXACT_TERMS} taps")
    shape, compiled = depthwise.tile(variant, "float32"), depthwise.compiled_filter(problem.window)
    name = f"depthwise/nhwc/{shape}/" + ("w{}s{}".format(*compiled) if compiled else "any")
    return Candidate(name, partial(_depthwise, problem, shape, compiled or (1, 1)))


def _depthwise(problem: QuantizedConv, shape: Shape, compiled: tuple[int, int], plan: Planner) -> None:
    """The sums are float32. bfloat16 holds every difference of two bytes."""
    if problem.x_zero_point:
        centred = plan.scratch(problem.x.shape, "bfloat16", problem.x.order)
        plan.run(Dequantize(x=problem.x, y=centred, zero_point=problem.x_zero_point))
        problem = replace(problem, x=centred, x_zero_point=0)
    depthwise.forward(problem, shape, compiled, plan)


def _dense(problem: QuantizedConv, shape: Shape, plan: Planner) -> None:
    """Two adjacent channels become one 32-bit channel, in `x` and in the weights alike."""
    x, weight = problem.x, problem.weight
    groups, outputs, inputs, *size = weight.shape
    pairs = ceil_div(inputs, 2)
    wide_x = plan.scratch((x.shape[0], groups * pairs, *x.shape[2:]), "int32", CHANNELS_LAST)
    _widen(plan, x, CHANNELS_LAST, inputs, problem.x_zero_point, wide_x)
    room = plan.scratch((groups, outputs, pairs, *size), "int32", _FILTERS_LAST)
    wide_weight = plan.pack(weight, "cpu pairs", room, partial(_widen, plan, weight, _FILTERS_LAST, inputs, 0))
    gemm.forward(replace(problem, x=wide_x, weight=wide_weight, x_zero_point=0), shape, plan)


def _widen(plan: Planner, source: Tensor, order: Order, inputs: int, zero_point: int, target: Tensor) -> None:
    source = source if source.is_dense(order) else plan.copy(source, order)
    shape, length = variant_of(plan).shape(1, _VECTORS, "int32"), inputs if inputs % 2 else source.size
    columns = cut(length, ITEM_ELEMENTS, shape.columns)
    rows = cut(source.size // length, ITEM_ELEMENTS // columns.block)
    work = Work(rows.blocks * columns.blocks, source.nbytes + target.nbytes)
    launch(plan, "quantized.widen", (shape,), work, Widening(rows, columns, zero_point), [source, target])


def _rescale(problem: Rescale, plan: Planner) -> None:
    order, vectors = problem.y.order, (problem.scales, problem.zero_points)
    moving = (axis for vector in vectors if vector for axis, step in enumerate(vector.strides) if step)
    axis = next(moving, None)
    channels, inner = 1, problem.y.size
    if axis is not None:
        channels, inner = problem.y.shape[axis], math.prod(problem.y.shape[a] for a in order[order.index(axis) + 1 :])

    def line(vector: Tensor | None) -> Tensor | Absent:
        if vector is None:
            return Absent("float32")
        values = vector.view((channels,), (0 if axis is None else vector.strides[axis],))
        return values if values.dtype == "float32" and values.is_dense() else plan.copy(values, dtype="float32")

    with plan.dense(problem, x=order, y=order) as p:
        shape, by_column = variant_of(plan).shape(1, _VECTORS, "float32"), inner == 1
        columns = cut(channels if by_column else inner, ITEM_ELEMENTS, shape.columns)
        rows = cut(p.y.size // columns.size, ITEM_ELEMENTS // columns.block)
        launch(
            plan,
            "quantized.rescale",
            (shape, isinstance(p, Quantize), p.y.dtype in RANGES),
            Work(rows.blocks * columns.blocks, p.x.nbytes + p.y.nbytes),
            Rescaling(rows, columns, channels, by_column, p.scale, p.zero_point),
            [p.x, *map(line, vectors), p.y],
        )
