"""Pooling with any window, fixed or adaptive, and its gradients.

A thread keeps one vector of channels and visits outputs, or in a gradient inputs, each of which
gathers from the windows that hold it; nothing is scattered. Finding those bounds the speed, so a
thread takes several channels even where they lie `apart`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from ...language import Pointer, Vector, convert, fill, gather, load, registers, store, unroll, vector, where, zeros
from ...skeletons.sweep.kernels import share_of
from ...skeletons.window.geometry import Axis, Volume
from ...skeletons.window.volume_kernels import Position, output_offset, position_of

_RUN = 256  # Terms that are added in the accumulator's type before they join a float64 total.


@cuda.jit(device=True)
def _steps_in(length: int, step: int) -> int:
    """Most strides and dilations are 1 or 2, and a division takes some twenty instructions."""
    return length >> (step - 1) if step <= 2 else length // step


@cuda.jit(device=True)
def _covered(axis: Axis, output: int) -> tuple[int, int]:
    """The first input that an output covers, and the end of them, without padding."""
    if axis.size == 0:
        scaled = int64(output) * axis.inputs
        return int32(scaled // axis.outputs), int32((scaled + axis.inputs + axis.outputs - 1) // axis.outputs)
    start = output * axis.stride - axis.before
    end = min(start + (axis.size - 1) * axis.dilation + 1, axis.inputs)
    return start + _steps_in(max(-start, 0) + axis.dilation - 1, axis.dilation) * axis.dilation, end


@cuda.jit(device=True)
def _covering(axis: Axis, index: int) -> tuple[int, int]:
    """The first output whose window spans an input, and the end of them."""
    if axis.size == 0:
        scaled = int64(index) * axis.outputs
        return int32(scaled // axis.inputs), int32((scaled + axis.outputs + axis.inputs - 1) // axis.inputs)
    padded = index + axis.before
    first = _steps_in(max(padded - (axis.size - 1) * axis.dilation, 0) + axis.stride - 1, axis.stride)
    return first, min(_steps_in(padded, axis.stride) + 1, axis.outputs)


@cuda.jit(device=True)
def _count(axis: Axis, output: int, with_padding: bool) -> int:
    if with_padding:
        return min(axis.size, axis.inputs + axis.after + axis.before - output * axis.stride)
    first, end = _covered(axis, output)
    return end - first


@cuda.jit(device=True)
def _divisor(g: Volume, at: Position, with_padding: bool) -> int:
    depth, height, width = g.axes
    count = int64(_count(depth, at.outer, with_padding)) * _count(height, at.middle, with_padding)
    return count * _count(width, at.inner, with_padding)


@cuda.jit(device=True)
def _input_offset(g: Volume, at: Position, channel: int) -> int:
    depth, height, width = g.axes
    start = at.image * g.input_image + channel * g.input_channel
    return start + at.outer * depth.input_step + at.middle * height.input_step + at.inner * width.input_step


@cuda.jit(device=True)
def _tap(axis: Axis, output: int, index: int) -> int:
    """The tap of a window that lies on an input which it spans; far out of range if none does."""
    distance = index + axis.before - output * axis.stride
    tap = _steps_in(distance, axis.dilation)
    return tap if tap * axis.dilation == distance else -65536


def _access(V: Any, apart: bool) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """Makes `read(first, step)` and `write(first, step, value)`, for channels that are `step` apart."""
    One = vector(V.dtype)
    Lanes = registers(One, V.lanes)

    @cuda.jit(device=True)
    def read(first: Pointer, step: int) -> Vector:
        if not apart:
            return load(V, first)
        values = zeros(Lanes)
        for lane in unroll(V.lanes):
            values[lane] = load(One, first + lane * step)
        return gather(values)

    @cuda.jit(device=True)
    def write(first: Pointer, step: int, value: Vector) -> None:
        if not apart:
            store(first, value)
            return
        for lane in unroll(V.lanes):
            store(first + lane * step, value[lane])

    return read, write


def _namer(compact: bool) -> Callable[..., int]:
    """How `indices` names an input: by its tap in the window, or by its place in the plane."""

    @cuda.jit(device=True)
    def by_tap(g: Volume, at: Position, source: Position) -> int:
        depth, height, width = g.axes
        t, r = _tap(depth, at.outer, source.outer), _tap(height, at.middle, source.middle)
        return (t * height.size + r) * width.size + _tap(width, at.inner, source.inner)

    @cuda.jit(device=True)
    def by_place(g: Volume, at: Position, source: Position) -> int:
        _, height, width = g.axes
        return (int64(source.outer) * height.inputs + source.middle) * width.inputs + source.inner

    return by_tap if compact else by_place


def maximum(wide: str, lanes: int, apart: bool, threads: int, compact: bool) -> Callable[..., None]:
    V, Names, name = vector(wide, lanes), vector("int32" if compact else "int64", lanes), _namer(compact)
    (read, write), write_names = _access(V, apart), _access(Names, apart)[1]

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, indices: Pointer, g: Volume) -> None:
        share = share_of(g.sweep, threads, lanes)
        depth, height, width = g.axes
        for item in range(share.first, share.end, share.step):
            at = position_of(g, item, 1)
            (front, back), (top, bottom) = _covered(depth, at.outer), _covered(height, at.middle)
            left, right = _covered(width, at.inner)
            best, chosen = fill(V, -math.inf), fill(Names, name(g, at, Position(at.image, front, top, left)))
            for d in range(front, back, depth.dilation):
                for h in range(top, bottom, height.dilation):
                    start = Position(at.image, d, h, left)
                    line, first = x + _input_offset(g, start, share.channel), name(g, at, start)
                    for tap in range(_steps_in(right - left + width.dilation - 1, width.dilation)):
                        value = read(line + tap * width.dilation * width.input_step, g.input_channel)
                        wins = (value > best) | (value != value)
                        own = first + (tap if compact else tap * width.dilation)
                        best, chosen = where(wins, value, best), where(wins, own, chosen)
            offset = output_offset(g, at, share.channel)
            write(y + offset, g.output_channel, best)
            if indices:
                write_names(indices + offset, g.output_channel, chosen)

    return kernel


def average(wide: str, lanes: int, apart: bool, threads: int) -> Callable[..., None]:
    V, Total = vector(wide, lanes), vector("float64", lanes)
    read, write = _access(V, apart)

    @cuda.jit
    def kernel(x: Pointer, y: Pointer, g: Volume, with_padding: bool) -> None:
        share = share_of(g.sweep, threads, lanes)
        depth, height, width = g.axes
        for item in range(share.first, share.end, share.step):
            at = position_of(g, item, 1)
            (front, back), (top, bottom) = _covered(depth, at.outer), _covered(height, at.middle)
            left, right = _covered(width, at.inner)
            total, run, terms = zeros(Total), zeros(V), 0
            for d in range(front, back):
                for h in range(top, bottom):
                    line = x + _input_offset(g, Position(at.image, d, h, 0), share.channel)
                    for w in range(left, right):
                        run, terms = run + read(line + w * width.input_step, g.input_channel), terms + 1
                        if terms == _RUN:
                            total, run, terms = total + run, zeros(V), 0
            mean = convert(V.dtype, total + run) / _divisor(g, at, with_padding)
            write(y + output_offset(g, at, share.channel), g.output_channel, mean)

    return kernel


def _gatherer(V: Any, apart: bool, threads: int, share_from: Callable[..., Vector]) -> Callable[..., None]:
    """Makes a gradient kernel from `share_from(g, at, source, offset, dy, extra)`: one window's part."""
    read, write = _access(V, apart)

    @cuda.jit
    def kernel(dy: Pointer, dx: Pointer, g: Volume, extra: Any) -> None:
        share = share_of(g.sweep, threads, V.lanes)
        depth, height, width = g.axes
        for item in range(share.first, share.end, share.step):
            source, total = position_of(g, item, 1), zeros(V)
            (front, back), (top, bottom) = _covering(depth, source.outer), _covering(height, source.middle)
            left, right = _covering(width, source.inner)
            for d in range(front, back):
                for h in range(top, bottom):
                    for w in range(left, right):
                        at = Position(source.image, d, h, w)
                        offset = output_offset(g, at, share.channel)
                        total += share_from(g, at, source, offset, read(dy + offset, g.output_channel), extra)
            write(dx + _input_offset(g, source, share.channel), g.input_channel, total)

    return kernel


def maximum_backward(wide: str, lanes: int, apart: bool, threads: int, compact: bool) -> Callable[..., None]:
    read_names, name = _access(vector("int32" if compact else "int64", lanes), apart)[0], _namer(compact)

    @cuda.jit(device=True)
    def if_chosen(g: Volume, at: Position, source: Position, offset: int, slope: Vector, indices: Pointer) -> Vector:
        return where(read_names(indices + offset, g.output_channel) == name(g, at, source), slope, 0.0)

    return _gatherer(vector(wide, lanes), apart, threads, if_chosen)


def average_backward(wide: str, lanes: int, apart: bool, threads: int) -> Callable[..., None]:
    @cuda.jit(device=True)
    def evenly(g: Volume, at: Position, source: Position, offset: int, slope: Vector, with_padding: bool) -> Vector:
        return slope / _divisor(g, at, with_padding)

    return _gatherer(vector(wide, lanes), apart, threads, evenly)
