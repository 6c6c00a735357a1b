"""Sampling at the points of a grid, and the grid's gradient. The loads of the taps bound the speed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from numdnn.backend.problems.grid_sample import TAPS, Side, formulas

from ...language import (
    Pointer,
    Vector,
    convert,
    fill,
    gather,
    join,
    lane_sum,
    load,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...skeletons.sweep.team_kernels import team_reducer
from .geometry import Images, Points, Style

Place = tuple[Vector, Vector, Vector]  # On one axis: the fraction beyond the base, the base, and the slope.


@functools.cache
def point_access(wide: str, mode: str, rank: int) -> tuple[Any, ...]:
    """Makes `locate`, and the contract's `index` and `weigh`."""
    One, (confine, index, weigh) = vector(wide), formulas(mode, wide, cuda.jit(device=True), where)

    @cuda.jit(device=True)
    def on_axis(side: Side, coordinate: Pointer) -> Place:
        place, base, slope = confine(side, load(One, coordinate) * side.half + side.centre)  # One fused instruction.
        return place - base, base, slope

    @cuda.jit(device=True)
    def locate(points: Points, image: int, point: int) -> tuple[Place, Place, Place]:
        first, step = points.data + (image * points.steps.image + point * points.steps.pixel), points.steps.channel
        deep = on_axis(points.sides[2], first + 2 * step) if rank == 3 else (zeros(One), zeros(One), zeros(One))
        return on_axis(points.sides[0], first), on_axis(points.sides[1], first + step), deep

    return locate, index, weigh


@functools.cache
def channel_access(style: Style) -> tuple[Any, ...]:
    """Makes `unravel`, `read` and `write`, for groups of channels."""
    lanes, across, One = style.lanes, style.across, vector(style.wide)
    V, Planes = vector(style.wide, lanes), registers(One, lanes)

    @cuda.jit(device=True)
    def unravel(item: int, images: Images) -> tuple[int, int, int]:
        """The image, the group and the pixel."""
        if across:
            rest, group = divmod(item, images.groups)
            image, pixel = divmod(rest, images.pixels)
        else:
            rest, pixel = divmod(item, images.pixels)
            image, group = divmod(rest, images.groups)
        return image, group, pixel

    @cuda.jit(device=True)
    def address(images: Images, image: int, group: int, pixel: int) -> Pointer:
        steps = images.steps
        return images.data + (image * steps.image + group * lanes * steps.channel) + pixel * steps.pixel

    @cuda.jit(device=True)
    def read(images: Images, image: int, group: int, pixel: int, inside: bool) -> Vector:
        first = address(images, image, group, pixel)
        if across:
            return load(V, first, inside)
        held = zeros(Planes)
        for k in unroll(lanes):
            held[k] = load(One, first + k * images.steps.channel, inside & (group * lanes + k < images.channels))
        return gather(held)

    @cuda.jit(device=True)
    def write(images: Images, image: int, group: int, pixel: int, values: Vector) -> None:
        first = address(images, image, group, pixel)
        if across:
            store(first, values)
        else:
            for k in unroll(lanes):
                store(first + k * images.steps.channel, values[k], group * lanes + k < images.channels)

    return unravel, read, write


def _tap_walker(style: Style, visit: Any) -> Callable[..., Vector]:
    """Makes `walk`, which adds up `visit(values, inside, weights, slopes, given)` over the taps of a point."""
    (_, index, weigh), (_, read, _) = point_access(*style[:3]), channel_access(style)
    taps, flat, One = TAPS[style.mode], style.rank == 2, vector(style.wide)
    first, planes = -((taps - 1) // 2), 1 if flat else taps

    @cuda.jit(device=True)
    def tap(side: Side, place: Place, k: int) -> tuple[int, Vector, Vector]:
        weight, rate = weigh(place[0], first + k)
        return int32(scalar(index(side, place[1] + (first + k)))), weight, rate * place[2]

    @cuda.jit(device=True)
    def walk(sums: Vector, sides: Any, places: Any, x: Images, image: int, group: int, given: Any) -> Vector:
        for i in range(planes):
            d = (int32(0), fill(One, 1), zeros(One)) if flat else tap(sides[2], places[2], i)
            for j in unroll(taps):
                h = tap(sides[1], places[1], j)
                for k in unroll(taps):
                    w = tap(sides[0], places[0], k)
                    inside = (d[0] | h[0] | w[0]) >= 0
                    pixel = (max(d[0], 0) * sides[1].size + h[0]) * sides[0].size + w[0]
                    values = read(x, image, group, pixel, inside)
                    sums += visit(values, inside, (w[1], h[1], d[1]), (w[2], h[2], d[2]), given)
        return sums

    return walk


def sample(style: Style, threads: int) -> Callable[..., None]:
    """A thread makes a group of channels of one point."""
    (locate, _, _), (unravel, _, write) = point_access(*style[:3]), channel_access(style)
    V = vector(style.wide, style.lanes)

    @cuda.jit(device=True)
    def weighed(values: Vector, inside: bool, weights: Any, slopes: Any, given: int) -> Vector:
        return values * (weights[2] * weights[1] * weights[0])

    walk = _tap_walker(style, weighed)

    @cuda.jit
    def kernel(points: Points, x: Images, y: Images, items: int) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if item < items:
            image, group, point = unravel(item, y)
            write(
                y, image, group, point, walk(zeros(V), points.sides, locate(points, image, point), x, image, group, 0)
            )

    return kernel


def grid_gradient(style: Style, team: int, total: str, threads: int) -> Callable[..., None]:
    """A team of threads shares the channels of one point."""
    (locate, _, _), (_, read, _), rank = point_access(*style[:3]), channel_access(style), style.rank
    Slopes, Totals, over_team = vector(style.wide, 3), vector(total, 3), team_reducer(total, team)

    @cuda.jit(device=True)
    def sloped(values: Vector, inside: bool, weights: Any, slopes: Any, given: Vector) -> Vector:
        (w, h, d), dot = weights, where(inside, lane_sum(values * given), 0.0)
        return join(slopes[0] * h * d, w * slopes[1] * d, w * h * slopes[2]) * dot

    walk = _tap_walker(style, sloped)

    @cuda.jit
    def kernel(points: Points, x: Images, dy: Images, dgrid: Pointer, items: int) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        number, member = min(item, items - 1) // team, item % team
        image, point = divmod(number, points.each)
        places, sums = locate(points, image, point), zeros(Totals)
        for group in range(member, dy.groups.value, team):
            given = read(dy, image, group, point, True)
            sums += convert(total, walk(zeros(Slopes), points.sides, places, x, image, group, given))
        for axis in unroll(rank):
            store(dgrid + (int64(number) * rank + axis), over_team(sums[axis]), (item < items) & (member == 0))

    return kernel
