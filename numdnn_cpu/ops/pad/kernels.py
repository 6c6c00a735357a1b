"""Padding and its gradient. An item is a block of the target's rows, and memory bounds the speed."""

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


def pad(shape: Shape, dtype: str) -> Kernel:
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def copy(source: Pointer, target: Pointer, count: int) -> None:
        for c in range(0, count, columns):
            store(target + c, load(T, source + c, count - c), count - c)

    @njit
    def fill(target: Pointer, value: float, count: int) -> None:
        for c in range(0, count, columns):
            store(target + c, full(T, value), count - c)

    @njit
    def pad_row(source: Pointer, target: Pointer, g: Frame) -> None:
        axis, inner = g.width, g.inner
        copy(source, target + axis.before * inner, axis.size * inner)
        for number in range(axis.before + axis.after):
            w = _margin(axis, number)
            k = _source(axis, w)
            if not 0 <= k < axis.size:
                fill(target + w * inner, g.value, inner)
            elif inner == 1:
                target[w] = source[k]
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
                fill(target, g.value, length * g.inner)
            place = _following(place, depth, height)

    return kernel


def pad_backward(shape: Shape, dtype: str) -> Kernel:
    """The copies of a row are summed in a private line, whose margins are then added to what they show."""
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def add(source: Pointer, target: Pointer, count: int, first: bool) -> None:
        for c in range(0, count, columns):
            values = load(T, source + c, count - c)
            store(target + c, values if first else values + load(T, target + c, count - c), count - c)

    @njit
    def fold(line: Pointer, axis: Border, inner: int) -> None:
        for number in range(axis.before + axis.after):
            w = _margin(axis, number)
            k = _source(axis, w)
            if 0 <= k < axis.size and inner == 1:
                line[axis.before + k] += line[w]
            elif 0 <= k < axis.size:
                add(line + w * inner, line + (axis.before + k) * inner, inner, False)

    @njit
    def kernel(item: int, g: Frame, dy: Pointer, dx: Pointer, line: Pointer) -> None:
        (top, bottom), length, kept = block_of(g.rows, item), _span(g.width) * g.inner, g.width.size * g.inner
        place = row_at(top, g.depth.size, g.height.size)
        for row in range(top, bottom):
            outer, d, h = place
            deep, high = _copies(g.depth, d), _copies(g.height, h)
            for i in range(deep[0], deep[1]):
                for j in range(high[0], high[1]):
                    source = (outer * _span(g.depth) + _copy(g.depth, d, i)) * _span(g.height) + _copy(g.height, h, j)
                    add(dy + source * length, line, length, i == deep[0] and j == high[0])
            fold(line, g.width, g.inner)
            add(line + g.width.before * g.inner, dx + row * kept, kept, True)
            place = _following(place, g.depth.size, g.height.size)

    return kernel
