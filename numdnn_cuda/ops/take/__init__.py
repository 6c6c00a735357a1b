"""Gathering by indices, and its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from numdnn.backend import FLOATS, Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.take import Take, TakeBackward

from ...arguments import MAX_COUNT, Divisor, Long, check_counts
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.sweep.geometry import width_for
from ...skeletons.vectors import as_bits, lanes_along
from ...target import WARP
from .geometry import RUN, Lines, Lookup, Spread

_THREADS = 256
_MERGED_BITS = 5  # A merge takes a run for each lane.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    if isinstance(problem, Take):
        yield Candidate("take/gather", partial(_gather, problem))
    elif isinstance(problem, TakeBackward):
        yield Candidate("take/sorted", partial(_add_up, problem))


def _lookup(problem: Take | TakeBackward, frozen: int = -1) -> Lookup:
    indices, (lowest, highest) = problem.indices, problem.ranges()["indices"]
    return Lookup(indices, Long(indices.strides[0]), indices.size, highest + 1, lowest, frozen)


def _lines(tensor: Tensor) -> Lines:
    return Lines(tensor, *map(Long, tensor.strides))


def _spread(target: Tensor, lanes: int) -> tuple[int, Spread]:
    """The blocks that write it, and their geometry."""
    outer, lines, inner = target.shape
    check_counts(inner)
    width = width_for(inner // lanes, _THREADS)
    across = ceil_div(inner // lanes, width)
    g = Spread(inner // lanes, width.bit_length() - 1, Divisor.of(across), Divisor.of(lines), outer * lines)
    return across * ceil_div(g.height, _THREADS // width), g


def _in_pieces(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Cut along the outer axis, so that each has few enough lines to count in 32 bits."""
    outer, most = tensors[0].shape[0], max(MAX_COUNT // max(tensor.shape[1] for tensor in tensors), 1)
    for first in range(0, outer, most):
        yield [tensor.slice(0, first, min(most, outer - first)) for tensor in tensors]


def _gather(problem: Take, plan: Planner) -> None:
    is_float = problem.x.dtype in FLOATS
    for x, y in _in_pieces(*(t if is_float else as_bits(t) for t in (problem.x, problem.y))):
        lanes = lanes_along(2, x, y)
        blocks, g = _spread(y, lanes)
        kernel = Kernel("take.gather", (x.dtype, lanes, is_float), _THREADS)
        launch(plan, kernel, blocks, _lines(x), _lookup(problem), _lines(y), g)


def _sorted_keys(plan: Planner, lookup: Lookup) -> Tensor:
    keys, merged = (plan.scratch((lookup.places,), "int64") for _ in range(2))
    kernel = Kernel("take.merge", (_THREADS // WARP,), _THREADS)
    for shift in range(0, max((lookup.places - 1).bit_length(), 1), _MERGED_BITS):
        launch(plan, kernel, ceil_div(lookup.places, _THREADS // WARP), lookup, keys, shift, merged)
        keys, merged = merged, keys
    return keys


def _add_up(problem: TakeBackward, plan: Planner) -> None:
    lookup, dtype = _lookup(problem, problem.frozen), problem.dx.dtype
    keys, starts = _sorted_keys(plan, lookup), plan.scratch((lookup.size + 1,), "int32")
    launch(plan, Kernel("take.find_starts", (), _THREADS), ceil_div(starts.size, _THREADS), lookup, keys, starts)
    for dy, dx in _in_pieces(problem.dy, problem.dx):
        lanes = lanes_along(2, dy, dx)
        runs = plan.scratch((dx.shape[0], lookup.places // RUN, dx.shape[2]), accumulator_dtype(dtype))
        if runs.size:
            blocks, g = _spread(runs, lanes)
            launch(plan, Kernel("take.add_runs", (dtype, lanes), _THREADS), blocks, _lines(dy), keys, _lines(runs), g)
        (blocks, g), kernel = _spread(dx, lanes), Kernel("take.add_up", (dtype, lanes), _THREADS)
        launch(plan, kernel, blocks, _lines(dy), keys, starts, _lines(runs), _lines(dx), g, problem.accumulate)
