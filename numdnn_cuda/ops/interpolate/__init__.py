"""Interpolation, in the memory order of `x`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from numdnn.backend import Candidate, Planner, Problem, Proposals, sum_dtype
from numdnn.backend.problems.interpolate import Interpolate, InterpolateBackward, Ruler

from ...arguments import Divisor, Long, Null, Single, check_counts
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.orders import dense_like
from ...skeletons.plain import ending_plainly, launch_plainly
from ...skeletons.reduction import THREADS, Reduction
from ...skeletons.sweep.geometry import ceil_div
from .geometry import Axis, Grids

_REPEATS, _SCALAR_REPEATS = 4, 8  # Loads that a thread has under way.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Interpolate | InterpolateBackward)
    last = (problem.x if isinstance(problem, Interpolate) else problem.dx).channels_last
    tiled = Candidate(f"interpolate/{'nhwc' if last else 'nchw'}", partial(_resample, problem, last))
    return ending_plainly(problem, [tiled], _plainly)


def _plainly(problem: Interpolate | InterpolateBackward, plan: Planner) -> None:
    source, target = problem.tensors.values()
    check_counts(*source.shape[2:], *target.shape[2:])  # A Ruler multiplies them.
    if isinstance(problem, Interpolate):
        name, rulers = "resample", problem.rulers(source, target)
    else:
        name, rulers = "resample_backward", problem.rulers(target, source)
    launch_plainly(plan, f"interpolate.plain.{name}", target, source, target, tuple(rulers))


def _axis(plan: Planner, ruler: Ruler, wide: str, backward: bool) -> Axis:
    inputs, outputs = ruler.inputs, ruler.outputs
    line, ratio = (Long(ruler.step), Long(ruler.start), Long(ruler.unit)), np.float32(inputs) / np.float32(outputs)
    firsts = plan.scratch((inputs + 1,), "int32") if backward else Null("int32")
    lows, weights = plan.scratch((outputs,), "int32"), plan.scratch((outputs, 2), wide)
    return Axis(inputs, outputs, *line, Single(ratio), int(ruler.blends), lows, weights, firsts)


def _resample(problem: Any, last: bool, plan: Planner) -> None:
    backward = isinstance(problem, InterpolateBackward)
    with dense_like(plan, problem, problem.dx if backward else problem.x) as p:
        source, target = p.tensors.values()
        x, y = (target, source) if backward else (source, target)
        rulers, wide = p.rulers(x, y), sum_dtype(x.dtype, p.readers(x, y) if backward else 1)
        axes = tuple(_axis(plan, ruler, wide, backward) for ruler in rulers)
        positions = max(*source.shape[2:], *target.shape[2:]) + 1
        launch(plan, Kernel("interpolate.tabulate", (wide, THREADS), THREADS), ceil_div(positions, THREADS), axes)

        outer, inner = source.shape[:2] if last else (math.prod(source.shape[:2]), 1)
        check_counts(inner)
        lanes = Reduction.of((1, inner, 1), source, target).lanes
        repeats = 1 if wide == "float64" else _REPEATS if lanes > 1 else _SCALAR_REPEATS
        items = ceil_div(outer, repeats) * (target.size // (outer * lanes))
        extents = tuple(map(Divisor.of, target.shape[2:])), source.shape[2:]
        steps = Long(target.size // outer), Long(source.size // outer)
        g = Grids(items, Long(outer), Divisor.of(inner // lanes), *extents, *steps)
        kernel = Kernel("interpolate.resample", (wide, lanes, repeats, THREADS, backward), THREADS)
        launch(plan, kernel, ceil_div(items, THREADS), source, target, axes, g)
