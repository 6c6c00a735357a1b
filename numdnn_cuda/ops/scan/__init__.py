"""Running totals and extremes along an axis."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.scan import Extreme, Scan

from ...gpu import Gpu
from ...skeletons.plain import launch_plainly

_SHORT = 64  # A longer line is first shared among as many threads as each then has elements.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Scan | Extreme)
    yield Candidate("plain", partial(_scan, problem) if isinstance(problem, Scan) else partial(_extreme, problem))


def _scan(problem: Scan, plan: Planner) -> None:
    nothing = int(problem.product) if problem.x.dtype == "int64" else float(problem.product)
    launch_plainly(plan, "scan.plain.scan", problem.y.slice(1, 0, 1), problem.x, problem.y, nothing, problem.product)


def _extreme(problem: Extreme, plan: Planner) -> None:
    x, places, (outer, size, inner) = problem.x, None, problem.x.shape
    if size > _SHORT:
        x, places = (plan.scratch((outer, math.isqrt(size), inner), dtype) for dtype in (x.dtype, "int64"))
        launch_plainly(plan, "scan.plain.extreme", x, problem.x, None, x, places, problem.smallest)
    launch_plainly(plan, "scan.plain.extreme", problem.y, x, places, problem.y, problem.indices, problem.smallest)
