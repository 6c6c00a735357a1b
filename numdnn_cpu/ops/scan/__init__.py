"""Running totals and extremes along an axis."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.scan import Extreme, Scan

from ...device import CpuDevice
from ...launch import Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, cut
from .geometry import Scans, Spacing


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    assert isinstance(problem, Scan | Extreme)
    yield Candidate(f"{problem.op}/lines", partial(_along_lines, problem))


def _along_lines(problem: Scan | Extreme, plan: Planner) -> None:
    (outer, size, inner), tensors = problem.x.shape, list(problem.tensors.values())
    x, y, indices = (Spacing(*tensor.strides) for tensor in (problem.x, problem.y, tensors[-1]))
    g = Scans(cut(outer * inner, ITEM_ELEMENTS // size), size, inner, x, y, indices)
    dtype, lanes = problem.x.dtype, variant_of(plan).lanes(problem.x.dtype)
    options = (problem.product, dtype != "int64") if isinstance(problem, Scan) else (problem.smallest, lanes, dtype)
    launch(plan, f"scan.{problem.op}", options, Work(g.lines.blocks, problem.bytes_moved), g, tensors)
