"""Interpolation, in the memory order of `x`."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Candidate, Planner, Problem, Proposals, sum_dtype
from numdnn.backend.problems.interpolate import Interpolate, InterpolateBackward

from ...device import CpuDevice
from ...launch import Private, Work, launch
from ...skeletons.blocking import ITEM_ELEMENTS, all_in, cut
from ...skeletons.reduction import channel_tile
from .geometry import Grids, Tabulated


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Interpolate | InterpolateBackward):
        last = (problem.x if isinstance(problem, Interpolate) else problem.dx).channels_last
        yield Candidate(f"interpolate/{'nhwc' if last else 'nchw'}", partial(_resample, problem, last))


def _resample(problem: Any, last: bool, plan: Planner) -> None:
    backward = isinstance(problem, InterpolateBackward)
    with plan.dense(problem, **all_in(CHANNELS_LAST if last else CHANNELS_FIRST, problem.tensors)) as p:
        source, target = p.tensors.values()
        x, y = (target, source) if backward else (source, target)
        rulers, dtype = p.rulers(x, y), sum_dtype(x.dtype, p.readers(x, y) if backward else 1)
        axes, entries = [], 0
        for ruler, sources, targets in zip(rulers, source.shape[2:], target.shape[2:], strict=True):
            axes.append(Tabulated(ruler, sources, targets, entries))
            entries += max(sources, targets) + 1
        inner = source.shape[1] if last else 1
        length = target.shape[-1] * inner
        g = Grids(axes[0], axes[1], axes[2], inner, cut(target.size // length, ITEM_ELEMENTS // length))
        lows, firsts = (plan.scratch((entries,), "int64") for _ in range(2))
        weights = plan.scratch((entries, 2), dtype)
        launch(plan, "interpolate.tabulate", (), Work(len(axes), 0), g, [lows, weights, firsts])
        operands = [source, target, firsts if backward else lows, weights, Private(source.shape[-1] * inner, dtype)]
        options = (channel_tile(plan, dtype), dtype, backward)
        launch(plan, "interpolate.resample", options, Work(g.rows.blocks, p.bytes_moved), g, operands)
