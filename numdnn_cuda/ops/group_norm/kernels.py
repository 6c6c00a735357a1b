"""Group normalisation, fused with its activation, in both directions and both memory orders.

Each direction has three kernels. One sums parts of each channel of each image, a small one merges
those for each group, and the third maps. That one takes the blocks in reverse, to start with what
the first left in the cache. A thread keeps its channels throughout. Memory bounds the speed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import (
    FULL_MASK,
    Pointer,
    Vector,
    fill,
    gather,
    join,
    lane_sum,
    load,
    maximum,
    registers,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...skeletons.epilogue.geometry import PerChannel
from ...skeletons.epilogue.kernels import activation, per_channel
from ...skeletons.normalisation.geometry import Affine, Runs
from ...skeletons.normalisation.kernels import (
    Channel,
    anchor_of,
    channel_reader,
    inverse_deviation,
    normalised,
    rescuer,
)
from ...skeletons.sweep.geometry import DEPTH
from ...skeletons.sweep.kernels import reducer, share_in
from ...skeletons.sweep.team_kernels import team_reducer
from .geometry import Images, Parts


class _Place(NamedTuple):
    """A thread makes `visits` to vectors that are, `step` elements apart from `start` on."""

    image: int
    channel: int  # The first of its vector.
    part: int
    start: int
    step: int
    visits: int
    leads: bool  # It is the one that reports for this part of these channels.


class _Walk(NamedTuple):
    V: Any  # A vector of data.
    Channels: Any  # One value for each channel in it.
    place: Callable[[int, Images], _Place]
    total: Callable[[Vector, Images], Vector]  # Over the part, from V to Channels.


@functools.cache
def _walk(dtype: str, lanes: int, channels_last: bool, threads: int) -> _Walk:
    wide, block_shift = accumulator_dtype(dtype), threads.bit_length() - 1
    down_block = reducer(wide, lanes, threads)

    @cuda.jit(device=True)
    def among_pixels(block: int, g: Images) -> _Place:
        image = divmod(divmod(block, g.sweep.columns)[0], g.parts)[0]
        share = share_in(block - image * g.parts.value * g.sweep.columns.value, g.sweep, threads, lanes)
        start = (int64(image) * g.sweep.items + share.first) * g.channels.value + share.channel
        count = (share.end - share.first + share.step - 1) >> (block_shift - g.sweep.shift)
        return _Place(image, share.channel, share.part, start, share.step * g.channels.value, count, share.leads)

    @cuda.jit(device=True)
    def within_plane(block: int, g: Images) -> _Place:
        team, span = 1 << g.sweep.shift, g.sweep.span
        plane, part = divmod(block * (threads >> g.sweep.shift) + (cuda.threadIdx.x >> g.sweep.shift), g.parts)
        (image, channel), member = divmod(plane, g.channels), cuda.threadIdx.x & (team - 1)
        real, start = image < g.batch, (int64(plane) * g.sweep.items + (part * span + member)) * lanes
        count = (min(span, g.sweep.items - part * span) - member + team - 1) >> g.sweep.shift if real else 0
        return _Place(min(image, g.batch - 1), channel, part, start, team * lanes, count, real & (member == 0))

    @cuda.jit(device=True)
    def along_team(value: Vector, g: Images) -> Vector:
        total = lane_sum(value)
        for bit in unroll(5):
            if bit < g.sweep.shift:
                total += cuda.shfl_xor_sync(FULL_MASK, total, 1 << bit)
        return total

    V = vector(wide, lanes)
    if channels_last:
        return _Walk(V, V, among_pixels, cuda.jit(lambda value, g: down_block(value, g.sweep.shift), device=True))
    return _Walk(V, vector(wide), within_plane, along_team)


def _visitor(V: Any, arity: int, visit: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `each(place, u, v, state)`, which repeats `state = visit(state, offset, real, u, v)`.

    The vectors come from the first `arity` of the two arrays. They are zeros unless `real`.
    """
    Held = registers(V, 2, DEPTH)

    @cuda.jit(device=True)
    def each(place: _Place, u: Pointer, v: Pointer, state: Any) -> Any:
        held, start = zeros(Held), place.start
        for first in range(0, place.visits, DEPTH):
            for k in unroll(DEPTH):
                held[0, k] = load(V, u + (start + k * place.step), first + k < place.visits)
                if arity > 1:
                    held[1, k] = load(V, v + (start + k * place.step), first + k < place.visits)
            for k in unroll(DEPTH):
                state = visit(state, start + k * place.step, first + k < place.visits, held[0, k], held[1, k])
            start += DEPTH * place.step
        return state

    return each


@cuda.jit(device=True)
def _slot(g: Images, image: int, part: int, channel: int) -> int:
    return (int64(image) * g.parts.value + part) * g.channels.value + channel


