"""Mending the sums of a product whose weight is padded with zeros.

Such a zero times a finite value adds exactly nothing, but times a NaN or an infinity it spoils a sum that the
definition keeps clear of that value. A spoiled sum is always NaN. So a thread that holds a NaN works that sum out
again, term by term, and ordinary data costs it one test for each vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import Vector, gather, lane_sum, load, registers, scalar, unroll, vector, within, zeros
from .definition_geometry import Definition, Reach

Float = vector("float32")


class Output(NamedTuple):
    image: int
    filter: int
    d: int
    h: int
    w: int


@cuda.jit(device=True)
def output_at(g: Definition, pixel: int, filter: int) -> Output:
    """For a pixel that is counted through the whole batch."""
    rest, w = divmod(pixel, g.axes[2].outputs)
    rest, h = divmod(rest, g.axes[1].outputs)
    image, d = divmod(rest, g.axes[0].outputs)
    return Output(image, filter, d, h, w)


@cuda.jit(device=True)
def _input_of(axis: Reach, output: int, tap: int) -> tuple[int, int, bool]:
    """The offsets of an input and of its tap, and whether that input exists."""
    index = output * axis.stride - axis.before + tap * axis.dilation
    return index * axis.input_step, tap * axis.tap_step, within(index, axis.inputs) & (index & axis.gaps == 0)


@cuda.jit(device=True)
def defined_sum(g: Definition, at: Output) -> Vector:
    """It stops at a NaN, so an input that is full of them costs little."""
    deep, high, broad = g.axes
    block, row = divmod(at.filter, g.in_block)
    x = g.x + at.image * g.input_steps[0] + divmod(at.filter, g.in_group)[0] * g.channels * g.input_steps[1]
    weight = g.weight + block * g.weight_steps[0] + row * g.weight_steps[1]
    weight += divmod(row, g.in_group)[0] * g.channels * g.weight_steps[2]
    total = zeros(Float)
    for tap in range(deep.size * high.size * broad.size):
        line = tap // broad.size
        d, h = _input_of(deep, at.d, line // high.size), _input_of(high, at.h, line % high.size)
        w = _input_of(broad, at.w, tap % broad.size)
        for k in range(g.channels if d[2] & h[2] & w[2] else 0):
            pixel = load(Float, x + (d[0] + h[0] + w[0] + k * g.input_steps[1]))
            total += pixel * load(Float, weight + (d[1] + h[1] + w[1] + k * g.weight_steps[2]))
        if scalar(math.isnan(total)):
            break
    return total


def mender(lanes: int, locate: Callable[..., Output] | None) -> Callable[..., Vector]:
    """Makes `mended(sums, definition, state, inside)`, for sums that are outputs if `inside`.

    `locate(definition, state, lane)` says which. With no `locate` the weight has no padding, and nothing is done.
    """
    if locate is None:
        return cuda.jit(lambda sums, g, state, inside: sums, device=True)
    Lanes = registers(Float, lanes)

    @cuda.jit(device=True)
    def mended(sums: Vector, g: Definition, state: Any, inside: bool) -> Vector:
        if not (scalar(math.isnan(lane_sum(sums))) & inside):
            return sums
        queue = zeros(Lanes)  # The lanes file past its head, since registers take only constant indices.
        for k in unroll(lanes):
            queue[k] = sums[k]
        for lane in range(lanes):
            head, at = queue[0], locate(g, state, lane)
            if scalar(math.isnan(head)) & within(at.image, g.batch) & within(at.filter, g.filters):
                head = defined_sum(g, at)
            for k in unroll(lanes - 1):
                queue[k] = queue[k + 1]
            queue[lanes - 1] = head
        return gather(queue)

    return mended
