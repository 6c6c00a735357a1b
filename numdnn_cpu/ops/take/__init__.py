"""Gathering by indices, and its gradient."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.take import Take, TakeBackward

from ...device import CpuDevice
from ...launch import Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, cut
from ...variants import Shape
from ..elementwise.maps import as_bytes
from .geometry import Gathering, Lines, Lookup

_VECTORS = 2


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Take):
        yield Candidate("take/gather", partial(_gather, problem))
    elif isinstance(problem, TakeBackward):
        yield Candidate("take/chains", partial(_add_up, problem))


def _cut_up(
    plan: Planner, lookup: Lookup, source: Tensor, target: Tensor, dtype: str, accumulate: bool = False
) -> tuple[Shape, Gathering, int]:
    """The tile, the geometry and the items."""
    outer, height, width = target.shape
    is_adjacent = source.strides[2] == target.strides[2] == 1
    shape = variant_of(plan).shape(1, _VECTORS, dtype) if is_adjacent else Shape(1, 1, 1)
    crowding = max(lookup.places // height, 1)  # The terms of an average sum.
    columns = cut(width, ITEM_ELEMENTS // crowding, shape.columns)
    lines = cut(height, ITEM_ELEMENTS // (columns.block * crowding))
    g = Gathering(lookup, Lines(*source.strides), Lines(*target.strides), lines, columns, accumulate)
    return shape, g, outer * lines.blocks * columns.blocks


def _gather(problem: Take, plan: Planner) -> None:
    x, indices, y = as_bytes(problem.x), problem.indices, as_bytes(problem.y)
    shape, g, items = _cut_up(plan, Lookup(indices.size, indices.strides[0], x.shape[1], -1), x, y, x.dtype)
    launch(plan, "take.gather", (shape, x.dtype), Work(items, problem.bytes_moved), g, [x, indices, y])


def _add_up(problem: TakeBackward, plan: Planner) -> None:
    dy, indices, dx, dtype = problem.dy, problem.indices, problem.dx, accumulator_dtype(problem.dx.dtype)
    lookup = Lookup(indices.size, indices.strides[0], dx.shape[1], problem.frozen)
    chains = [plan.scratch((count,), "int64") for count in (lookup.size, lookup.places)]
    launch(plan, "take.chain", (), Work(1, indices.nbytes), lookup, [indices, *chains])
    shape, g, items = _cut_up(plan, lookup, dy, dx, dtype, problem.accumulate)
    launch(plan, "take.add_up", (shape, dtype), Work(items, problem.bytes_moved), g, [dy, *chains, dx])
