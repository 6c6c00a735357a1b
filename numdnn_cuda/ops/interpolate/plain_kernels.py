"""Interpolation and its gradient as their definitions, in stock `numba.cuda`: any shape, strides and mode.

A thread makes one output from the inputs round it. In the gradient it makes one input from the outputs that read
it, so nothing is added atomically. The divisions that find them bound the speed.
"""

from __future__ import annotations

import numpy as np
from numba import cuda

from numdnn.backend.problems.interpolate import Ruler

from ...skeletons.plain.kernels import Array, add, unravel

Rulers = tuple[Ruler, ...]  # Depth, height and width.


@cuda.jit(device=True)
def place_of(ruler: Ruler, output: int) -> tuple[int, int]:
    """The input at or before an output, and how far beyond that the output lies, in `ruler.unit`."""
    if ruler.unit == 0:
        place = np.float32(output) * (np.float32(ruler.inputs) / np.float32(ruler.outputs))
        return min(int(place), ruler.inputs - 1), 0
    return divmod(min(max(output * ruler.step + ruler.start, 0), (ruler.inputs - 1) * ruler.unit), ruler.unit)


@cuda.jit(device=True)
def share_of(ruler: Ruler, output: int, position: int) -> float:
    """The weight that an output gives to one of its inputs."""
    if not ruler.blends:
        return 1.0
    low, beyond = place_of(ruler, output)
    return (ruler.unit - beyond if position == low else beyond) / ruler.unit


@cuda.jit(device=True)
def inputs_of(ruler: Ruler, output: int) -> range:
    low, _ = place_of(ruler, output)
    return range(low, min(low + 1 + ruler.blends, ruler.inputs))


@cuda.jit(device=True)
def first_from(ruler: Ruler, position: int) -> int:
    """The first output that lies at or beyond an input, by bisection."""
    begin, end = 0, ruler.outputs
    while begin < end:
        middle = (begin + end) // 2
        if place_of(ruler, middle)[0] < position:
            begin = middle + 1
        else:
            end = middle
    return begin


@cuda.jit(device=True)
def outputs_of(ruler: Ruler, position: int) -> range:
    return range(first_from(ruler, position - ruler.blends), first_from(ruler, position + 1))


@cuda.jit
def resample(x: Array, y: Array, rulers: Rulers) -> None:
    deep, high, wide = rulers
    for item in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        n, c, o, p, q = unravel(item, y.shape)
        total = 0.0
        for d in inputs_of(deep, o):
            for h in inputs_of(high, p):
                for w in inputs_of(wide, q):
                    total += x[n, c, d, h, w] * (share_of(deep, o, d) * share_of(high, p, h) * share_of(wide, q, w))
        y[n, c, o, p, q] = total


@cuda.jit
def resample_backward(dy: Array, dx: Array, rulers: Rulers) -> None:
    deep, high, wide = rulers
    for item in range(cuda.grid(1), dx.size, cuda.gridsize(1)):
        n, c, d, h, w = unravel(item, dx.shape)
        planes, rows, columns = outputs_of(deep, d), outputs_of(high, h), outputs_of(wide, w)
        total = lost = 0.0
        for o in planes:
            for p in rows:
                for q in columns:
                    share = share_of(deep, o, d) * share_of(high, p, h) * share_of(wide, q, w)
                    total, lost = add(total, lost, dy[n, c, o, p, q] * share)
        dx[n, c, d, h, w] = total
