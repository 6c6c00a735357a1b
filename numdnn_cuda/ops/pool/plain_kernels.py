"""Pooling and its gradients as their definitions, in stock `numba.cuda`: any shape, strides and window.

A thread makes one output from the inputs in its window. In a gradient it makes one input from the windows that hold
it, so nothing is added atomically. Memory latency bounds the speed.
"""

from __future__ import annotations

import math

from numba import cuda

from ...skeletons.plain.kernels import Array, Point, add, unravel
from .geometry import Axes, Axis


@cuda.jit(device=True)
def inputs_of(axis: Axis, output: int) -> range:
    """Those in an output's window, without padding."""
    if axis.size == 0:
        return range(output * axis.inputs // axis.outputs, ((output + 1) * axis.inputs - 1) // axis.outputs + 1)
    first = output * axis.stride - axis.before
    end = min(first + axis.size * axis.dilation, axis.inputs)
    return range(first if first >= 0 else first % axis.dilation, end, axis.dilation)


@cuda.jit(device=True)
def outputs_of(axis: Axis, position: int) -> range:
    """Those whose windows span an input."""
    if axis.size == 0:
        return range(position * axis.outputs // axis.inputs, ((position + 1) * axis.outputs - 1) // axis.inputs + 1)
    padded, reach = position + axis.before, (axis.size - 1) * axis.dilation + 1
    return range(max((padded - reach) // axis.stride + 1, 0), min(padded // axis.stride + 1, axis.outputs))


@cuda.jit(device=True)
def name_of(axes: Axes, output: Point, source: Point, indices: Array) -> int:
    """How `indices` names an input: in bytes by its tap in the window, and otherwise by its place in the image."""
    name = 0
    for a in range(3):
        axis = axes[a]
        if indices.itemsize == 1:
            tap, missed = divmod(source[a] + axis.before - output[a] * axis.stride, axis.dilation)
            if missed:
                return -1
            name = name * axis.size + tap
        else:
            name = name * axis.inputs + source[a]
    return name


@cuda.jit(device=True)
def divisor_of(axes: Axes, output: Point, with_padding: bool) -> int:
    count = 1
    for a in range(3):
        axis = axes[a]
        if with_padding:  # But not what a window overhangs beyond that.
            count *= min(axis.size, axis.before + axis.inputs + axis.after - output[a] * axis.stride)
        else:
            count *= len(inputs_of(axis, output[a]))
    return count


@cuda.jit
def maximum(x: Array, y: Array, indices: Array, axes: Axes) -> None:
    """The first of equal maxima wins, and the last NaN. `indices` is empty if they are not wanted."""
    for item in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        n, c, o, p, q = unravel(item, y.shape)
        best, source = -math.inf, (-1, -1, -1)
        for d in inputs_of(axes[0], o):
            for h in inputs_of(axes[1], p):
                for w in inputs_of(axes[2], q):
                    value = x[n, c, d, h, w]
                    if value > best or math.isnan(value) or source[0] < 0:
                        best, source = value, (d, h, w)
        y[n, c, o, p, q] = best
        if indices.size:
            indices[n, c, o, p, q] = name_of(axes, (o, p, q), source, indices)


@cuda.jit
def maximum_backward(dy: Array, dx: Array, indices: Array, axes: Axes) -> None:
    for item in range(cuda.grid(1), dx.size, cuda.gridsize(1)):
        n, c, d, h, w = unravel(item, dx.shape)
        total = lost = 0.0
        for o in outputs_of(axes[0], d):
            for p in outputs_of(axes[1], h):
                for q in outputs_of(axes[2], w):
                    if indices[n, c, o, p, q] == name_of(axes, (o, p, q), (d, h, w), indices):
                        total, lost = add(total, lost, dy[n, c, o, p, q])
        dx[n, c, d, h, w] = total


@cuda.jit
def average(x: Array, y: Array, with_padding: bool, axes: Axes) -> None:
    for item in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        n, c, o, p, q = unravel(item, y.shape)
        total = lost = 0.0
        for d in inputs_of(axes[0], o):
            for h in inputs_of(axes[1], p):
                for w in inputs_of(axes[2], q):
                    total, lost = add(total, lost, x[n, c, d, h, w])
        y[n, c, o, p, q] = total / divisor_of(axes, (o, p, q), with_padding)


@cuda.jit
def average_backward(dy: Array, dx: Array, with_padding: bool, axes: Axes) -> None:
    for item in range(cuda.grid(1), dx.size, cuda.gridsize(1)):
        n, c, d, h, w = unravel(item, dx.shape)
        total = lost = 0.0
        for o in outputs_of(axes[0], d):
            for p in outputs_of(axes[1], h):
                for q in outputs_of(axes[2], w):
                    total, lost = add(total, lost, dy[n, c, o, p, q] / divisor_of(axes, (o, p, q), with_padding))
        dx[n, c, d, h, w] = total
