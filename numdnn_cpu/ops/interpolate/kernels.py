"""Interpolation and its gradient. Both gather, from tables that a small kernel first makes for each axis.

An item is a block of the target's rows. The source rows that one needs are blended into a private line, which is
then resampled along the width. Vectors run along the channels, or if those are few, across several transposed lines.
"""

from typing import Any

from numba import njit

from numdnn.backend.problems.interpolate import Ruler

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    full,
    load,
    local,
    prefetch,
    prefetch_to_write,
    store,
    strided,
    transpose,
)
from ...skeletons.geometry import FETCH_AHEAD
from ...skeletons.indexing import Row, block_of, row_at
from ...variants import Shape
from .geometry import Grids, Tabulated

Tables = tuple[Pointer, Pointer, Pointer]

_reach, _weigh = njit(Ruler.reach), njit(Ruler.weigh)


def tabulate() -> Kernel:
    """An item is an axis.

    `spans` gets where each target's sources begin and end. Output `o` weighs input `i` by `weights[origins[o] + i]`.
    """

    @njit
    def kernel(item: int, g: Grids, tables: Tables) -> None:
        axis = g.depth if item == 0 else g.height if item == 1 else g.width
        ruler, spans, origins, weights = axis.ruler, tables[0] + 2 * axis.at, tables[1] + axis.at, tables[2]
        begun = ended = 0  # How many inputs have had their first reader, and their last.
        for output in range(ruler.outputs + 1):
            low = high = ruler.inputs
            if output < ruler.outputs:
                reach, row = _reach(ruler, output), axis.first_weight + output * axis.taps
                low, high, origins[output] = reach[0], reach[1], row - reach[0]
                _weigh(ruler, reach, weights + row)
                if not g.backward:
                    spans[2 * output], spans[2 * output + 1] = low, high
            while g.backward and begun < high:
                spans[2 * begun], begun = output, begun + 1
            while g.backward and ended < low:
                spans[2 * ended + 1], ended = output, ended + 1

    return kernel


@njit
def _sources_of(axis: Tabulated, target: int, tables: Tables) -> tuple[int, int]:
    return tables[0][2 * (axis.at + target)], tables[0][2 * (axis.at + target) + 1]


def pick(shape: Shape, dtype: str, backward: bool) -> Kernel:
    """For "nearest", with vectors along the channels. No two targets share any work, so it needs no private line."""
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def summed(first: Pointer, g: Grids, counts: Row, count: int) -> Values:
        if not backward:
            return load(T, first, count)
        sums = full(T, 0.0)
        for i in range(counts[0]):
            for j in range(counts[1]):
                for k in range(counts[2]):
                    sums += load(T, first + ((i * g.height.sources + j) * g.width.sources + k) * g.inner, count)
        return sums

    @njit
    def kernel(item: int, g: Grids, source: Pointer, target: Pointer, tables: Tables) -> None:
        (top, bottom), inner, whole = block_of(g.rows, item), g.inner, g.inner - g.inner % columns
        for row in range(top, bottom):
            outer, d, h = row_at(row, g.depth.targets, g.height.targets)
            deep, high = _sources_of(g.depth, d, tables), _sources_of(g.height, h, tables)
            start = ((outer * g.depth.sources + deep[0]) * g.height.sources + high[0]) * g.width.sources
            for w in range(g.width.targets):
                broad, pixel = _sources_of(g.width, w, tables), target + (row * g.width.targets + w) * inner
                first = source + (start + broad[0]) * inner
                counts = deep[1] - deep[0], high[1] - high[0], broad[1] - broad[0]
                for c in range(0, whole, columns):
                    store(pixel + c, summed(first + c, g, counts, columns))
                if whole < inner:
                    store(pixel + whole, summed(first + whole, g, counts, inner - whole), inner - whole)

    return kernel


