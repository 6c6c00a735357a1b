"""Products of a few rows, such as those of one new token, whose `b` runs along the inner axis."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import Candidate, Planner, Proposals, Refusal
from numdnn.backend.problems.matmul import Matmul, swapped

from ...arguments import Divisor, Long
from ...gpu import launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import Grid
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.vectors import full_lanes
from ...target import WARP
from .gemm import matrix_of, with_plain_epilogue

_MOST_ROWS = 4
_WARPS = 4
_SHALLOWEST = 2 * WARP  # A shorter sum would leave lanes idle.
_MOST_STEPS = 256  # Of one lane. A longer sum would drift.


def propose(problem: Matmul) -> Proposals:
    if problem.y.shape[-1] < problem.y.shape[-2] and problem.bias is None:
        problem = problem.transposed()
    a, b = problem.a, problem.b
    if a.shape[-2] > _MOST_ROWS or not a.strides[-1] == b.strides[-2] == 1 or a.dtype == "float64":
        yield Refusal("dots", f"needs up to {_MOST_ROWS} rows, adjacent terms, and a dtype other than float64")
        return
    lanes = full_lanes(a) if a.has_vectors(-1, full_lanes(a)) and b.has_vectors(-2, full_lanes(a)) else 1
    if _SHALLOWEST <= a.shape[-1] <= _MOST_STEPS * WARP * lanes:
        rows = 1 if a.shape[-2] == 1 else _MOST_ROWS
        yield Candidate(f"dots/{rows}", partial(_build, problem, rows, lanes))


def _build(problem: Matmul, rows: int, lanes: int, plan: Planner) -> None:
    with with_plain_epilogue(plan, problem) as p:
        across, groups = ceil_div(p.y.shape[-1], _WARPS), (*p.y.shape[-3::-1], 1, 1, 1)[:3]
        counts = Divisor.of(across), Divisor.of(1), tuple(map(Divisor.of, groups))
        grid = Grid(*counts, p.a.shape[-1], Long(0), 0, False, ())
        kernel = Kernel("matmul.dots", (p.y.dtype, rows, lanes, _WARPS, p.activation.formula), _WARPS * WARP)
        matrices = map(matrix_of, (p.a, swapped(p.b), p.y))
        launch(plan, kernel, across * math.prod(groups), *matrices, grid, Epilogue.of(p.y.dtype, p))
