"""Padding and its gradient. An item is a block of the target's rows, and memory bounds the speed."""

import functools
from typing import Any

from numba import njit

from numdnn.backend.problems.pad import Border

from ...language import Kernel, Pointer, Tile, full, load, store
from ...skeletons.indexing import Row, block_of, row_at
from ...variants import Shape
from .geometry import Frame

_source, _copies, _copy = njit(Border.source), njit(Border.copies), njit(Border.copy)


@njit
def _span(axis: Border) -> int:
    return axis.before + axis.size + axis.after


@njit
def _following(row: Row, depth: int, height: int) -> Row:
    """Rows may be short, and a division for each would then take most of the time."""
    outer, d, h = row
    if h + 1 < height:
        return outer, d, h + 1
    return (outer, d + 1, 0) if d + 1 < depth else (outer + 1, 0, 0)


@njit
def _margin(axis: Border, number: int) -> int:
    """The output that is one of the `before + after` places of padding."""
    return number if number < axis.before else number + axis.size


@functools.cache
def _runs(shape: Shape, dtype: str) -> tuple[Any, Any, Any]:
    """Makes `copy`, `add` and `fill`, for adjacent elements. Masks are slow, so only the tail has one."""
    T, columns = Tile(*shape, dtype), shape.columns

    def along(value: Any) -> Any:
        @njit
        def run(source: Any, target: Pointer, count: int) -> None:
            whole = count - count % columns
            for c in range(0, whole, columns):
                store(target + c, value(source, target, c, columns))
            if whole < count:
                store(target + whole, value(source, target, whole, count - whole), count - whole)

        return run

    return (
        along(njit(lambda source, _, c, count: load(T, source + c, count))),
        along(njit(lambda source, target, c, count: load(T, source + c, count) + load(T, target + c, count))),
        along(njit(lambda number, _, __, ___: full(T, number))),
    )


def pad(shape: Shape, dtype: str) -> Kernel:
    copy, _, fill = _runs(shape, dtype)

    @njit
    def pad_row(source: Pointer, target: Pointer, g: Frame) -> None:
        axis, inner = g.width, g.inner
        copy(source, target + axis.before * inner, axis.size * inner)
        for number in range(axis.before + axis.after):
            w = _margin(axis, number)
            k = _source(axis, w)
            if inner == 1:
                target[w] = source[k] if 0 <= k < axis.size else g.value
            elif not 0 <= k < axis.size:
                fill(g.value, target + w * inner, inner)
            else:
                copy(source + k * inner, target + w * inner, inner)

    @njit
    def kernel(item: int, g: Frame, x: Pointer, y: Pointer) -> None:
        (top, bottom), depth, height, length = block_of(g.rows, item), _span(g.depth), _span(g.height), _span(g.width)
        place = row_at(top, depth, height)
        for row in range(top, bottom):
            i, j, target = _source(g.depth, place[1]), _source(g.height, place[2]), y + row * length * g.inner
            if 0 <= i < g.depth.size and 0 <= j < g.height.size:
                pad_row(x + ((place[0] * g.depth.size + i) * g.height.size + j) * g.width.size * g.inner, target, g)
            else:
                fill(g.value, target, length * g.inner)
            place = _following(place, depth, height)

    return kernel


def pad_backward(shape: Shape, dtype: str) -> Kernel:
    """A row's copies are summed in a private line. Its middle is stored, and then the pixels that margins show."""
    (copy, add, _), T, columns = _runs(shape, dtype), Tile(*shape, dtype), shape.columns

    @njit
    def gather(line: Pointer, target: Pointer, axis: Border, inner: int, w: int) -> None:
        begin, end = _copies(axis, w)
        if inner == 1:
            total = 0.0
            for k in range(begin, end):
                total += line[_copy(axis, w, k)]
            target[w] = total
            return
        for c in range(0, inner, columns):
            sums = full(T, 0.0)
            for k in range(begin, end):
                sums += load(T, line + (_copy(axis, w, k) * inner + c), inner - c)
            store(target + (w * inner + c), sums, inner - c)

    @njit
    def fold(line: Pointer, target: Pointer, axis: Border, inner: int) -> None:
        copy(line + axis.before * inner, target, axis.size * inner)
        done = -1
        for number in range(axis.before + axis.after):
            w = _source(axis, _margin(axis, number))
            if 0 <= w < axis.size and w != done:
                gather(line, target, axis, inner, w)
            done = w

    @njit
    def kernel(item: int, g: Frame, dy: Pointer, dx: Pointer, line: Pointer) -> None:
        (top, bottom), length, kept = block_of(g.rows, item), _span(g.width) * g.inner, g.width.size * g.inner
        place = row_at(top, g.depth.size, g.height.size)
        for row in range(top, bottom):
            outer, d, h = place
            deep, high, first = _copies(g.depth, d), _copies(g.height, h), outer * _span(g.depth)
            own = dy + ((first + g.depth.before + d) * _span(g.height) + g.height.before + h) * length
            if deep[1] - deep[0] == high[1] - high[0] == 1:
                fold(own, dx + row * kept, g.width, g.inner)
            else:
                copy(own, line, length)
                for i in range(deep[0], deep[1]):
                    for j in range(high[0], high[1]):
                        source = (first + _copy(g.depth, d, i)) * _span(g.height) + _copy(g.height, h, j)
                        if i or j:
                            add(dy + source * length, line, length)
                fold(line, dx + row * kept, g.width, g.inner)
            place = _following(place, g.depth.size, g.height.size)

    return kernel
