"""Sampling at the points of a grid, in the memory order of `x`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype, sum_dtype
from numdnn.backend.problems.elementwise import Zero
from numdnn.backend.problems.grid_sample import GridSample, GridSampleBackwardInput

from ...arguments import Divisor, Long, check_counts, real
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.orders import order_of
from ...skeletons.vectors import lanes_along
from ...target import WARP
from .geometry import CELLS_EACH, CROWD, THRONG, Bins, Images, Points, Steps, Style

_THREADS, _THRONG_THREADS = 128, 512
_PLANES = 4  # Channels that a thread takes where they are not adjacent. With four taps, 16 loads are under way.
_TEAM = 4  # Threads that share a point's channels, for the grid's gradient.
_RESIDENT_THREADS = 1024  # On a multiprocessor, of a kernel that loops over the crowds.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    x = problem.tensors.get("x") or problem.tensors["dx"]
    yield Candidate(f"grid_sample/{'nhwc' if x.channels_last else 'nchw'}", partial(_sample, problem, x))


def _images(tensor: Tensor, lanes: int) -> Images:
    (batch, channels), pixels = tensor.shape[:2], math.prod(tensor.shape[2:])
    check_counts(batch * pixels * ceil_div(channels, lanes), channels)
    steps = Steps(*map(Long, tensor.reshape(batch, channels, pixels).strides))
    return Images(tensor, steps, Divisor.of(pixels), Divisor.of(ceil_div(channels, lanes)), channels)


def _sample(problem: Any, model: Tensor, plan: Planner) -> None:
    with plan.dense(problem, **{name: order_of(model) for name in problem.tensors if "grid" not in name}) as p:
        scatters, (batch, each, rank) = isinstance(p, GridSampleBackwardInput), p.grid.shape
        x, y = p.dx if scatters else p.x, p.y if isinstance(p, GridSample) else p.dy
        lanes = lanes_along(1, x, y)
        style = Style(accumulator_dtype(x.dtype), p.mode, rank, lanes if lanes > 1 else _PLANES, lanes > 1)
        sides = tuple(side._make(real(v, x.dtype) if type(v) is float else v for v in side) for side in p.sides(x))
        steps = Steps(*map(Long, p.grid.permute(0, 2, 1).strides))
        points = Points(p.grid, steps, Divisor.of(each), batch * each, sides)
        image, samples = _images(x, style.lanes), _images(y, style.lanes)
        if isinstance(p, GridSample):
            _launch(plan, "sample", (style,), points.total * samples.groups.value, points, image, samples)
        elif scatters:
            _scatter(plan, style, p.taps, points, samples, image)
        else:
            team = _TEAM if samples.groups.value >= _TEAM else 1
            options = style, team, sum_dtype(x.dtype, samples.groups.value // team)
            _launch(plan, "grid_gradient", options, points.total * team, points, image, samples, p.dgrid)


def _launch(plan: Planner, name: str, options: tuple[Any, ...], items: int, *arguments: Any) -> None:
    check_counts(items)
    kernel = Kernel(f"grid_sample.{name}", (*options, _THREADS), _THREADS)
    launch(plan, kernel, ceil_div(items, _THREADS), *arguments, items)


def _scatter(plan: Planner, style: Style, taps: int, points: Points, dy: Images, dx: Images) -> None:
    batch, total, groups = dx.data.shape[0], points.total, dx.groups.value
    sizes = [side.size + (taps - 1) * (axis < style.rank) for axis, side in enumerate(points.sides)]
    threads = WARP * ceil_div(batch * math.prod(sizes), WARP * CELLS_EACH)
    cells, room, sums = threads * CELLS_EACH, total // (CROWD + 1) + 1, taps**style.rank * groups
    check_counts(cells, room * sums)
    zeros = plan.scratch((cells + 3,), "int32")
    starts, arrivals, members = (plan.scratch((size,), "int32") for size in (cells, total, total))
    fractions, crowds = plan.scratch((total, 2 * style.rank - 2), style.wide), plan.scratch((room,), "int32")
    cursors, divisors = zeros.slice(0, cells, 3), tuple(map(Divisor.of, sizes))
    bins = Bins(divisors, cursors, zeros, starts, arrivals, members, fractions, crowds, room)
    tickets, parts = plan.scratch((total, 2), "int32"), plan.scratch((room * sums, style.lanes), style.wide)
    plan.run(Zero(y=zeros))
    _launch(plan, "scatter.count", style[:3], total, points, bins, tickets)
    _launch(plan, "scatter.allot", (), threads, bins)
    _launch(plan, "scatter.enlist", (), total, bins, tickets)
    _launch(plan, "scatter.rank", style[:3], total, points, bins, tickets)
    for fewest, team, block in ((CROWD, WARP, _THREADS), (THRONG, _THRONG_THREADS, _THRONG_THREADS)):
        if points.each.value > fewest:
            most = gpu_of(plan).multiprocessors * _RESIDENT_THREADS // block
            blocks = min(ceil_div(total // fewest * sums * team, block), most)
            kernel = Kernel(
                "grid_sample.scatter.crowds", (style, team, block), block, 1, block // WARP * style.lanes * 8
            )
            launch(plan, kernel, blocks, bins, dy, parts)
    items = batch * dx.pixels.value * groups
    extents = tuple(Divisor.of(side.size) for side in points.sides[:2])
    _launch(plan, "scatter.collect", (style,), items, points.sides, extents, bins, dy, parts, dx)
