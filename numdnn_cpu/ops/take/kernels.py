"""Gathering by indices, and its gradient. An item is a block of the result's lines and columns. Memory bounds both.

A tile of several columns needs them adjacent.
"""

from numba import njit

from ...language import Kernel, Pointer, Tile, full, load, store
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import Gathering, Lookup


@njit
def index_at(indices: Pointer, j: int, lookup: Lookup) -> int:
    """Counted from the start. The core has checked it, but another thread may have changed it since."""
    index = indices[j * lookup.step]
    return min(max(index + lookup.size if index < 0 else index, 0), lookup.size - 1)


def gather(shape: Shape, dtype: str) -> Kernel:
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def kernel(item: int, g: Gathering, x: Pointer, indices: Pointer, y: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        outer, first, end = peel(rest, g.lines)
        for j in range(first, end):
            source = x + (outer * g.source.outer + index_at(indices, j, g.lookup) * g.source.line)
            target = y + (outer * g.target.outer + j * g.target.line)
            for k in range(left, right, columns):
                store(target + k * g.target.inner, load(T, source + k * g.source.inner, right - k), right - k)

    return kernel


def chain() -> Kernel:
    """Link the places that have the same index, in rising order. `heads` has each index's first, or else -1."""

    @njit
    def kernel(item: int, lookup: Lookup, indices: Pointer, heads: Pointer, links: Pointer) -> None:
        for index in range(lookup.size):
            heads[index] = -1
        for j in range(lookup.places - 1, -1, -1):
            index = index_at(indices, j, lookup)
            if index != lookup.frozen:
                links[j] = heads[index]
                heads[index] = j

    return kernel


def add_up(shape: Shape, dtype: str) -> Kernel:
    """Each line of `dx` is the sum along its chain, which may be long and so is kept in float64."""
    T, WIDE, columns = Tile(*shape, dtype), Tile(*shape, "float64"), shape.columns

    @njit
    def kernel(item: int, g: Gathering, dy: Pointer, heads: Pointer, links: Pointer, dx: Pointer) -> None:
        rest, left, right = peel(item, g.columns)
        outer, first, end = peel(rest, g.lines)
        for index in range(first, end):
            source, target = dy + outer * g.source.outer, dx + (outer * g.target.outer + index * g.target.line)
            for k in range(left, right, columns):
                j, place = heads[index], target + k * g.target.inner
                if j >= 0:
                    sums = load(WIDE, place, right - k) if g.accumulate else full(WIDE, 0.0)
                    while j >= 0:
                        sums += load(WIDE, source + (j * g.source.line + k * g.source.inner), right - k)
                        j = links[j]
                    store(place, sums, right - k)
                elif not g.accumulate:
                    store(place, full(T, 0.0), right - k)

    return kernel
