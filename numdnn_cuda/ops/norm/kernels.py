"""Batch normalisation, fused with its residual and activation, in both directions.

Each direction reduces, and then maps. Where one block can own its channels, both happen in one
kernel ("whole"). Otherwise one kernel reduces parts ("reduce"), a small one merges them, and a third
maps ("map"). Memory bounds the speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from ...language import Pointer, Vector, fill, load, maximum, store, vector, where, zeros
from ...skeletons.epilogue.geometry import Epilogue, PerChannel
from ...skeletons.epilogue.kernels import activation, per_channel
from ...skeletons.normalisation.geometry import Affine
from ...skeletons.normalisation.kernels import Channel, anchor_of, channel_reader, normalised, rescuer
from ...skeletons.reduction.kernels import Skeleton, skeleton, visitor
from ...skeletons.sweep.geometry import Items
from ...skeletons.sweep.kernels import Share
from .geometry import Gradients, Slopes, Statistics


class Moments(NamedTuple):
    """Sums about a pivot, which is one of the values, so that the variance does not cancel."""

    pivot: Vector
    count: Vector
    sum: Vector
    squares: Vector


def _merger(parts: Skeleton) -> Callable[..., tuple[Vector, Vector]]:
    @cuda.jit(device=True)
    def merge(mine: Moments, anchor: Vector, items: Items, count: Vector) -> tuple[Vector, Vector]:
        """The block's mean, and its sum of squared deviations, from each thread's (Chan's formula)."""
        drift = mine.sum / maximum(mine.count, 1.0)
        mean = anchor + parts.total((mine.pivot - anchor + drift) * mine.count, items) / count
        distance = mine.pivot - mean + drift
        deviations = mine.squares - mine.sum * drift + where(mine.count > 0.0, mine.count * distance * distance, 0.0)
        return mean, parts.total(deviations, items)

    return merge


def _anchorer(parts: Skeleton) -> Callable[..., Vector]:
    @cuda.jit(device=True)
    def anchor(x: Pointer, items: Items, share: Share) -> Vector:
        first, last = parts.offset(items, share.channel, 0), parts.offset(items, share.channel, items.sweep.items - 1)
        return anchor_of(load(parts.Channels, x + first), load(parts.Channels, x + last))

    return anchor


def _reporter(dtype: str, lanes: int) -> Callable[..., Vector]:
    (read, write), rescued = per_channel(dtype, lanes), rescuer(dtype, lanes)

    @cuda.jit(device=True)
    def report(statistics: Statistics, share: Share, mean: Vector, variance: Vector, training: bool) -> Vector:
        """Returns rstd. The leading thread stores the statistics, and moves the running ones."""
        rstd = 1.0 / math.sqrt(variance + statistics.eps)
        if training:
            x = statistics.x + share.channel * statistics.runs.length
            variance, rstd = rescued(variance, rstd, mean, x, statistics.runs, statistics.eps)
        if share.leads and share.part == 0:
            store(statistics.mean + share.channel, mean)
            store(statistics.rstd + share.channel, rstd)
            if training:
                rate, channel = statistics.momentum, share.channel
                old_mean, old_var = (
                    read(statistics.running_mean, channel, 0.0),
                    read(statistics.running_var, channel, 0.0),
                )
                write(statistics.running_mean, channel, old_mean * (1.0 - rate) + mean * rate)
                write(statistics.running_var, channel, old_var * (1.0 - rate) + variance * statistics.unbias * rate)
        return rstd

    return report


def forward(dtype: str, lanes: int, channels_last: bool, threads: int, phase: str, formula: str) -> Callable[..., None]:
    """`phase` is "reduce", "map", "whole", or "running" for a map with the running statistics."""
    parts = skeleton(dtype, lanes, channels_last, threads)
    V, Channels, activate = parts.V, parts.Channels, activation(formula, dtype).value
    read, report, merge = per_channel(dtype, Channels.lanes)[0], _reporter(dtype, Channels.lanes), _merger(parts)
    One, anchor_in = vector(V.dtype), _anchorer(parts)
    is_whole, is_running = phase == "whole", phase == "running"

    @cuda.jit(device=True)
    def include(mine: Moments, offset: int, x: Vector, v: Vector, w: Vector) -> Moments:
        deviation = x - mine.pivot
        return Moments(mine.pivot, mine.count + 1.0, mine.sum + deviation, mine.squares + deviation * deviation)

    @cuda.jit(device=True)
    def put(state: Any, offset: int, x: Vector, residual: Vector, w: Vector) -> Any:
        y, mean, scale, bias, epilogue = state
        store(y + offset, activate((x - mean) * scale + bias + residual, epilogue.a, epilogue.b))
        return state

    gather_moments, write = visitor(parts, 1, include), visitor(parts, 2, put, backwards=True)

    @cuda.jit(device=True)
    def moments(x: Pointer, items: Items, share: Share) -> tuple[Vector, Vector, Vector]:
        anchor = anchor_in(x, items, share)
        pivot = load(V, x + parts.offset(items, share.channel, share.first), share.first < share.end)
        mine = gather_moments(items, share, (x, x, x), Moments(pivot, zeros(One), zeros(V), zeros(V)))
        visited = min(items.sweep.span, items.sweep.items - share.part * items.sweep.span)
        count = fill(Channels, visited) * (lanes // Channels.lanes)
        mean, deviations = merge(mine, anchor, items, count)
        return mean, deviations, count

    @cuda.jit
    def reduce(x: Pointer, means: Pointer, squares: Pointer, items: Items) -> None:
        share = parts.share(items)
        mean, deviations, _ = moments(x, items, share)
        if share.leads:
            offset = int64(share.part) * (items.sweep.vectors * Channels.lanes) + share.channel
            store(means + offset, mean)
            store(squares + offset, deviations)

    @cuda.jit
    def apply(
        x: Pointer, y: Pointer, items: Items, statistics: Statistics, weight: PerChannel, epilogue: Epilogue
    ) -> None:
        share = parts.share(items)
        gain, bias = read(weight, share.channel, 1.0), read(epilogue.bias, share.channel, 0.0)
        if is_whole:
            mean, deviations, count = moments(x, items, share)
            rstd = report(statistics, share, mean, deviations / count, True)
        elif is_running:
            mean, variance = (
                read(statistics.running_mean, share.channel, 0.0),
                read(statistics.running_var, share.channel, 1.0),
            )
            rstd = report(statistics, share, mean, variance, False)
        else:
            mean, rstd = (
                load(Channels, statistics.mean + share.channel),
                load(Channels, statistics.rstd + share.channel),
            )
        write(items, share, (x, epilogue.residual, x), (y, mean, gain * rstd, bias, epilogue))

    return reduce if phase == "reduce" else apply


def merge_statistics(dtype: str, threads: int) -> Callable[..., None]:
    """From each part's mean and squared deviations. A part has `span` values, and the last what is left of `count`."""
    parts = skeleton(dtype, 1, True, threads)
    V, anchor_in, merge, report = parts.V, _anchorer(parts), _merger(parts), _reporter(dtype, 1)

    @cuda.jit(device=True)
    def include(state: Any, offset: int, mean: Vector, squares: Vector, w: Vector) -> Any:
        mine, last, span, rest = state
        weight, deviation = rest if offset >= last else span, mean - mine.pivot
        sums = mine.sum + deviation * weight, mine.squares + squares + deviation * deviation * weight
        return Moments(mine.pivot, mine.count + weight, sums[0], sums[1]), last, span, rest

    each = visitor(parts, 2, include)

    @cuda.jit
    def kernel(means: Pointer, squares: Pointer, items: Items, statistics: Statistics, span: int, count: int) -> None:
        share, others = parts.share(items), items.sweep.items - 1
        anchor = anchor_in(means, items, share)
        pivot = load(V, means + parts.offset(items, share.channel, share.first), share.first < share.end)
        start = Moments(pivot, zeros(V), zeros(V), zeros(V)), others * items.outer_step, span, count - others * span
        mine = each(items, share, (means, squares, means), start)[0]
        mean, deviations = merge(mine, anchor, items, fill(V, count))
        report(statistics, share, mean, deviations / count, True)

    return kernel


def backward(
    dtype: str, lanes: int, channels_last: bool, threads: int, phase: str, formula: str, reads_y: bool
) -> Callable[..., None]:
    """`phase` is "reduce", "map" or "whole". The two sums are of dz, and of dz times the normalised x."""
    parts = skeleton(dtype, lanes, channels_last, threads)
    V, Channels, gradient = parts.V, parts.Channels, activation(formula, dtype).gradient
    read_channel, write_parameter = channel_reader(dtype, Channels.lanes), per_channel(dtype, Channels.lanes)[1]
    is_whole = phase == "whole"

    @cuda.jit(device=True)
    def channel_of(affine: Affine, channel: int) -> Channel:
        mean, rstd = load(Channels, affine.mean + channel), load(Channels, affine.rstd + channel)
        return read_channel(affine, channel, mean, rstd)

    @cuda.jit(device=True)
    def through_activation(slopes: Slopes, mine: Channel, dy: Vector, x: Vector, y: Vector) -> Vector:
        return gradient(dy, y if reads_y else normalised(x, mine), slopes.affine.a, slopes.affine.b)

    @cuda.jit(device=True)
    def include(state: Any, offset: int, dy: Vector, x: Vector, y: Vector) -> Any:
        plain, weighted, slopes, mine = state
        dz = through_activation(slopes, mine, dy, x, y)
        return plain + dz, weighted + dz * (x - mine.mean), slopes, mine

    @cuda.jit(device=True)
    def put(state: Any, offset: int, dy: Vector, x: Vector, y: Vector) -> Any:
        shift, tilt, slopes, mine, gradients = state
        dz = through_activation(slopes, mine, dy, x, y)
        if gradients.dx:
            store(
                gradients.dx + offset,
                where(gradients.share > 0.0, dz - shift - (x - mine.mean) * tilt, dz) * mine.scale,
            )
        if gradients.dresidual:
            store(gradients.dresidual + offset, dz)
        return state

    arity = 3 if reads_y else 2
    gather_sums, write = visitor(parts, arity, include), visitor(parts, arity, put, backwards=True)

    @cuda.jit(device=True)
    def sums_of(slopes: Slopes, mine: Channel, items: Items, share: Share) -> tuple[Vector, Vector]:
        state = gather_sums(items, share, (slopes.dy, slopes.x, slopes.y), (zeros(V), zeros(V), slopes, mine))
        return parts.total(state[0], items), parts.total(state[1], items) * mine.rstd

    @cuda.jit
    def reduce(slopes: Slopes, sums: Pointer, items: Items) -> None:
        share, channels = parts.share(items), items.sweep.vectors * Channels.lanes
        plain, weighted = sums_of(slopes, channel_of(slopes.affine, share.channel), items, share)
        if share.leads:
            target = sums + int64(share.part) * channels * 2 + share.channel
            store(target, plain)
            store(target + channels, weighted)

    @cuda.jit
    def apply(slopes: Slopes, sums: Pointer, items: Items, gradients: Gradients) -> None:
        share = parts.share(items)
        mine = channel_of(slopes.affine, share.channel)
        if is_whole:
            plain, weighted = sums_of(slopes, mine, items, share)
        else:
            plain = load(Channels, sums + share.channel)
            weighted = load(Channels, sums + items.sweep.vectors * Channels.lanes + share.channel)
        if share.leads and share.part == 0:
            write_parameter(gradients.dbias, share.channel, plain)
            write_parameter(gradients.dweight, share.channel, weighted)
        shift, tilt = plain * gradients.share, weighted * mine.rstd * gradients.share
        write(items, share, (slopes.dy, slopes.x, slopes.y), (shift, tilt, slopes, mine, gradients))

    return reduce if phase == "reduce" else apply