@cuda.jit(device=True)
def _report(parts: Parts, g: Images, place: _Place, first: Vector, second: Vector) -> None:
    slot = _slot(g, place.image, place.part, place.channel)
    store(parts.first + slot, first, place.leads)
    store(parts.second + slot, second, place.leads)


@cuda.jit(device=True)
def _span(parts: Parts, g: Images, part: int) -> float:
    return parts.last_span if part == g.parts.value - 1 else parts.span


@functools.cache
def _readers(dtype: str, lanes: int) -> tuple[Callable[..., Vector], Callable[..., Channel]]:
    One, read_channel = vector(accumulator_dtype(dtype)), channel_reader(dtype, lanes)
    Lanes = registers(One, lanes)

    @cuda.jit(device=True)
    def per_group(table: Pointer, g: Images, place: _Place) -> Vector:
        values, row = zeros(Lanes), table + int64(place.image) * g.groups
        for lane in unroll(lanes):
            values[lane] = load(One, row + divmod(place.channel + lane, g.width)[0])
        return gather(values)

    @cuda.jit(device=True)
    def channel_of(affine: Affine, g: Images, place: _Place) -> Channel:
        return read_channel(affine, place.channel, per_group(affine.mean, g, place), per_group(affine.rstd, g, place))

    return per_group, channel_of


def moments(dtype: str, lanes: int, channels_last: bool, threads: int) -> Callable[..., None]:
    """Each part's mean and squared deviations. A thread sums about its first vector, so that nothing cancels."""
    V, Channels, locate, total = _walk(dtype, lanes, channels_last, threads)

    @cuda.jit(device=True)
    def anchor_in(x: Pointer, place: _Place, g: Images) -> Vector:
        image, channels = int64(place.image), g.channels.value
        if channels_last:
            first, step = x + (image * g.sweep.items * channels + place.channel), channels
        else:
            first, step = x + (image * channels + place.channel) * g.sweep.items * lanes, lanes
        return anchor_of(load(Channels, first), load(Channels, first + int64(g.sweep.items - 1) * step))

    @cuda.jit(device=True)
    def include(state: Any, offset: int, real: bool, x: Vector, v: Vector) -> Any:
        pivot, plain, squares = state
        deviation = where(real, x - pivot, 0.0)
        return pivot, plain + deviation, squares + deviation * deviation

    each = _visitor(V, 1, include)

    @cuda.jit
    def kernel(x: Pointer, parts: Parts, g: Images) -> None:
        place = locate(cuda.blockIdx.x, g)
        count, pivot = fill(V, max(place.visits, 0)), load(V, x + place.start, place.visits > 0)
        _, plain, squares = each(place, x, x, (pivot, zeros(V), zeros(V)))
        drift = plain * (1.0 / maximum(count[0], 1.0))
        anchor = anchor_in(x, place, g)
        mean = anchor + total((pivot - anchor + drift) * count, g) / _span(parts, g, place.part)
        distance = where(count > 0.0, pivot - mean + drift, 0.0)
        _report(parts, g, place, mean, total(squares - plain * drift + count * distance * distance, g))

    return kernel


