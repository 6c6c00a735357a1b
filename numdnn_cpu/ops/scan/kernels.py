"""Running totals and extremes. An item is a block of lines. Each step waits for the last, which bounds the speed."""

from numba import njit

from ...language import Kernel, Pointer, Tile, column_bits, load, strided
from ...skeletons.indexing import peel
from .geometry import Scans, Spacing

_VECTORS = 2


@njit
def start_of(line: int, g: Scans, steps: Spacing) -> int:
    return line // g.inner * steps.outer + line % g.inner * steps.inner


def scan(product: bool, is_real: bool) -> Kernel:
    nothing = float(product) if is_real else int(product)

    @njit
    def kernel(item: int, g: Scans, x: Pointer, y: Pointer) -> None:
        _, first, end = peel(item, g.lines)
        for line in range(first, end):
            source, target, total = x + start_of(line, g, g.x), y + start_of(line, g, g.y), nothing
            for j in range(g.size):
                total = total * source[j * g.x.along] if product else total + source[j * g.x.along]
                target[j * g.y.along] = total

    return kernel


def extreme(smallest: bool, lanes: int, dtype: str) -> Kernel:
    """Few runs of a long line hold a new extreme. Where its elements are adjacent, vectors pass over the others."""
    T, run = Tile(_VECTORS, 1, lanes, dtype), _VECTORS * lanes

    @njit
    def kernel(item: int, g: Scans, x: Pointer, y: Pointer, indices: Pointer) -> None:
        _, first, end = peel(item, g.lines)
        for line in range(first, end):
            source = x + start_of(line, g, g.x)
            best, place = source[0], 0
            for start in range(0, g.size, run):
                if g.x.along == 1 and start + run <= g.size:
                    values = load(T, strided(T, source + start, lanes))
                    if not column_bits((values < best if smallest else values > best) | (values != values)):
                        continue
                for j in range(start, min(start + run, g.size)):
                    value = source[j * g.x.along]
                    if not (value >= best if smallest else value <= best) and best == best:  # The first NaN stays.
                        best, place = value, j
            y[start_of(line, g, g.y)], indices[start_of(line, g, g.indices)] = best, place

    return kernel
