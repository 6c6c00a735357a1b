"""Products of halves, with any batch, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.matmul import Matmul, runs_along, swapped

from ...arguments import MAX_COUNT, Divisor, Long, Null
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.stack_geometry import BATCH_AXES, Stack
from ...skeletons.contraction.stacks import as_stack, into_stack, is_stack
from ...skeletons.epilogue import as_own_residual, formula_of
from ...skeletons.epilogue.geometry import Epilogue
from ...tensor_map import PANEL
from ..elementwise.sequel import Sequel, add_up
from .wgmma_geometry import ADDING_THREADS, Jobs, Layout, Tiling

# Microseconds that a multiprocessor of a busy H200 takes for 64 of the depth.
_STEPS = {
    Tiling(128, 128, 5, in_turns=True): 0.37,
    Tiling(64, 128, 8, in_turns=True): 0.25,
    Tiling(64, 64, 12, in_turns=True): 0.16,
    Tiling(128, 192, 4): 0.53,
    Tiling(192, 192, 3): 0.79,
    Tiling(192, 192, 4, rounds=3): 0.77,
    Tiling(128, 256, 4, rounds=2): 0.68,
}
_ADDING, _EACH_PART = 2.5, 2e-6  # Microseconds that a split costs: for the launch, and for each sum that is left.
_STREAMING = 0.0038  # For a step of each column, where `b` is read once and so comes from memory.
_WALK = 4.0  # That a Chain costs a tile, unless it only converts.
_LONGEST_RUN = 1024  # Steps. A longer sum would drift.


class _Schedule(NamedTuple):
    time: float
    jobs: Jobs


def propose(problem: Matmul, gpu: Gpu, sequel: Sequel | None = None) -> Proposals:
    if not gpu.target.has_wgmma:
        yield Refusal("duet/wgmma", "needs sm_90a")
    elif problem.a.itemsize != 2:
        yield Refusal("duet/wgmma", "needs float16 or bfloat16")
    elif not problem.flops or max(*problem.a.shape, *problem.b.shape, _tiles(problem, min(_STEPS))) > MAX_COUNT:
        yield Refusal("duet/wgmma", "needs something to sum, and sizes that fit its 32-bit coordinates")
    elif sequel and problem.residual:
        yield Refusal("duet/wgmma", "takes no residual in a chain")
    else:
        if problem.bias is None and runs_along(problem.y, 0):
            problem = problem.transposed()
        schedules = {t: _schedule(problem, gpu, t, sequel) for t in _STEPS if _suits(problem, t, sequel)}
        for tiling, (_, jobs) in sorted(schedules.items(), key=lambda pair: pair[1].time):
            if problem.y.ndim == 2 and (jobs.steps if jobs.whole else jobs.span) > _LONGEST_RUN:
                yield Refusal(str(tiling), f"would add over {_LONGEST_RUN * PANEL} terms in a row")
            else:
                yield Candidate(str(tiling), partial(_build, problem, tiling, sequel))


def _suits(p: Matmul, t: Tiling, sequel: Sequel | None) -> bool:
    """A choir needs work for all its panels, and in rounds a result that only leaves."""
    fills = p.y.shape[-2] > t.rows - PANEL and p.y.shape[-1] > t.columns - PANEL
    return t.in_turns or (fills and (t.rounds == 1 or not (sequel or p.residual or p.accumulate)))


def needs_copies(p: Matmul) -> bool:
    """Whether the copy engine cannot take some array where it lies."""
    p = p.transposed() if p.bias is None and runs_along(p.y, 0) else p
    operands = (swapped(matrices) if runs_along(matrices, 0) else matrices for matrices in (p.a, swapped(p.b)))
    return not (all(map(is_stack, operands)) and is_stack(p.y, written=True) and is_stack(p.residual or p.y))


def _tiles(p: Matmul, t: Tiling) -> int:
    *batch, rows, columns = p.y.shape
    return math.prod(batch) * ceil_div(rows, t.rows) * ceil_div(columns, t.columns)


def _schedule(p: Matmul, gpu: Gpu, t: Tiling, sequel: Sequel | None) -> _Schedule:
    """A last wave that would leave multiprocessors idle shares each tile's depth among several, if that pays."""
    *batch, rows, columns = (1,) * BATCH_AXES + p.y.shape
    down, across, steps = ceil_div(rows, t.rows), ceil_div(columns, t.columns), ceil_div(p.a.shape[-1], PANEL)
    waves, rest = divmod(tiles := _tiles(p, t), gpu.multiprocessors)
    radices = tuple(map(Divisor.of, (down * across, batch[-1], batch[-2])))
    ending = 0.25 * t.rounds + t.rows * t.columns / 30000 + _WALK * bool(sequel and sequel.work.structure.arguments)
    step = max(_STEPS[t], _STREAMING * t.columns * (down == 1))

    def lasting(steps: int) -> float:
        """A duet hides a tile's end behind the next tile, as far as that lasts."""
        return max(steps * step, (steps * step + ending) / 2) if t.in_turns else steps * step + ending

    def split(wanted: int) -> _Schedule:
        parts = ceil_div(steps, span := ceil_div(steps, wanted))
        whole, adding = (
            (tiles - rest, _ADDING + rest * parts * t.rows * t.columns * _EACH_PART) if parts > 1 else (tiles, 0)
        )
        jobs = Jobs(
            whole + (tiles - whole) * parts, whole, Divisor.of(parts), span, steps, down, across, radices, rows, columns
        )
        return _Schedule(waves * lasting(steps) + bool(rest) * lasting(span) + t.in_turns * ending + adding, jobs)

    may_split = rest and (p.residual is None or p.residual.strides == p.y.strides) and not (sequel and sequel.total)
    return min(map(split, range(1, gpu.multiprocessors // rest + 1 if may_split else 2)))


def _operand(plan: Planner, matrices: Tensor, rows: int) -> tuple[Stack, bool, int]:
    """Of `(*batch, rows, depth)`; whether it lies transposed; and the bytes of a stage that its copies leave out.

    The copy engine is slow to fill rows with zeros, and those past the last give only results that nothing stores.
    """
    if runs_along(matrices, 0):
        return Stack.of(as_stack(plan, swapped(matrices)), PANEL), True, 0
    real = min(rows, matrices.shape[-2])
    return Stack.of(as_stack(plan, matrices), real), False, (rows - real) * PANEL * matrices.itemsize


def _build(p: Matmul, t: Tiling, sequel: Sequel | None, plan: Planner) -> None:
    p = as_own_residual(p) if is_stack(p.y, written=True) else p
    left, left_transposed, left_spared = _operand(plan, p.a, t.rows)
    right, right_transposed, right_spared = _operand(plan, swapped(p.b), t.columns)
    p = replace(p, bias=p.bias if p.bias is None or p.bias.is_dense() else plan.copy(p.bias))

    def run(p: Matmul, sums: Tensor | None = None) -> None:
        gpu, dtype, formula = gpu_of(plan), p.y.dtype, formula_of(p.activation)
        jobs, epilogue = _schedule(p, gpu, t, sequel).jobs, Epilogue.of(dtype, p)
        how, ending = (sequel.finish(sequel.lanes), sequel.ending(sums)) if sequel else (None, ())
        outputs = (left, left) if sequel else (Stack.of(p.y, PANEL), Stack.of(p.residual or p.y, PANEL))
        left_over = jobs.number - jobs.whole
        parts = plan.scratch((left_over, t.rows, t.columns), "float32") if left_over else Null("float32")
        options = (dtype, t, left_transposed, right_transposed, formula, how)
        kernel = Kernel("matmul.wgmma.multiply", options, t.tile.threads, 1, Layout.of(t).nbytes)
        launch(
            plan,
            kernel._replace(divides_loosely=not (p.activation.function or sequel)),
            min(jobs.number, gpu.multiprocessors),
            *(left, right, *outputs, parts, jobs, left_spared + right_spared, epilogue, p.is_bare, ending),
        )
        if left_over:
            lanes = sequel.lanes if sequel else 1 if jobs.columns % 4 else 4
            blocks = left_over // jobs.parts.value * t.rows * t.columns // (ADDING_THREADS * lanes)
            strides = tuple(map(Long, (0,) * (BATCH_AXES + 2 - p.y.ndim) + p.y.strides))
            kernel = Kernel("matmul.wgmma_end.add", (dtype, t.rows, t.columns, lanes, formula, how), ADDING_THREADS)
            launch(plan, kernel, blocks, parts, Null(dtype) if sequel else p.y, strides, jobs, epilogue, ending)

    if sequel:
        run(p, sums := sequel.total and plan.scratch((ceil_div(p.y.shape[0], PANEL), p.y.shape[1]), "float32"))
        add_up(plan, [(sums, sequel.total)])
        return
    with into_stack(plan, p.y, p.accumulate) as y:
        run(replace(p, residual=p.residual and as_stack(plan, p.residual), y=y, accumulate=False))
