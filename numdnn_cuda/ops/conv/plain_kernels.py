"""Convolution and its gradients as their definitions, in stock `numba.cuda`: any shape, strides, window and groups.

A thread gathers all the terms of one result, so nothing is added atomically. It shares no load with its neighbours,
and so the caches bound the speed. A weight is (groups, filters, channels, depth, height, width), where the filters
and the channels are those of one group. Depthwise convolution has one channel in each.
"""

from __future__ import annotations

from numba import cuda

from numdnn.backend import Window

from ...skeletons.plain.kernels import Array, add, unravel


@cuda.jit(device=True)
def input_at(window: Window, axis: int, output: int, tap: int) -> int:
    """What a tap of an output reads, along one axis. It is out of range where that is padding."""
    return output * window.stride[axis] - window.before[axis] + tap * window.dilation[axis]


@cuda.jit(device=True)
def output_at(window: Window, axis: int, position: int, tap: int) -> int:
    """The output that reads an input through a tap. It is out of range if there is none."""
    output, missed = divmod(position + window.before[axis] - tap * window.dilation[axis], window.stride[axis])
    return -1 if missed else output


@cuda.jit(device=True)
def contains(images: Array, d: int, h: int, w: int) -> bool:
    return 0 <= d < images.shape[2] and 0 <= h < images.shape[3] and 0 <= w < images.shape[4]


@cuda.jit
def convolve(x: Array, weight: Array, y: Array, window: Window) -> None:
    _, filters, channels, depth, height, width = weight.shape
    for item in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        n, k, o, p, q = unravel(item, y.shape)
        group, f = divmod(k, filters)
        total = lost = 0.0
        for t in range(depth):
            for r in range(height):
                for s in range(width):
                    d, h, w = input_at(window, 0, o, t), input_at(window, 1, p, r), input_at(window, 2, q, s)
                    if contains(x, d, h, w):
                        for c in range(channels):
                            term = x[n, group * channels + c, d, h, w] * weight[group, f, c, t, r, s]
                            total, lost = add(total, lost, term)
        y[n, k, o, p, q] = total


@cuda.jit
def input_gradient(dy: Array, weight: Array, dx: Array, window: Window) -> None:
    _, filters, channels, depth, height, width = weight.shape
    for item in range(cuda.grid(1), dx.size, cuda.gridsize(1)):
        n, channel, d, h, w = unravel(item, dx.shape)
        group, c = divmod(channel, channels)
        total = lost = 0.0
        for t in range(depth):
            for r in range(height):
                for s in range(width):
                    o, p, q = output_at(window, 0, d, t), output_at(window, 1, h, r), output_at(window, 2, w, s)
                    if contains(dy, o, p, q):
                        for f in range(filters):
                            term = dy[n, group * filters + f, o, p, q] * weight[group, f, c, t, r, s]
                            total, lost = add(total, lost, term)
        dx[n, channel, d, h, w] = total


@cuda.jit
def weight_gradient(dy: Array, x: Array, parts: Array, window: Window) -> None:
    """There are few weights and many pixels, so the pixels are dealt out among `parts`, whose sum is the gradient."""
    count, groups, filters, channels, depth, height, width = parts.shape
    pixels = (dy.shape[0], 1, dy.shape[2], dy.shape[3], dy.shape[4])
    for item in range(cuda.grid(1), parts.size, cuda.gridsize(1)):
        element, part = divmod(item, count)
        k, c, t, r, s = unravel(element, (groups * filters, channels, depth, height, width))
        group, f = divmod(k, filters)
        total = lost = 0.0
        for pixel in range(part, dy.size // dy.shape[1], count):
            n, _, o, p, q = unravel(pixel, pixels)
            d, h, w = input_at(window, 0, o, t), input_at(window, 1, p, r), input_at(window, 2, q, s)
            if contains(x, d, h, w):
                total, lost = add(total, lost, dy[n, k, o, p, q] * x[n, group * channels + c, d, h, w])
        parts[part, group, f, c, t, r, s] = total
