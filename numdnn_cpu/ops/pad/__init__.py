"""Padding, in the memory order of `x`."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Candidate, Planner, Problem, Proposals, sum_dtype
from numdnn.backend.problems.pad import Pad, PadBackward

from ...device import CpuDevice
from ...launch import Private, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, all_in, cut
from .geometry import Frame


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    assert isinstance(problem, Pad | PadBackward)
    last = (problem.x if isinstance(problem, Pad) else problem.dx).channels_last
    yield Candidate(f"pad/{'nhwc' if last else 'nchw'}", partial(_pad, problem, last))


def _pad(problem: Any, last: bool, plan: Planner) -> None:
    with plan.dense(problem, **all_in(CHANNELS_LAST if last else CHANNELS_FIRST, problem.tensors)) as p:
        (source, target), forward = p.tensors.values(), isinstance(p, Pad)
        (depth, height, width), inner = p.borders(source if forward else target), source.shape[1] if last else 1
        length = target.shape[-1] * inner
        rows = cut(target.size // length, ITEM_ELEMENTS // length)
        g, work = (
            Frame(depth, height, width, inner, rows, p.value if forward else 0.0),
            Work(rows.blocks, p.bytes_moved),
        )
        dtype = sum_dtype(source.dtype, 1 if forward else p.readers(target))
        line = [] if forward else [Private(source.shape[-1] * inner, dtype)]
        launch(plan, f"pad.{p.op}", (variant_of(plan).shape(1, 1, dtype), dtype), work, g, [source, target, *line])
