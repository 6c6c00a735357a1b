"""Padding, in the memory order of `x`."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, sum_dtype
from numdnn.backend.problems.pad import Pad, PadBackward

from ...arguments import real
from ...gpu import Gpu
from ...skeletons.orders import dense_like
from ...skeletons.resampling import launch_resampling


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Pad | PadBackward)
    last = (problem.x if isinstance(problem, Pad) else problem.dx).channels_last
    yield Candidate(f"pad/{'nhwc' if last else 'nchw'}", partial(_pad, problem, last))


def _pad(problem: Any, last: bool, plan: Planner) -> None:
    forward = isinstance(problem, Pad)
    with dense_like(plan, problem, problem.x if forward else problem.dx) as p:
        source, target = p.tensors.values()
        borders = tuple(p.borders(source if forward else target))
        wide = sum_dtype(source.dtype, 1 if forward else p.readers(target))
        value = [real(p.value, source.dtype)] if forward else []
        launch_resampling(plan, f"pad.{p.op}", (), wide, last, source, target, borders, *value)