def _group_summer(wide: str, team: int, threads: int, terms: Callable[..., Vector]) -> Callable[..., Any]:
    """Makes `over_group(parts, g, state)`, in which a team adds `terms(first, second, span, channel, state)`.

    Those have two lanes. It returns their sums, the group's number, and whether this thread reports.
    """
    One, Pair, team_sum = vector(wide), vector(wide, 2), team_reducer(wide, team, lanes=2)

    @cuda.jit(device=True)
    def over_group(parts: Parts, g: Images, state: Any) -> tuple[Vector, int, bool]:
        group, member = cuda.blockIdx.x * (threads // team) + cuda.threadIdx.x // team, cuda.threadIdx.x % team
        image, sums = group // g.groups, zeros(Pair)
        for entry in range(member, g.parts.value * g.width.value if image < g.batch else 0, team):
            part, channel = divmod(entry, g.width)
            channel += (group - image * g.groups) * g.width.value
            slot = _slot(g, image, part, channel)
            first, second = load(One, parts.first + slot), load(One, parts.second + slot)
            sums += terms(first, second, _span(parts, g, part), channel, state)
        return team_sum(sums) / parts.whole, group, (image < g.batch) & (member == 0)

    return over_group


def merge_moments(dtype: str, team: int, threads: int) -> Callable[..., None]:
    """A team finds one group's `mean`, and then the deviations from it. A null `mean` is taken to be 0."""

    @cuda.jit(device=True)
    def terms(mean: Vector, squares: Vector, span: float, channel: int, centre: Vector) -> Vector:
        distance = mean - centre
        return join(distance * span, squares + distance * distance * span)

    wide, rescued = accumulator_dtype(dtype), rescuer(dtype, 1)
    One, over_group = vector(wide), _group_summer(wide, team, threads, terms)

    @cuda.jit
    def kernel(parts: Parts, g: Images, x: Pointer, runs: Runs, mean: Pointer, rstd: Pointer, eps: float) -> None:
        centre = over_group(parts, g, zeros(One))[0][0] if mean else zeros(One)
        averages, group, leads = over_group(parts, g, centre)
        if leads:
            drift = where(bool(mean), averages[0], 0.0)
            mine = x + (group // g.groups * runs.number * runs.step + group % g.groups * runs.length)
            inverse = inverse_deviation(averages[1], drift, eps)
            store(mean + group, centre + drift, bool(mean))
            store(rstd + group, rescued(averages[1], inverse, centre + drift, mine, runs, eps)[1])

    return kernel


def forward(dtype: str, lanes: int, channels_last: bool, threads: int, formula: str) -> Callable[..., None]:
    V, Channels, locate, _ = _walk(dtype, lanes, channels_last, threads)
    activate, channel_of = activation(formula, dtype).value, _readers(dtype, Channels.lanes)[1]

    @cuda.jit(device=True)
    def put(state: Any, offset: int, real: bool, x: Vector, v: Vector) -> Any:
        y, mine, affine = state
        store(y + offset, activate(normalised(x, mine), affine.a, affine.b), real)
        return state

    each = _visitor(V, 1, put)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, affine: Affine, g: Images) -> None:
        place = locate(cuda.gridDim.x - 1 - cuda.blockIdx.x, g)
        each(place, x, x, (y, channel_of(affine, g, place), affine))

    return kernel


def gradient_sums(dtype: str, lanes: int, channels_last: bool, threads: int, formula: str) -> Callable[..., None]:
    """Each part's sums of dz, the gradient at the activation's input, and of dz times the normalised x."""
    V, Channels, locate, total = _walk(dtype, lanes, channels_last, threads)
    gradient, channel_of = activation(formula, dtype).gradient, _readers(dtype, Channels.lanes)[1]

    @cuda.jit(device=True)
    def include(state: Any, offset: int, real: bool, dy: Vector, x: Vector) -> Any:
        plain, weighted, mine, affine = state
        dz = where(real, gradient(dy, normalised(x, mine), affine.a, affine.b), 0.0)
        return plain + dz, weighted + dz * (x - mine.mean), mine, affine

    each = _visitor(V, 2, include)

    @cuda.jit
    def kernel(dy: Pointer, x: Pointer, affine: Affine, parts: Parts, g: Images) -> None:
        place = locate(cuda.blockIdx.x, g)
        mine = channel_of(affine, g, place)
        sums = each(place, dy, x, (zeros(V), zeros(V), mine, affine))
        _report(parts, g, place, total(sums[0], g), total(sums[1], g) * mine.rstd)

    return kernel


def merge_gradients(dtype: str, team: int, threads: int) -> Callable[..., None]:
    """A team finds one group's `shift` and `tilt`: the shares of its mean and its variance in `dx / rstd`.

    In the tilt, a second factor of `rstd` could underflow.
    """
    wide, read = accumulator_dtype(dtype), per_channel(dtype, 1)[0]

    @cuda.jit(device=True)
    def terms(plain: Vector, weighted: Vector, span: float, channel: int, weight: PerChannel) -> Vector:
        return join(plain, weighted) * read(weight, channel, 1.0)

    One, over_group = vector(wide), _group_summer(wide, team, threads, terms)

    @cuda.jit
    def kernel(parts: Parts, g: Images, weight: PerChannel, rstd: Pointer, shift: Pointer, tilt: Pointer) -> None:
        averages, group, leads = over_group(parts, g, weight)
        store(shift + group, averages[0], leads)
        store(tilt + group, averages[1] * load(One, rstd + group, leads), leads)

    return kernel


def backward(dtype: str, lanes: int, channels_last: bool, threads: int, formula: str) -> Callable[..., None]:
    V, Channels, locate, _ = _walk(dtype, lanes, channels_last, threads)
    gradient, (per_group, channel_of) = activation(formula, dtype).gradient, _readers(dtype, Channels.lanes)

    @cuda.jit(device=True)
    def put(state: Any, offset: int, real: bool, dy: Vector, x: Vector) -> Any:
        dx, shift, tilt, mine, affine = state
        dz = gradient(dy, normalised(x, mine), affine.a, affine.b)
        store(dx + offset, dz * mine.scale - (shift + (x - mine.mean) * tilt) * mine.rstd, real)
        return state

    each = _visitor(V, 2, put)

    @cuda.jit
    def kernel(dy: Pointer, x: Pointer, dx: Pointer, affine: Affine, shift: Pointer, tilt: Pointer, g: Images) -> None:
        place = locate(cuda.gridDim.x - 1 - cuda.blockIdx.x, g)
        shares = per_group(shift, g, place), per_group(tilt, g, place)
        each(place, dy, x, (dx, shares[0], shares[1], channel_of(affine, g, place), affine))

    return kernel
