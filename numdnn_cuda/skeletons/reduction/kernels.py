"""The reduce-then-map skeleton over a dense `(outer, channels, inner)` array, and sums built on it.

A thread's vector runs along the channels if they are innermost, and otherwise along one channel.
It keeps several vectors under way at once. Memory bounds the speed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import Pointer, Vector, lane_max, lane_sum, load, maximum, registers, store, unroll, vector, zeros
from ..sweep.geometry import DEPTH, Items
from ..sweep.kernels import Share, add, reducer, share_of


class Skeleton(NamedTuple):
    V: Any  # A vector of data.
    Channels: Any  # One value for each channel in it.
    share: Callable[[Items], Share]
    offset: Callable[[Items, int, int], Any]  # Of (items, channel, item).
    fetch: Callable[[Any, Any, bool], Vector]  # Of (array, offset, inside). A null array gives zeros.
    total: Callable[[Vector, Items], Vector]  # Over the block, from V or Channels to Channels.
    largest: Callable[[Vector, Items], Vector]


@functools.cache
def skeleton(dtype: str, lanes: int, channels_last: bool, threads: int) -> Skeleton:
    wide, channels = accumulator_dtype(dtype), lanes if channels_last else 1
    V = vector(wide, lanes)

    @cuda.jit(device=True)
    def share(items: Items) -> Share:
        return share_of(items.sweep, threads, channels)

    @cuda.jit(device=True)
    def offset(items: Items, channel: int, item: int) -> int:
        if channels_last:
            return item * items.outer_step + channel
        outer, inner = divmod(item, items.inner)
        return outer * items.outer_step + channel * items.channel_step + int64(inner) * lanes

    @cuda.jit(device=True)
    def fetch(array: Pointer, offset: int, inside: bool) -> Vector:
        return load(V, array + offset, inside & bool(array))

    def over_block(combine: Any, across_lanes: Any) -> Callable[[Vector, Items], Vector]:
        reduce = reducer(wide, channels, threads, combine)
        if channels_last:
            return cuda.jit(lambda value, items: reduce(value, items.sweep.shift), device=True)
        return cuda.jit(lambda value, items: reduce(across_lanes(value), 0), device=True)

    reductions = over_block(add, lane_sum), over_block(maximum, lane_max)
    return Skeleton(V, vector(wide, channels), share, offset, fetch, *reductions)


def visitor(parts: Skeleton, arity: int, visit: Callable[..., Any], backwards: bool = False) -> Callable[..., Any]:
    """Makes `each(items, share, arrays, state)`, which returns the state after the thread's last item.

    For each item, `state = visit(state, offset, u, v, w)`, with vectors from the first `arity` of
    the three arrays; a null array gives zeros. A second pass goes `backwards`, to start with what
    the first one left in the cache.
    """
    V, offset, fetch = parts.V, parts.offset, parts.fetch
    Held = registers(V, 3, DEPTH)

    @cuda.jit(device=True)
    def locate(items: Items, share: Share, item: int) -> int:
        mirror = share.start + (share.end - 1 - item)
        return offset(items, share.channel, mirror if backwards else item)

    @cuda.jit(device=True)
    def each(items: Items, share: Share, arrays: Any, state: Any) -> Any:
        held = zeros(Held)
        for first in range(share.first, share.end, share.step * DEPTH):
            for k in unroll(DEPTH):
                item = first + k * share.step
                place, real = locate(items, share, item), item < share.end
                held[0, k] = fetch(arrays[0], place, real)
                if arity > 1:
                    held[1, k] = fetch(arrays[1], place, real)
                if arity > 2:
                    held[2, k] = fetch(arrays[2], place, real)
            for k in unroll(DEPTH):
                item = first + k * share.step
                if item < share.end:
                    state = visit(state, locate(items, share, item), held[0, k], held[1, k], held[2, k])
        return state

    return each


def total(dtype: str, lanes: int, channels_last: bool, threads: int) -> Callable[..., None]:
    """`y[part, channel]` becomes, or grows by, the sum over the part divided by `divisor`."""
    parts = skeleton(dtype, lanes, channels_last, threads)
    each = visitor(parts, 1, cuda.jit(lambda total, offset, x, v, w: total + x, device=True))

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, items: Items, divisor: float, accumulate: bool) -> None:
        share = parts.share(items)
        value = parts.total(each(items, share, (x, x, x), zeros(parts.V)), items) / divisor
        if share.leads:
            target = y + int64(share.part) * (items.sweep.vectors * parts.Channels.lanes) + share.channel
            store(target, value + load(parts.Channels, target, accumulate))

    return kernel


def stack(dtype: str, lanes: int, threads: int) -> Callable[..., None]:
    """The sum of a few long rows. A thread adds one vector of each, so there is nothing to reduce."""
    V = vector(accumulator_dtype(dtype), lanes)
    Held = registers(V, 2 * DEPTH)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, rows: int, length: int, accumulate: bool) -> None:
        column, held = (int64(cuda.blockIdx.x) * threads + cuda.threadIdx.x) * lanes, zeros(Held)
        if column >= length:
            return
        value = load(V, y + column, accumulate)
        for first in range(0, rows, 2 * DEPTH):
            for k in unroll(2 * DEPTH):
                held[k] = load(V, x + ((first + k) * length + column), first + k < rows)
            for k in unroll(2 * DEPTH):
                value += held[k]
        store(y + column, value)

    return kernel
