"""Interpolation and its gradient. Both gather, so nothing is added atomically. Memory bounds the speed.

A small kernel first tabulates each axis. Then a thread makes one vector of one pixel in each of
`repeats` images or planes, which share the pixel's taps.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int32, int64

from ...language import Pointer, Vector, convert, fill, join, load, registers, scalar, store, unroll, vector, zeros
from .geometry import Axis, Grids

Axes = tuple[Axis, Axis, Axis]

_Index = vector("int32")


@cuda.jit(device=True)
def _place(axis: Axis, output: int) -> tuple[int, int]:
    """The input at or before an output, and how far beyond that the output is, in `axis.unit`."""
    if axis.unit == 0:
        return min(int32(convert("float32", output) * axis.ratio), axis.inputs - 1), int64(0)
    ticks = min(max(output * axis.step + axis.start, 0), (axis.inputs - 1) * axis.unit)
    return int32(ticks // axis.unit), ticks % axis.unit * axis.blends


def tabulate(wide: str, threads: int) -> Callable[..., None]:
    """A thread fills one position of each table of each axis."""
    One = vector(wide)

    @cuda.jit(device=True)
    def fill_in(axis: Axis, position: int) -> None:
        if position < axis.outputs:
            (low, rest), unit = _place(axis, position), max(axis.unit, 1)
            store(axis.lows + position, fill(_Index, low))
            store(axis.weights + int64(position) * 2, join(fill(One, unit - rest), fill(One, rest)) / unit)
        if bool(axis.firsts) & (position <= axis.inputs):
            begin, end = 0, axis.outputs
            while begin < end:
                middle = begin + ((end - begin) >> 1)
                if _place(axis, middle)[0] < position:
                    begin = middle + 1
                else:
                    end = middle
            store(axis.firsts + position, fill(_Index, begin))

    @cuda.jit
    def kernel(axes: Axes) -> None:
        position = cuda.blockIdx.x * threads + cuda.threadIdx.x
        fill_in(axes[0], position)
        fill_in(axes[1], position)
        fill_in(axes[2], position)

    return kernel


@cuda.jit(device=True)
def _entry(table: Pointer, position: int) -> int:
    return scalar(load(_Index, table + position))


@cuda.jit(device=True)
def _inputs_of(axis: Axis, output: int) -> tuple[int, int, int]:
    low = _entry(axis.lows, output)
    return low, min(low + 1 + axis.blends, axis.inputs), low


@cuda.jit(device=True)
def _outputs_of(axis: Axis, position: int) -> tuple[int, int, int]:
    """The range of the outputs that read an input, and where those begin for which it is the first tap."""
    firsts = axis.firsts
    return _entry(firsts, max(position - axis.blends, 0)), _entry(firsts, position + 1), _entry(firsts, position)


def resample(wide: str, lanes: int, repeats: int, threads: int, backward: bool) -> Callable[..., None]:
    V, One, sources_of = vector(wide, lanes), vector(wide), _outputs_of if backward else _inputs_of
    Sums = registers(V, repeats)

    @cuda.jit(device=True)
    def weight(axis: Axis, target: int, source: int, split: int) -> Vector:
        if backward:
            return load(One, axis.weights + (int64(source) * 2 + (1 if source < split else 0)))
        return load(One, axis.weights + (int64(target) * 2 + (source - split)))

    @cuda.jit
    def kernel(source: Pointer, target: Pointer, axes: Axes, g: Grids) -> None:
        item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        if item >= g.items:
            return
        pixel, column = divmod(item, g.vectors)
        row, w = divmod(pixel, g.target[2])
        plane, h = divmod(row, g.target[1])
        batch, d = divmod(plane, g.target[0])
        deep, high, broad = sources_of(axes[0], d), sources_of(axes[1], h), sources_of(axes[2], w)
        outer, inner, sums, held = int64(batch) * repeats, g.vectors.value * lanes, zeros(Sums), zeros(Sums)
        origin, present = source + (outer * g.source_step + column * lanes), int32(min(g.outer - outer, repeats))
        for i in range(deep[0], deep[1]):
            for j in range(high[0], high[1]):
                line = origin + (int64(i) * g.source[1] + j) * g.source[2] * inner
                share = weight(axes[0], d, i, deep[2]) * weight(axes[1], h, j, high[2])
                for k in range(broad[0], broad[1]):
                    for r in unroll(repeats):
                        held[r] = load(V, line + (int64(k) * inner + r * g.source_step), r < present)
                    factor = share * weight(axes[2], w, k, broad[2])
                    for r in unroll(repeats):
                        sums[r] += held[r] * factor
        start = target + (int64(item) * lanes + (outer - batch) * g.target_step)
        for r in unroll(repeats):
            store(start + r * g.target_step, sums[r], r < present)

    return kernel