def resample(shape: Shape, dtype: str, backward: bool, turns: bool) -> Kernel:
    T, columns, lanes = Tile(*shape, dtype), shape.columns, shape.lanes
    Column, Square = Tile(1, 1, lanes, dtype), Tile(lanes, 1, lanes, dtype)

    @njit
    def weight(axis: Tabulated, target: int, source: int, tables: Tables) -> float:
        output, position = (source, target) if backward else (target, source)
        return tables[2][tables[1][axis.at + output] + position]

    @njit
    def blended(source: Pointer, g: Grids, row: Row, tables: Tables, count: int) -> Values:
        (outer, d, h), sums, length = row, full(T, 0.0), g.width.sources * g.inner
        deep, high = _sources_of(g.depth, d, tables), _sources_of(g.height, h, tables)
        for i in range(deep[0], deep[1]):
            for j in range(high[0], high[1]):
                start = source + ((outer * g.depth.sources + i) * g.height.sources + j) * length
                prefetch(start + FETCH_AHEAD, T)
                sums += load(T, start, count) * (weight(g.depth, d, i, tables) * weight(g.height, h, j, tables))
        return sums

    @njit
    def blend(source: Pointer, line: Pointer, g: Grids, number: int, tables: Tables) -> None:
        row, length = row_at(number, g.depth.targets, g.height.targets), g.width.sources * g.inner
        whole = length - length % columns  # Masks are slow, so only the tail has one.
        for c in range(0, whole, columns):
            store(line + c, blended(source + c, g, row, tables, columns))
        if whole < length:
            store(line + whole, blended(source + whole, g, row, tables, length - whole))

    @njit
    def along_width(kind: Any, line: Pointer, step: int, axis: Tabulated, w: int, tables: Tables) -> Values:
        (begin, end), sums = _sources_of(axis, w, tables), full(kind, 0.0)
        for k in range(begin, end):
            sums += load(kind, line + k * step) * weight(axis, w, k, tables)
        return sums

    @njit
    def along_channels(item: int, g: Grids, source: Pointer, target: Pointer, tables: Tables, line: Pointer) -> None:
        (top, bottom), inner, whole = block_of(g.rows, item), g.inner, g.inner - g.inner % columns
        store(line + g.width.sources * inner, full(T, 0.0))  # The last pixel's vectors reach it.
        for row in range(top, bottom):
            blend(source, line, g, row, tables)
            for w in range(g.width.targets):
                pixel = target + (row * g.width.targets + w) * inner
                for c in range(0, whole, columns):
                    prefetch_to_write(pixel + (c + FETCH_AHEAD), T)
                    store(pixel + c, along_width(T, line + c, inner, g.width, w, tables))
                if whole < inner:
                    store(pixel + whole, along_width(T, line + whole, inner, g.width, w, tables), inner - whole)

    @njit
    def across_rows(item: int, g: Grids, source: Pointer, target: Pointer, tables: Tables, lines: Pointer) -> None:
        (top, bottom), length, square = block_of(g.rows, item), g.width.targets * g.inner, local(Square)
        turned = lines + lanes * g.pitch
        for first in range(top, bottom, lanes):
            count, w, channel = min(bottom - first, lanes), 0, 0
            for r in range(count):
                blend(source, lines + r * g.pitch, g, first + r, tables)
            for c in range(0, g.width.sources * g.inner, lanes):
                values = transpose(load(Square, strided(Square, lines + c, g.pitch, count)))
                store(strided(Square, turned + c * lanes, lanes), values)
            for c in range(0, length, lanes):
                for k in range(min(length - c, lanes)):
                    sums = along_width(Column, turned + channel * lanes, g.inner * lanes, g.width, w, tables)
                    store(square + k * lanes, sums)
                    w, channel = (w + 1, 0) if channel + 1 == g.inner else (w, channel + 1)
                values = transpose(load(Square, strided(Square, square, lanes, length - c)))
                rows = strided(Square, target + (first * length + c), length, count)
                store(rows, values) if c + lanes <= length else store(rows, values, length - c)

    return across_rows if turns else along_channels
