"""Running totals and extremes as their definitions, in stock `numba.cuda`. The latency of a load bounds them."""

from __future__ import annotations

from numba import cuda

from ...skeletons.plain.kernels import Array


@cuda.jit
def scan(x: Array, y: Array, nothing: float, product: bool) -> None:
    """A thread walks one line. The type of `nothing` is that of the total."""
    outer, size, inner = x.shape
    for line in range(cuda.grid(1), outer * inner, cuda.gridsize(1)):
        i, k = divmod(line, inner)
        total = nothing
        for j in range(size):
            total = total * x[i, j, k] if product else total + x[i, j, k]
            y[i, j, k] = total


@cuda.jit(device=True)
def beats(value: float, other: float, smallest: bool) -> bool:
    return other == other and not (value >= other if smallest else value <= other)


@cuda.jit
def extreme(x: Array, places: Array, y: Array, indices: Array, smallest: bool) -> None:
    """A thread takes every `parts`-th element of a line. `places` says where they came from, if `x` is of parts."""
    outer, parts, inner = y.shape
    for item in range(cuda.grid(1), outer * parts * inner, cuda.gridsize(1)):
        rest, k = divmod(item, inner)
        i, part = divmod(rest, parts)
        best, place = x[i, part, k], -1
        for j in range(part, x.shape[1], parts):
            value, at = x[i, j, k], j if places is None else places[i, j, k]
            if place < 0 or beats(value, best, smallest) or (at < place and not beats(best, value, smallest)):
                best, place = value, at
        y[i, part, k], indices[i, part, k] = best, place
