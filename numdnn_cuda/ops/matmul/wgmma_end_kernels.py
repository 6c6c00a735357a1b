"""How the tiles of Hopper's product end, where the copy engine does not just store them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int64

from ...language import WARP, Pointer, Vector, load, store, unroll, vector, zeros
from ...language.hopper import WARPGROUP, thread_afresh
from ...language.tuples import added, digits_of, dot, each
from ...skeletons.contraction.fragments import RUN
from ...skeletons.contraction.panel_kernels import Batch
from ...skeletons.contraction.pipeline_kernels import SQUARE
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...skeletons.sweep.kernels import across_warp
from ...skeletons.sweep.kernels import add as plus
from ...tensor_map import PANEL
from ..elementwise.geometry import Ending, Finish
from ..elementwise.sequel_kernels import Spot, ender
from .wgmma_geometry import ADDING_THREADS, BAND, Jobs, Tiling

_AHEAD = 64  # Sums that a thread loads at once.


class Corner(NamedTuple):
    batch: Batch
    row: int
    column: int


@cuda.jit(device=True)
def corner_of(jobs: Jobs, number: int, rows: int, columns: int) -> Corner:
    """Of the tile with that number."""
    place, third, second, first = digits_of(number, jobs.radices)
    top, rest = place // (BAND * jobs.across) * BAND, place % (BAND * jobs.across)
    height = min(jobs.down - top, BAND)
    return Corner((first, second, third), (top + rest % height) * rows, rest // height * columns)


def walker(t: Tiling, how: Finish | None) -> Callable[..., None]:
    """Makes `walk(outgoing, ending, jobs, at)`, for a warpgroup's part of a Chain.

    The products wait in the panels, so a short loop serves, and it has the accumulators' registers for its loads.
    A warp takes a panel, and a thread keeps to its columns. It loads a round ahead.
    """
    if how is None:
        return NotImplemented
    end, lanes, depth, has_sum = ender(how), how.body.lanes, how.body.depth, how.has_sum
    Link, span = vector(how.link, lanes), WARP * lanes // PANEL * depth  # The rows of a round.
    panels, count, across = t.columns // PANEL, t.height * t.columns // SQUARE, PANEL // lanes
    gap, turns, shift, V = WARP // across, tuple(range(depth)), across.bit_length() - 1, vector("float32", lanes)

    @cuda.jit(device=True)
    def locate(k: int, row: int, column: int, jobs: Jobs) -> Spot:
        inside = (row + k * gap < jobs.rows) & (column < jobs.columns)
        return Spot(row + k * gap, min(column, jobs.columns - lanes), inside)

    @cuda.jit(device=True)
    def finish(at: Spot, held: Any, panel: Pointer, column: int, ending: Ending) -> tuple[Vector]:
        line = at.row % PANEL
        return (end.finish(at, load(Link, panel + (line * PANEL + (column ^ line % RUN * RUN))), held, ending),)

    @cuda.jit(device=True)
    def walk(outgoing: Pointer, ending: Ending, jobs: Jobs, at: Corner) -> None:
        thread = thread_afresh() % WARPGROUP
        line, mine = thread % WARP // across, thread % across * lanes
        for panel in range(thread // WARP, count, WARPGROUP // WARP):
            top, column, total = at.row + panel // panels * PANEL, at.column + panel % panels * PANEL + mine, zeros(V)
            coming = each(end.fetch, (each(locate, (turns,), top + line, column, jobs),), ending)
            for first in range(0, PANEL, span):
                spots = each(locate, (turns,), top + first + line, column, jobs)
                further = top + first + span + line if first + span < PANEL else jobs.rows
                held, coming = coming, each(end.fetch, (each(locate, (turns,), further, column, jobs),), ending)
                total += each(added, each(finish, (spots, held), outgoing + panel * SQUARE, mine, ending))[0]
            if has_sum:
                total = across_warp(total, shift, plus)
                leads = (line == 0) & (column < jobs.columns) & (top < jobs.rows)
                store(ending.parts + (int64(top // PANEL) * jobs.columns + column), total, leads)

    return walk


def add(dtype: str, rows: int, columns: int, lanes: int, formula: str, how: Finish | None) -> Callable[..., None]:
    """Sums the parts of the last tiles in a fixed order, and ends them. A thread takes one vector."""
    end, sequel, size = hook(dtype, lanes, lanes, formula, False), ender(how), rows * columns
    V = vector("float32", lanes)
    is_chained, ahead = how is not None, min(_AHEAD // lanes, 16)

    @cuda.jit
    def kernel(
        parts: Pointer, y: Pointer, strides: tuple[int, ...], jobs: Jobs, epilogue: Epilogue, ending: Ending
    ) -> None:
        start, sums = (cuda.blockIdx.x * ADDING_THREADS + cuda.threadIdx.x) * lanes, zeros(V)
        number, first, count = start // size, start % size, jobs.parts.value
        at = corner_of(jobs, jobs.whole + number, rows, columns)
        row, column = at.row + first // columns, at.column + first % columns
        spot = Spot(row, min(column, jobs.columns - lanes), (row < jobs.rows) & (column < jobs.columns))
        for part in range(0, count, ahead):
            for k in unroll(ahead):
                sums += load(V, parts + ((number * count + part + k) * size + first), spot.inside & (part + k < count))
        value = end.affine(sums, end.factors(epilogue, spot.column))
        if is_chained:
            sequel.finish(spot, end.activate(value, epilogue), sequel.fetch(spot, ending), ending)
        else:
            offset = dot((at.batch[0], at.batch[1], at.batch[2], row, column), strides)
            end.finish(y, offset, value, epilogue, spot.inside)

    return kernel
