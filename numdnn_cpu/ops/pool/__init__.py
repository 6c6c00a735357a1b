"""Pooling. The general kernels are channels-last, and serve the other order through transposed copies."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import (
    Candidate,
    Planner,
    Problem,
    Proposals,
    Tensor,
    Tensors,
    Window,
    accumulator_dtype,
    expr,
    sum_dtype,
)
from numdnn.backend.problems.elementwise import Reduce, Transform
from numdnn.backend.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, readers

from ...device import CpuDevice
from ...launch import Absent, Private, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, channels_adjacent, cut, strides_of, tap_offsets
from ...skeletons.reduction.geometry import Rows
from ...skeletons.window import staging
from .geometry import PlanarPool, Pool, PoolAxis, Scatter

Pooling = MaxPool | MaxPoolBackward | AvgPool | AvgPoolBackward

_ITEM_CHANNELS = 512
_NOWHERE = -(2**62)  # An offset that leads out of any plane.
_FLOAT32_TAPS = 64  # A longer sum is kept in float64, so that it does not drift.
_STAGED_STRIDE = 2  # With a longer one, pixels are staged one by one.
_LONG_ROW = 12  # Of the result. Staging shorter ones costs more than two transpositions do.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    planar = all(tensor.is_dense() for tensor in problem.tensors.values())
    if isinstance(problem, AvgPool) and _is_global(problem.x, problem.y, problem.window):
        if planar and not problem.x.channels_last:
            yield Candidate("pool/nchw/global", partial(_global_average, problem))
        elif problem.x.channels_last:
            yield Candidate("pool/nhwc/global", partial(_average_by_sums, problem))
    elif isinstance(problem, AvgPoolBackward) and _is_global(problem.dx, problem.dy, problem.window):
        yield Candidate("pool/broadcast", partial(_spread_evenly, problem))
    elif isinstance(problem, MaxPoolBackward) and planar and _suits_scatter(problem):
        yield Candidate("pool/nchw/scatter", partial(_scatter, problem))
    offers = [Candidate("pool/nhwc", partial(_pool, problem))] if isinstance(problem, Pooling) else []
    if isinstance(problem, MaxPool | AvgPool) and problem.window and planar and _suits_planes(problem, problem.window):
        native = Candidate("pool/nchw/staged", partial(_planes, problem, problem.window))
        offers.insert(0 if problem.y.shape[4] >= _LONG_ROW else 1, native)
    yield from offers


def _is_global(x: Tensor, y: Tensor, window: Window | None) -> bool:
    return y.shape[2:] == (1, 1, 1) and (window is None or (window.size == x.shape[2:] and not any(window.before)))


def _gradient_dtype(p: MaxPoolBackward | AvgPoolBackward) -> str:
    return sum_dtype(p.dx.dtype, readers(p.window, p.dx, p.dy))


def _suits_scatter(p: MaxPoolBackward) -> bool:
    """Its sums are kept in `dx`, and rounded at each addition."""
    return not p.dx.channels_last and _gradient_dtype(p) == p.dx.dtype


def _suits_planes(p: MaxPool | AvgPool, window: Window) -> bool:
    """Whether the window is small and plain, and any indices count within it."""
    plain = window.taps <= _FLOAT32_TAPS and max(window.dilation) == 1 and max(window.stride) <= _STAGED_STRIDE
    compact = "indices" not in p.tensors or p.tensors["indices"].dtype == "uint8"
    return plain and compact and not p.x.channels_last


def _planes(p: MaxPool | AvgPool, window: Window, plan: Planner) -> None:
    variant, dtype, averages = variant_of(plan), accumulator_dtype(p.x.dtype), isinstance(p, AvgPool)
    shape = variant.shape(variant.run, 1, dtype) if p.y.shape[3] > 1 else variant.shape(1, 2, dtype)
    blocks, axes = staging(p.x, p.y, window, shape), _axes(p.x, p.y, window, _counts_padding(p))
    work = Work(math.prod(p.y.shape[:3]) * blocks.rows.blocks * blocks.columns.blocks, p.bytes_moved)
    scratch = Private(blocks.size, dtype), Private(blocks.columns.block + blocks.rows.block, dtype)
    g, indices = PlanarPool(blocks, *axes, p.x.shape[1]), p.tensors.get("indices") or Absent("uint8")
    launch(plan, "pool.planar_forward", (shape, dtype, averages), work, g, [p.x, p.y, indices, *scratch])


def _counts_padding(p: Pooling) -> bool:
    return isinstance(p, AvgPool | AvgPoolBackward) and p.count_include_pad


def _global_average(problem: AvgPool, plan: Planner) -> None:
    x, y = problem.x, problem.y
    dtype, length = accumulator_dtype(x.dtype), x.size // y.size
    shape, g = variant_of(plan).shape(1, 2, dtype), Rows(cut(y.size, ITEM_ELEMENTS // length), length, 1 / length)
    launch(plan, "reduction.row_sums", (shape, dtype), Work(g.rows.blocks, x.nbytes), g, [x, y])


def _average_by_sums(problem: AvgPool, plan: Planner) -> None:
    """Threads share the pixels, where the general kernel would give a whole window to one."""
    x, y = problem.x, problem.y
    sums = x
    if x.size > y.size:
        sums = plan.scratch(y.shape, "float64")
        plan.run(Reduce(inputs=Tensors([x]), results=Tensors([sums]), expr=expr.operand(0, x.dtype)))
    plan.run(Transform(x=sums, y=y, scale=y.size / x.size))


def _spread_evenly(problem: AvgPoolBackward, plan: Planner) -> None:
    dy, dx = problem.dy, problem.dx
    plan.run(Transform(x=dy.broadcast(dx.shape), y=dx, scale=dy.size / dx.size))


def _axes(x: Tensor, y: Tensor, window: Window | None, counts_padding: bool) -> tuple[PoolAxis, PoolAxis, PoolAxis]:
    def describe(axis: int) -> PoolAxis:
        inputs, outputs = x.shape[2 + axis], y.shape[2 + axis]
        if window is None:
            return PoolAxis(inputs, outputs, inputs, inputs, outputs, 0, 1, 0, 0, 0)
        taps, stride, dilation, before, after = (values[axis] for values in window)
        counted = (before, after) if counts_padding else (0, 0)
        return PoolAxis(inputs, outputs, stride, window.reach[axis], 1, taps, dilation, before, *counted)

    return describe(0), describe(1), describe(2)


def _scatter(p: MaxPoolBackward, plan: Planner) -> None:
    in_plane, window = p.indices.dtype == "int64", p.window
    _, height, width = p.dx.shape[2:]
    strides = (height * width, width, 1)  # As the kernel counts them. The tensor's own is 0 on an axis of size 1.
    steps = [gap * stride for gap, stride in zip(window.dilation, strides, strict=True)] if window else []
    taps = tap_offsets(window.size, steps) if window and not in_plane else ()
    g = Scatter(*_axes(p.dx, p.dy, p.window, False), taps=(*taps, *[_NOWHERE] * (256 - len(taps))))
    options = (variant_of(plan).shape(1, 2, p.dx.dtype), p.dx.dtype, in_plane)
    launch(plan, "pool.scatter", options, Work(math.prod(p.dx.shape[:2]), p.bytes_moved), g, [p.dy, p.indices, p.dx])


def _pool(problem: Pooling, plan: Planner) -> None:
    with channels_adjacent(plan, problem, *problem.tensors) as p:
        x, y = (p.x, p.y) if isinstance(p, MaxPool | AvgPool) else (p.dx, p.dy)
        indices, written, dtype = p.tensors.get("indices"), p.tensors[p.outputs[0]], accumulator_dtype(x.dtype)
        if isinstance(p, AvgPool) and (p.window is None or _is_global(x, y, p.window) or p.window.taps > _FLOAT32_TAPS):
            dtype = "float64"  # Also wherever the window grows with the image, so that one kernel serves every size.
        elif isinstance(p, MaxPoolBackward | AvgPoolBackward):
            dtype = _gradient_dtype(p)
        variant, index_dtype = variant_of(plan), indices.dtype if indices else None
        shape = variant.shape(1, variant.tiles[0][1], "int64" if index_dtype == "int64" else dtype)
        channels = cut(x.shape[1], _ITEM_CHANNELS, shape.columns)
        pixels = cut(written.shape[4], ITEM_ELEMENTS // channels.block)
        axes = _axes(x, y, p.window, _counts_padding(p))
        next_row = axes[1].step // axes[1].unit * x.strides[3]
        g = Pool(*axes, strides_of(x), strides_of(y), strides_of(indices), channels, pixels, next_row)
        items = written.shape[0] * math.prod(written.shape[2:4]) * pixels.blocks * channels.blocks
        work, positions = Work(items, p.bytes_moved), indices or Absent("int64")
        if isinstance(p, MaxPool):
            launch(plan, "pool.max_forward", (shape, dtype, index_dtype), work, g, [x, y, positions])
        elif isinstance(p, AvgPool):
            launch(plan, "pool.average_forward", (shape, dtype), work, g, [x, y])
        else:
            sums = Private(pixels.block * channels.block, dtype)
            launch(plan, "pool.backward", (shape, dtype, index_dtype), work, g, [y, positions, x, sums])
