"""Batch normalisation, fused with its residual and activation, in both directions.

Each direction reduces, and then maps. Where one block can own its channels, both happen in one
kernel ("whole"). Otherwise one kernel reduces parts, a small one merges them, and a third maps.
Memory bounds the speed. So all blocks move through the items together, and each pass goes the
other way from the one before, to start with what that left in the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from ...language import Pointer, Vector, fill, load, store, vector, where, zeros
from ...language.elementary import inverse_root
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import activation, per_channel
from ...skeletons.moments.geometry import Parts
from ...skeletons.moments.kernels import Sums, merger, store_part, with_value
from ...skeletons.normalisation.geometry import Affine
from ...skeletons.normalisation.kernels import Channel, anchor_of, channel_reader, normalised, rescuer
from ...skeletons.reduction.kernels import Skeleton, skeleton, visitor
from ...skeletons.sweep.geometry import Items
from ...skeletons.sweep.kernels import Share
from .geometry import Gradients, Rows, Slopes, Statistics

Pair = tuple[Vector, Vector]  # A mean and a variance.


class Place(NamedTuple):
    outer: int
    within: int  # Elements from the start of that row.


@cuda.jit(device=True)
def at(array: Rows, place: Place) -> Pointer:
    return array.data + place.within + place.outer * array.step


@functools.cache
def _skeleton(dtype: str, lanes: int, channels_last: bool, threads: int) -> Skeleton:
    """For Rows. The parts interleave: each takes as many items in turn as its block is high."""
    dense = skeleton(dtype, lanes, channels_last, threads)
    V = dense.V

    @cuda.jit(device=True)
    def share(items: Items) -> Share:
        channel, first, end, height, part, leads, start = dense.share(items)
        step = divmod(cuda.gridDim.x, items.sweep.columns)[0] * height
        return Share(channel, part * height + first - start, items.sweep.items if end else 0, step, part, leads, 0)

    @cuda.jit(device=True)
    def place(items: Items, channel: int, item: int) -> Place:
        if channels_last:
            return Place(item, int64(channel))
        outer, inner = divmod(item, items.inner)
        return Place(outer, channel * items.channel_step + int64(inner) * lanes)

    @cuda.jit(device=True)
    def fetch(array: Rows, place: Place, inside: bool) -> Vector:
        return load(V, at(array, place), inside & bool(array.data))

    return dense._replace(share=share, offset=place, fetch=fetch)


def _gatherer(parts: Skeleton, threads: int) -> Callable[..., tuple[Vector, Vector, Vector]]:
    V, Channels, One, merged = parts.V, parts.Channels, vector(parts.V.dtype), merger(parts)
    each = visitor(parts, 1, cuda.jit(lambda mine, place, x, v, w: with_value(mine, x), device=True))

    @cuda.jit(device=True)
    def gather(x: Rows, items: Items, share: Share) -> tuple[Vector, Vector, Vector]:
        """The block's count of values, their mean, and the sum of their squared deviations."""
        length, height = items.sweep.items, threads >> items.sweep.shift
        first, last = parts.offset(items, share.channel, 0), parts.offset(items, share.channel, length - 1)
        anchor = anchor_of(load(Channels, at(x, first)), load(Channels, at(x, last)))
        pivot = parts.fetch(x, parts.offset(items, share.channel, share.first), share.first < share.end)
        mine = each(items, share, (x, x, x), Sums(pivot, zeros(One), zeros(V), zeros(V)))
        visited = length // share.step * height + min(max(length % share.step - share.part * height, 0), height)
        count = fill(Channels, visited) * (V.lanes // Channels.lanes)
        mean, deviations = merged(mine, anchor, items, count)
        return count, mean, deviations

    return gather


def moments(dtype: str, lanes: int, channels_last: bool, threads: int) -> Callable[..., None]:
    block = _skeleton(dtype, lanes, channels_last, threads)
    gather = _gatherer(block, threads)

    @cuda.jit
    def kernel(x: Rows, items: Items, parts: Parts) -> None:
        share = block.share(items)
        count, mean, deviations = gather(x, items, share)
        if share.leads:
            store_part(parts, share.part, share.channel, count, mean, deviations)

    return kernel


def _reporter(dtype: str, lanes: int) -> Callable[..., Vector]:
    write, rescued = per_channel(dtype, lanes)[1], rescuer(dtype, lanes)
    invert = cuda.jit(lambda x: 1.0 / math.sqrt(x), device=True) if dtype == "float64" else inverse_root

    @cuda.jit(device=True)
    def report(statistics: Statistics, share: Share, used: Pair, running: Pair, training: bool) -> Vector:
        """Returns rstd. The leading thread stores the statistics, and moves the running ones."""
        (mean, variance), (old_mean, old_var) = used, running
        rstd = invert(variance + statistics.eps)
        if training:
            x = statistics.x + share.channel * statistics.runs.length
            variance, rstd = rescued(variance, rstd, mean, x, statistics.runs, statistics.eps)
        if share.leads and share.part == 0:
            store(statistics.mean + share.channel, mean)
            store(statistics.rstd + share.channel, rstd)
            if training:
                rate, channel = statistics.momentum, share.channel
                write(statistics.running_mean, channel, old_mean * (1.0 - rate) + mean * rate)
                weight = statistics.unbias * rate  # A variance that has overflowed may have a share that fits.
                gain = where(variance < math.inf, variance * weight, weight / rstd / rstd)
                write(statistics.running_var, channel, old_var * (1.0 - rate) + gain)
        return rstd

    return report


def forward(dtype: str, lanes: int, channels_last: bool, threads: int, phase: str, formula: str) -> Callable[..., None]:
    """`phase` is "whole", "map" with the batch's moments, or "running" for a map with the running statistics."""
    parts = _skeleton(dtype, lanes, channels_last, threads)
    Channels, activate, gather = parts.Channels, activation(formula, dtype).value, _gatherer(parts, threads)
    read, report = per_channel(dtype, Channels.lanes, aligned=True)[0], _reporter(dtype, Channels.lanes)
    is_whole, is_running = phase == "whole", phase == "running"

    @cuda.jit(device=True)
    def put(state: Any, place: Place, x: Vector, residual: Vector, w: Vector) -> Any:
        y, mean, scale, bias, epilogue = state
        store(at(y, place), activate((x - mean) * scale + bias + residual, epilogue.a, epilogue.b))
        return state

    write = visitor(parts, 2, put, backwards=True)

    @cuda.jit
    def kernel(x: Rows, residual: Rows, y: Rows, items: Items, statistics: Statistics, epilogue: Epilogue) -> None:
        """The epilogue's scales are the norm's weight."""
        share = parts.share(items)
        gain, bias = read(epilogue.scales, share.channel, 1.0), read(epilogue.bias, share.channel, 0.0)
        running = read(statistics.running_mean, share.channel, 0.0), read(statistics.running_var, share.channel, 1.0)
        if is_whole:
            count, mean, deviations = gather(x, items, share)
            variance = deviations / count
        elif is_running:
            mean, variance = running
        else:
            mean = load(Channels, statistics.batch_mean + share.channel)
            variance = load(Channels, statistics.batch_variance + share.channel)
        rstd = report(statistics, share, (mean, variance), running, not is_running)
        write(items, share, (x, residual, x), (y, mean, gain * rstd, bias, epilogue))

    return kernel


def backward(
    dtype: str, lanes: int, channels_last: bool, threads: int, phase: str, formula: str, reads_y: bool
) -> Callable[..., None]:
    """`phase` is "reduce", "map" or "whole". The two sums are of dz, and of dz times the normalised x."""
    parts = _skeleton(dtype, lanes, channels_last, threads)
    V, Channels, gradient = parts.V, parts.Channels, activation(formula, dtype).gradient
    read_channel, write_parameter = channel_reader(dtype, Channels.lanes, True), per_channel(dtype, Channels.lanes)[1]
    is_whole = phase == "whole"

    @cuda.jit(device=True)
    def channel_of(affine: Affine, channel: int) -> Channel:
        mean, rstd = load(Channels, affine.mean + channel), load(Channels, affine.rstd + channel)
        return read_channel(affine, channel, mean, rstd)

    @cuda.jit(device=True)
    def through_activation(slopes: Slopes, mine: Channel, dy: Vector, x: Vector, y: Vector) -> Vector:
        return gradient(dy, y if reads_y else normalised(x, mine), slopes.affine.a, slopes.affine.b)

    @cuda.jit(device=True)
    def include(state: Any, place: Place, dy: Vector, x: Vector, y: Vector) -> Any:
        plain, weighted, slopes, mine, dresidual = state
        dz = through_activation(slopes, mine, dy, x, y)
        if dresidual.data:
            store(at(dresidual, place), dz)
        return plain + dz, weighted + dz * (x - mine.mean), slopes, mine, dresidual

    @cuda.jit(device=True)
    def put(state: Any, place: Place, dy: Vector, x: Vector, y: Vector) -> Any:
        shift, tilt, slopes, mine, gradients = state
        dz = through_activation(slopes, mine, dy, x, y)
        if gradients.dx.data:
            dunit = where(gradients.share > 0.0, dz - shift - (x - mine.mean) * tilt, dz)
            store(at(gradients.dx, place), dunit * mine.scale)
        if gradients.dresidual.data:
            store(at(gradients.dresidual, place), dz)
        return state

    arity = 3 if reads_y else 2
    gather_sums, write = visitor(parts, arity, include, backwards=True), visitor(parts, arity, put)

    @cuda.jit(device=True)
    def sums_of(slopes: Slopes, mine: Channel, items: Items, share: Share, dresidual: Rows) -> tuple[Vector, Vector]:
        start = zeros(V), zeros(V), slopes, mine, dresidual
        state = gather_sums(items, share, (slopes.dy, slopes.x, slopes.y), start)
        return parts.total(state[0], items), parts.total(state[1], items) * mine.rstd

    @cuda.jit
    def reduce(slopes: Slopes, sums: Pointer, items: Items, dresidual: Rows) -> None:
        share, channels = parts.share(items), items.sweep.vectors * Channels.lanes
        plain, weighted = sums_of(slopes, channel_of(slopes.affine, share.channel), items, share, dresidual)
        if share.leads:
            target = sums + int64(share.part) * channels * 2 + share.channel
            store(target, plain)
            store(target + channels, weighted)

    @cuda.jit
    def apply(slopes: Slopes, sums: Pointer, items: Items, gradients: Gradients, nowhere: Rows) -> None:
        share = parts.share(items)
        mine = channel_of(slopes.affine, share.channel)
        if is_whole:
            plain, weighted = sums_of(slopes, mine, items, share, nowhere)
        else:
            plain = load(Channels, sums + share.channel)
            weighted = load(Channels, sums + items.sweep.vectors * Channels.lanes + share.channel)
        if share.leads and share.part == 0:
            write_parameter(gradients.dbias, share.channel, plain)
            write_parameter(gradients.dweight, share.channel, weighted)
        shift, tilt = plain * gradients.share, weighted * mine.rstd * gradients.share
        write(items, share, (slopes.dy, slopes.x, slopes.y), (shift, tilt, slopes, mine, gradients))

    return reduce if phase == "reduce" else apply
