"""Interpolation and its gradient as their definitions, in stock `numba.cuda`: any shape, strides and mode.

One kernel tabulates each axis. Then a thread makes one output from the inputs round it. In the gradient it makes one
input from the outputs that read it, so nothing is added atomically.
"""

from __future__ import annotations

from numba import cuda

from numdnn.backend.problems.interpolate import Ruler

from ...skeletons.plain.kernels import Array, add, unravel
from .geometry import Table

Tables = tuple[Table, ...]  # Depth, height and width.

reach_of, weigh = cuda.jit(device=True)(Ruler.reach), cuda.jit(device=True)(Ruler.weigh)


@cuda.jit(device=True)
def first_output(ruler: Ruler, position: int, by_end: bool) -> int:
    """The first whose inputs begin, or end, beyond a position, by bisection."""
    begin, end = 0, ruler.outputs
    while begin < end:
        middle = (begin + end) // 2
        reach = reach_of(ruler, middle)
        if (reach[1] if by_end else reach[0]) > position:
            end = middle
        else:
            begin = middle + 1
    return begin


@cuda.jit(device=True)
def fill_in(table: Table, backward: bool) -> None:
    ruler, spans, lows, weights = table
    for output in range(cuda.grid(1), ruler.outputs, cuda.gridsize(1)):
        reach = reach_of(ruler, output)
        weigh(ruler, reach, weights[output])
        lows[output] = reach[0]
        if not backward:
            spans[output, 0], spans[output, 1] = reach[0], reach[1]
    for end in range(cuda.grid(1), 2 * ruler.inputs if backward else 0, cuda.gridsize(1)):
        spans[end // 2, end % 2] = first_output(ruler, end // 2, end % 2 == 0)


@cuda.jit
def tabulate(tables: Tables, backward: bool) -> None:
    fill_in(tables[0], backward)
    fill_in(tables[1], backward)
    fill_in(tables[2], backward)


@cuda.jit(device=True)
def sources_of(table: Table, target: int) -> range:
    return range(table.spans[target, 0], table.spans[target, 1])


@cuda.jit(device=True)
def share_of(table: Table, target: int, source: int, backward: bool) -> float:
    if backward:
        return table.weights[source, target - table.lows[source]]
    return table.weights[target, source - table.lows[target]]


@cuda.jit
def resample(source: Array, target: Array, tables: Tables, backward: bool) -> None:
    deep, high, wide = tables
    for item in range(cuda.grid(1), target.size, cuda.gridsize(1)):
        n, c, o, p, q = unravel(item, target.shape)
        total = lost = 0.0
        for d in sources_of(deep, o):
            for h in sources_of(high, p):
                share = share_of(deep, o, d, backward) * share_of(high, p, h, backward)
                for w in sources_of(wide, q):
                    total, lost = add(total, lost, source[n, c, d, h, w] * (share * share_of(wide, q, w, backward)))
        target[n, c, o, p, q] = total
