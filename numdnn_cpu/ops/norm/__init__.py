"""Batch normalisation, in the memory order of `x`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    IDENTITY,
    Candidate,
    Planner,
    Problem,
    Proposals,
    Tensor,
    coalesce,
)
from numdnn.backend.problems.norm import BatchNorm, BatchNormBackward

from ...device import CpuDevice
from ...launch import Absent, Work, launch
from ...skeletons.blocking import all_in, channel_vector
from ...skeletons.reduction import channel_layout, channel_tile, items_of, parts_for, totals_of
from .geometry import Norm, Statistics


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, BatchNorm):
        yield Candidate(f"batch_norm/{_layout_name(problem.x)}", partial(_forward, problem))
    elif isinstance(problem, BatchNormBackward):
        yield Candidate(f"batch_norm/{_layout_name(problem.x)}", partial(_backward, problem))


def _layout_name(x: Tensor) -> str:
    return "nhwc" if x.channels_last else "nchw"


def _image_orders(problem: BatchNorm | BatchNormBackward) -> dict[str, Any]:
    order = CHANNELS_LAST if problem.x.channels_last else CHANNELS_FIRST
    return all_in(order, (name for name, tensor in problem.tensors.items() if tensor.ndim == 5))


def _gap(image: Tensor) -> int:
    """If the image is some of the channels of a dense channels-last one, how many others there are."""
    pixels, channels = coalesce(image.slice(1, 0, 1))[0], image.shape[1]
    return max(pixels.strides[0] - channels, 0) if pixels.ndim == 1 and image.strides[1] == 1 else 0


def _forward(problem: BatchNorm, plan: Planner) -> None:
    planar, dtype = not problem.x.channels_last, problem.mean.dtype
    gaps = {name: _gap(problem.tensors[name]) for name in (("y",) if problem.training else ("x", "y")) if not planar}
    orders = {name: order for name, order in _image_orders(problem).items() if not gaps.get(name)}
    with plan.dense(problem, **orders) as p:
        pivots = p.x
        if p.training and p.x.dtype == "float64":  # See `moment_reducer`.
            _statistics(plan, replace(p, running_mean=None, running_var=None), planar, pivots)
            pivots = p.mean
        _statistics(plan, p, planar, pivots)
        shape = channel_tile(plan, dtype)
        layout = channel_layout(p.x.shape, planar, shape.columns, reduces=False)
        affine = [p.mean, p.rstd, channel_vector(plan, p.weight, p.x), channel_vector(plan, p.bias, p.x)]
        launch(
            plan,
            "norm.forward",
            (shape, dtype, planar, p.activation.formula),
            Work(items_of(layout), p.bytes_moved),
            Norm(layout, *p.activation.arguments, p.training, gaps.get("x", 0), gaps.get("y", 0)),
            [p.x, *affine, p.residual or Absent(p.y.dtype), p.y],
        )


def _statistics(plan: Planner, p: BatchNorm, planar: bool, pivots: Tensor) -> None:
    shape, count = channel_tile(plan, "float64"), p.x.size // p.x.shape[1]
    layout = channel_layout(p.x.shape, planar, shape.columns, reduces=True)
    parts, pivot_stride = parts_for(plan, layout, planar), layout.columns.size if planar and pivots is p.x else 1
    if p.training:
        wide = shape._replace(vectors=2 * shape.vectors)  # As many columns as a float32 tile has.
        work, g = Work(items_of(layout), p.x.nbytes), Norm(layout, 0.0, 0.0, True, pivot_stride=pivot_stride)
        launch(plan, "norm.moments", (wide, planar), work, g, [p.x, pivots, parts])
    totals = totals_of(plan, parts, 1 / count)
    running = [tensor or Absent(p.mean.dtype) for tensor in (p.running_mean, p.running_var)]
    launch(
        plan,
        "norm.statistics",
        (shape,),
        Work(totals.elements.blocks, parts.nbytes if p.training else 0),
        Statistics(totals, pivot_stride, p.training, count / max(count - 1, 1), p.momentum, p.eps),
        [pivots, parts if p.training else Absent(parts.dtype), *running, p.mean, p.rstd],
    )


def _backward(problem: BatchNormBackward, plan: Planner) -> None:
    planar, dtype = not problem.x.channels_last, problem.mean.dtype
    shape = channel_tile(plan, dtype)
    with plan.dense(problem, **_image_orders(problem)) as p:
        absent, coefficients = Absent(p.x.dtype), plan.scratch((2, p.x.shape[1]), dtype)
        affine = [p.mean, p.rstd, channel_vector(plan, p.weight, p.x), channel_vector(plan, p.bias, p.x)]
        through_statistics = p.training and p.dx is not None
        if through_statistics or p.dweight or p.dbias:
            layout, kept = channel_layout(p.x.shape, planar, shape.columns, reduces=True), _keeper(p)
            parts = parts_for(plan, layout, planar)
            launch(
                plan,
                "norm.gradient_sums",
                (shape, dtype, planar, p.activation.formula, kept is not None),
                Work(items_of(layout), 2 * p.x.nbytes),
                Norm(layout, *p.activation.gradient_arguments, p.training),
                [p.dy, p.x, p.y or absent, *affine, kept or absent, parts],
            )
            totals = totals_of(plan, parts, p.x.shape[1] / p.x.size)
            launch(
                plan,
                "norm.parameter_gradients",
                (channel_tile(plan, "float64"),),
                Work(totals.elements.blocks, parts.nbytes),
                totals,
                [parts, p.rstd, p.dweight or Absent(dtype), p.dbias or Absent(dtype), coefficients],
            )
            if kept:
                p = replace(p, dy=kept, y=None, dresidual=None, activation=IDENTITY)
        if p.dx or p.dresidual:
            layout = channel_layout(p.x.shape, planar, shape.columns, reduces=False)
            launch(
                plan,
                "norm.backward",
                (shape, dtype, planar, p.activation.formula),
                Work(items_of(layout), p.bytes_moved),
                Norm(layout, *p.activation.gradient_arguments, through_statistics),
                [p.dy, p.x, p.y or absent, *affine, coefficients, p.dx or absent, p.dresidual or absent],
            )


def _keeper(p: BatchNormBackward) -> Tensor | None:
    """Where the gradient at the activation's input waits for the second pass, if that spares reading `y` or a slope."""
    if p.x.dtype != p.mean.dtype:  # A half type would round it.
        return None
    return p.dresidual or (p.dx if p.activation.formula != "clamp" else None)
