"""Batched products of halves, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import IDENTITY, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.matmul import Matmul, runs_along, swapped

from ...arguments import MAX_COUNT, Divisor, Long, Null
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.contraction.geometry import Tile
from ...skeletons.contraction.stack_geometry import BATCH_AXES, Stack
from ...skeletons.contraction.stacks import as_stack, into_stack, is_stack
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.sweep.geometry import ceil_div
from ...tensor_map import PANEL
from .wgmma_geometry import ADDED_EACH, ADDING_THREADS, Jobs, Layout

_THREADS = 288  # Two warpgroups, and a warp that copies.
# Microseconds for a step of 64, as the convolution's tiles of these sizes take.
_TILES = {
    Tile(128, 128, _THREADS, 5): 0.37,
    Tile(128, 64, _THREADS, 8): 0.28,
    Tile(64, 64, _THREADS, 12): 0.17,
}
_ADDING, _EACH_PART = 4.0, 0.2  # Estimates, in microseconds, of what a split costs.


class _Schedule(NamedTuple):
    time: float
    jobs: Jobs


def propose(problem: Matmul, gpu: Gpu) -> Proposals:
    if not gpu.target.has_wgmma:
        yield Refusal("duet/wgmma", "needs sm_90a")
    elif problem.a.itemsize != 2:
        yield Refusal("duet/wgmma", "needs float16 or bfloat16")
    elif not problem.flops or max(*problem.a.shape, *problem.b.shape, _tiles(problem, min(_TILES))) > MAX_COUNT:
        yield Refusal("duet/wgmma", "needs something to sum, and sizes that fit its 32-bit coordinates")
    else:
        if problem.bias is None and runs_along(problem.y, 0):
            problem = problem.transposed()
        for tile in sorted(_TILES, key=lambda tile: _schedule(problem, gpu, tile).time):
            yield Candidate(f"duet/wgmma/{tile}", partial(_build, problem, tile))


def _tiles(p: Matmul, tile: Tile) -> int:
    *batch, rows, columns = p.y.shape
    return math.prod(batch) * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def _schedule(p: Matmul, gpu: Gpu, tile: Tile) -> _Schedule:
    """A last wave that would leave multiprocessors idle shares each tile's depth among several, if that pays."""
    *batch, rows, columns = (1,) * BATCH_AXES + p.y.shape
    down, across, steps = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns), ceil_div(p.a.shape[-1], PANEL)
    waves, rest = divmod(tiles := _tiles(p, tile), gpu.multiprocessors)
    radices = tuple(map(Divisor.of, (down * across, batch[-1], batch[-2])))

    def split(wanted: int) -> _Schedule:
        parts = ceil_div(steps, span := ceil_div(steps, wanted))
        whole, adding = (tiles - rest, _ADDING + parts * _EACH_PART) if parts > 1 else (tiles, 0)
        jobs = Jobs(
            whole + (tiles - whole) * parts, whole, Divisor.of(parts), span, steps, down, across, radices, rows, columns
        )
        return _Schedule((waves * steps + bool(rest) * span) * _TILES[tile] + adding, jobs)

    may_split = rest and (p.residual is None or p.residual.strides == p.y.strides)
    return min(map(split, range(1, gpu.multiprocessors // rest + 1 if may_split else 2)))


def _operand(plan: Planner, matrices: Tensor, rows: int) -> tuple[Stack, bool]:
    """Of `(*batch, rows, depth)`, and whether it lies transposed."""
    if runs_along(matrices, 0):
        return Stack.of(as_stack(plan, swapped(matrices)), PANEL), True
    return Stack.of(as_stack(plan, matrices), rows), False


def _build(p: Matmul, tile: Tile, plan: Planner) -> None:
    if p.accumulate and p.residual is None and p.activation == IDENTITY and is_stack(p.y, written=True):
        p = replace(p, residual=p.y, accumulate=False)
    left, left_transposed = _operand(plan, p.a, tile.rows)
    right, right_transposed = _operand(plan, swapped(p.b), tile.columns)
    bias = p.bias if p.bias is None or p.bias.is_dense() else plan.copy(p.bias)
    with into_stack(plan, p.y, p.accumulate) as y:
        p = replace(p, bias=bias, residual=p.residual and as_stack(plan, p.residual), y=y, accumulate=False)
        gpu, dtype, formula = gpu_of(plan), y.dtype, p.activation.formula
        jobs, epilogue = _schedule(p, gpu, tile).jobs, Epilogue.of(dtype, p)
        left_over = jobs.number - jobs.whole
        parts = plan.scratch((left_over, tile.rows, tile.columns), "float32") if left_over else Null("float32")
        options = (dtype, tile, left_transposed, right_transposed, formula)
        kernel = Kernel("matmul.wgmma.multiply", options, tile.threads, 1, Layout.of(tile).nbytes)
        launch(
            plan,
            kernel._replace(divides_loosely=not p.activation.function),
            min(jobs.number, gpu.multiprocessors),
            *(left, right, Stack.of(y, PANEL), Stack.of(p.residual or y, PANEL)),
            *(parts, jobs, epilogue, p.is_bare),
        )
        if left_over:
            blocks = left_over // jobs.parts.value * tile.rows * tile.columns // (ADDING_THREADS * ADDED_EACH)
            strides = tuple(map(Long, (0,) * (BATCH_AXES + 2 - y.ndim) + y.strides))
            kernel = Kernel("matmul.wgmma.add", (dtype, tile.rows, tile.columns, formula), ADDING_THREADS)
            launch(plan, kernel, blocks, parts, y, strides, jobs, epilogue)
