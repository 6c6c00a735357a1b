"""Sums that give a mean and a variance, and the kernel that merges their parts (Chan's formula), in a fixed order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda, int64

from ...language import Pointer, Vector, fill, load, maximum, store, vector, where, zeros
from ...language.elementary import reciprocal
from ..normalisation.kernels import anchor_of
from ..reduction.kernels import Skeleton, skeleton, visitor
from ..sweep.geometry import Items
from ..sweep.kernels import Share
from .geometry import Parts


class Sums(NamedTuple):
    """They are about a pivot, which is one of the values, so that the variance does not cancel."""

    pivot: Vector
    count: Vector
    sum: Vector
    squares: Vector


@cuda.jit(device=True)
def with_value(mine: Sums, value: Vector) -> Sums:
    deviation = value - mine.pivot
    return Sums(mine.pivot, mine.count + 1.0, mine.sum + deviation, mine.squares + deviation * deviation)


@cuda.jit(device=True)
def with_part(mine: Sums, count: Vector, mean: Vector, squares: Vector) -> Sums:
    deviation = mean - mine.pivot
    weighted = deviation * count
    return Sums(mine.pivot, mine.count + count, mine.sum + weighted, mine.squares + squares + weighted * deviation)


@cuda.jit(device=True)
def as_part(mine: Sums) -> tuple[Vector, Vector]:
    """The mean, and the sum of the squared deviations from it, in float32."""
    drift = mine.sum * reciprocal(maximum(mine.count, 1.0))
    return mine.pivot + drift, mine.squares - mine.sum * drift


@cuda.jit(device=True)
def store_part(parts: Parts, part: int, channel: int, count: Vector, mean: Vector, squares: Vector) -> None:
    offset = int64(part) * parts.channels + channel
    store(parts.counts + offset, count)
    store(parts.means + offset, mean)
    store(parts.squares + offset, squares)


def merger(parts: Skeleton) -> Callable[..., tuple[Vector, Vector]]:
    @cuda.jit(device=True)
    def merged(mine: Sums, anchor: Vector, items: Items, count: Vector) -> tuple[Vector, Vector]:
        """As `as_part`, over the block. All its threads have the same `anchor`."""
        drift = mine.sum * (1.0 / maximum(mine.count, 1.0))  # A division for each lane would spill registers.
        mean = anchor + parts.total((mine.pivot - anchor + drift) * mine.count, items) / count
        distance = mine.pivot - mean + drift
        deviations = mine.squares - mine.sum * drift + where(mine.count > 0.0, mine.count * distance * distance, 0.0)
        return mean, parts.total(deviations, items)

    return merged


def column_merger(lanes: int, threads: int) -> Callable[..., None]:
    """Makes `report(mine, share, shift, parts, first, channels)`, for a block that has so many channels.

    The whole block calls it. It takes three float32 vectors of shared memory for each thread.
    """
    V, One, plane = vector("float32", lanes), vector("float32"), threads * lanes

    @cuda.jit(device=True)
    def report(mine: Sums, share: Share, shift: int, parts: Parts, first: int, channels: int) -> None:
        shared, thread = cuda.shared.array(0, "float32"), cuda.threadIdx.x
        mean, squares = as_part(mine)
        cuda.syncthreads()
        store(shared + thread * lanes, zeros(V) + mine.count)
        store(shared + plane + thread * lanes, mean)
        store(shared + 2 * plane + thread * lanes, squares)
        cuda.syncthreads()
        if thread < channels:  # One thread for each goes down the block.
            total = Sums(load(One, shared + plane + thread), zeros(One), zeros(One), zeros(One))
            for place in range(thread, plane, lanes << shift):
                cell = shared + place
                total = with_part(total, load(One, cell), load(One, cell + plane), load(One, cell + 2 * plane))
            centre, deviations = as_part(total)
            store_part(parts, share.part, first + thread, total.count, centre, deviations)

    return report


def merge(dtype: str, lanes: int, channels_last: bool, threads: int) -> Callable[..., None]:
    block = skeleton(dtype, lanes, channels_last, threads)
    V, merged = block.V, merger(block)
    each = visitor(block, 3, cuda.jit(lambda mine, offset, u, v, w: with_part(mine, u, v, w), device=True))

    @cuda.jit
    def kernel(parts: Parts, items: Items, means: Pointer, variances: Pointer, count: int) -> None:
        share = block.share(items)
        column, step = parts.means + share.channel, items.outer_step
        anchor = anchor_of(load(V, column), load(V, column + (items.sweep.items - 1) * step))
        start = Sums(load(V, column + share.first * step, share.first < share.end), zeros(V), zeros(V), zeros(V))
        mine = each(items, share, (parts.counts, parts.means, parts.squares), start)
        mean, deviations = merged(mine, anchor, items, fill(V, count))
        store(means + share.channel, mean, share.leads)
        store(variances + share.channel, deviations / count, share.leads)

    return kernel
