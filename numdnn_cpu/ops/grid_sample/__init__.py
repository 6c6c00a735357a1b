"""Sampling at the points of a grid. Vectors run along the channels, unless there are only a few."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numdnn.backend import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Candidate,
    Planner,
    Problem,
    Proposals,
    Tensor,
    accumulator_dtype,
)
from numdnn.backend.problems.grid_sample import GridSample, GridSampleBackwardInput

from ...device import CpuDevice
from ...launch import Private, Work, launch, variant_of
from ...skeletons.blocking import all_in, cut
from .geometry import BLOCK, Distances, Scene

_FEWEST_ACROSS = 8  # With fewer channels first, a transposed copy costs more than vectors along them save.
_NARROW = 4  # So few channels get a vector of this many lanes, which seldom straddles two cache lines.
_FLOPS_PER_TAP = 64  # As many as a vector unit does in the time of a scalar load and its use.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    x = problem.tensors.get("x") or problem.tensors["dx"]
    last = x.shape[1] >= (2 if x.channels_last else _FEWEST_ACROSS)
    yield Candidate(f"grid_sample/{'nhwc' if last else 'nchw'}", partial(_sample, problem, last))


def _steps(images: Tensor) -> Distances:
    return Distances(*images.reshape(*images.shape[:2], math.prod(images.shape[2:])).strides)


def _sample(problem: Any, last: bool, plan: Planner) -> None:
    images = (name for name in problem.tensors if "grid" not in name)
    with plan.dense(problem, **all_in(CHANNELS_LAST if last else CHANNELS_FIRST, images)) as p:
        scatters, (batch, points, rank) = isinstance(p, GridSampleBackwardInput), p.grid.shape
        x, y = p.dx if scatters else p.x, p.y if isinstance(p, GridSample) else p.dy
        wide, taps, channels, pixels = accumulator_dtype(x.dtype), p.taps**rank, x.shape[1], math.prod(x.shape[2:])
        tile, (width, height, depth) = variant_of(plan).shape(1, 1, wide), p.sides(x)
        lanes = 1 if not last else min(tile.lanes, _NARROW) if channels <= _NARROW else tile.lanes
        cuts = cut(points, BLOCK, BLOCK), cut(channels, lanes if last else channels, lanes)
        grid = Distances(*p.grid.permute(0, 2, 1).strides)
        g = Scene(width, height, depth, pixels, *cuts, _steps(x), _steps(y), grid)
        tables = [Private(2 * rank * p.taps * BLOCK, wide), Private(taps * BLOCK, "int32"), Private(taps * BLOCK, wide)]
        sums = [Private(pixels * g.channels.block + tile.columns, "float64")] * scatters
        operands: Any = [*p.tensors.values(), tables, *sums]
        items = batch * (g.channels if scatters else g.points).blocks
        flops = batch * points * taps * (g.channels.blocks if last else channels) * _FLOPS_PER_TAP
        launch(
            plan,
            f"grid_sample.{p.op}",
            (tile, wide, p.mode, rank, lanes),
            Work(items, p.bytes_moved, flops),
            g,
            operands,
        )
