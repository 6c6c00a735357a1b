"""Interpolation and its gradient. Both gather, from tables that a small kernel first makes for each axis.

An item is a block of the target's rows. The source rows that one needs are blended into a private
line, which is then resampled along the width. Memory bounds the speed, or with the channels first
the scalar loop along the width.
"""

from typing import Any

import numpy as np
from numba import njit

from ...language import Kernel, Pointer, Tile, full, load, store
from ...skeletons.indexing import block_of, row_at
from ...variants import Shape
from .geometry import Grids, Tabulated


@njit
def _place(axis: Tabulated, output: int) -> tuple[Any, int]:
    """The input at or before an output, and how far beyond that the output is, in the ruler's units."""
    ruler = axis.ruler
    if ruler.unit == 0:
        ratio = np.float32(ruler.inputs) / np.float32(ruler.outputs)
        return min(np.int64(np.float32(output) * ratio), ruler.inputs - 1), 0
    low, rest = divmod(min(max(output * ruler.step + ruler.start, 0), (ruler.inputs - 1) * ruler.unit), ruler.unit)
    return low, rest if ruler.blends else 0


def tabulate() -> Kernel:
    """An item is an axis.

    `lows` gets each output's first input, and `weights` its two weights. `firsts` gets, for each input
    and one past the last, the first output whose low is not before it.
    """

    @njit
    def kernel(item: int, g: Grids, lows: Pointer, weights: Pointer, firsts: Pointer) -> None:
        axis, position = g.depth if item == 0 else g.height if item == 1 else g.width, 0
        unit = max(axis.ruler.unit, 1)
        for output in range(axis.ruler.outputs):
            (low, rest), at = _place(axis, output), axis.at + output
            lows[at], weights[2 * at], weights[2 * at + 1] = low, (unit - rest) / unit, rest / unit
            while position <= low:
                firsts[axis.at + position], position = output, position + 1
        for unread in range(position, axis.ruler.inputs + 1):
            firsts[axis.at + unread] = axis.ruler.outputs

    return kernel


def resample(shape: Shape, dtype: str, backward: bool) -> Kernel:
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def sources_of(axis: Tabulated, target: int, table: Pointer) -> tuple[int, int, int]:
        """Their range, and the first for which the input is the output's first tap."""
        split, blends = table[axis.at + target], 1 if axis.ruler.blends else 0
        if backward:
            return table[axis.at + max(target - blends, 0)], table[axis.at + target + 1], split
        return split, min(split + 1 + blends, axis.ruler.inputs), split

    @njit
    def weight(axis: Tabulated, target: int, source: int, split: int, weights: Pointer) -> float:
        if backward:
            return weights[2 * (axis.at + source) + (1 if source < split else 0)]
        return weights[2 * (axis.at + target) + source - split]

    @njit
    def along_width(line: Pointer, row: Pointer, g: Grids, table: Pointer, weights: Pointer) -> None:
        axis, inner = g.width, g.inner
        for w in range(axis.targets):
            begin, end, split = sources_of(axis, w, table)
            if inner == 1:
                value = 0.0
                for k in range(begin, end):
                    value += line[k] * weight(axis, w, k, split, weights)
                row[w] = value
                continue
            for c in range(0, inner, columns):
                sums = full(T, 0.0)
                for k in range(begin, end):
                    sums += load(T, line + (k * inner + c), inner - c) * weight(axis, w, k, split, weights)
                store(row + (w * inner + c), sums, inner - c)

    @njit
    def kernel(
        item: int, g: Grids, source: Pointer, target: Pointer, table: Pointer, weights: Pointer, line: Pointer
    ) -> None:
        (top, bottom), length = block_of(g.rows, item), g.width.sources * g.inner
        for row in range(top, bottom):
            outer, d, h = row_at(row, g.depth.targets, g.height.targets)
            deep, high = sources_of(g.depth, d, table), sources_of(g.height, h, table)
            for c in range(0, length, columns):
                store(line + c, full(T, 0.0), length - c)
            for i in range(deep[0], deep[1]):
                for j in range(high[0], high[1]):
                    share = weight(g.depth, d, i, deep[2], weights) * weight(g.height, h, j, high[2], weights)
                    start = source + ((outer * g.depth.sources + i) * g.height.sources + j) * length
                    for c in range(0, length, columns):
                        count = length - c
                        store(line + c, load(T, line + c, count) + load(T, start + c, count) * share, count)
            along_width(line, target + row * g.width.targets * g.inner, g, table, weights)

    return kernel
