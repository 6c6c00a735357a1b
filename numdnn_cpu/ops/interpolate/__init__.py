"""Interpolation, in the memory order of `x`."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Candidate,
    Planner,
    Problem,
    Proposals,
    accumulator_dtype,
    sum_dtype,
)
from numdnn.backend.problems.interpolate import Interpolate, InterpolateBackward

from ...device import CpuDevice
from ...launch import Private, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, all_in, cut, round_up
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
        rulers, axes, entries, rows = p.rulers(x, y), [], 0, 0
        for ruler, sources, targets in zip(rulers, source.shape[2:], target.shape[2:], strict=True):
            axes.append(Tabulated(ruler, sources, targets, ruler.taps, entries, rows))
            entries, rows = entries + max(sources, targets), rows + ruler.outputs * ruler.taps
        deep, high, broad = (ruler.readers if backward else ruler.taps for ruler in rulers)
        inner = source.shape[1] if last else 1
        picks = inner >= variant_of(plan).lanes(accumulator_dtype(x.dtype)) and not any(r.blends for r in rulers)
        dtype = sum_dtype(x.dtype, deep * high * broad if picks else deep * high + broad)
        tile = channel_tile(plan, dtype)
        length, pitch = target.shape[-1] * inner, round_up(source.shape[-1] * inner, tile.columns) + tile.columns
        turns = inner < tile.lanes and target.size >= length * tile.lanes // 2  # Else lanes would idle in long lines.
        blocks = cut(target.size // length, ITEM_ELEMENTS // length, tile.lanes if turns else 1)
        g = Grids(axes[0], axes[1], axes[2], inner, blocks, pitch, backward)
        spans, origins = plan.scratch((entries, 2), "int64"), plan.scratch((entries,), "int64")
        tables: Any = [spans, origins, plan.scratch((rows,), dtype)]
        launch(plan, "interpolate.tabulate", (), Work(len(axes), 0), g, [tables])
        work = Work(g.rows.blocks, p.bytes_moved)
        if picks:
            launch(plan, "interpolate.pick", (tile, dtype, backward), work, g, [source, target, tables])
        else:
            lines = Private(pitch * (2 * tile.lanes if turns else 1), dtype)
            launch(
                plan, "interpolate.resample", (tile, dtype, backward, turns), work, g, [source, target, tables, lines]
            )
