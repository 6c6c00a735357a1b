"""Recurrent time loops, as one launch in which each step is a round of the thread pool."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.recurrent import GATES, ClearPadding, Recur, RecurBackward

from ...device import CpuDevice
from ...launch import Absent, Private, Work, launch, prefer_huge_pages, threads_of, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, ceil_div, cut, round_up
from ...skeletons.geometry import Cut
from ...variants import Shape, Variant
from ..conv.gemm import fill_panels, panels_like
from .geometry import Padding, Phases, TimeLoop

_LONE_VECTORS = 4  # For one sequence. Its weights arrive at a vector per cycle, and a sum takes four to come back.
_BLOCK_TILES = 8  # Of sequences, which then share one trip of a panel from the outer caches.
_BAND = 32  # Rows of the weight that are packed together.
_SKEW = 16  # Elements between rows of the state, so that a power of two does not put them in one cache set.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Recur):
        shape = _tile(device.variant, problem.y)
        yield Candidate(f"recurrent/{shape}", partial(_loop, problem, shape))
    elif isinstance(problem, RecurBackward):
        shape = _tile(device.variant, problem.previous)
        yield Candidate(f"recurrent/{shape}", partial(_loop, problem, shape))
    elif isinstance(problem, ClearPadding):
        yield Candidate("recurrent/padding", partial(_clear_padding, problem))


def _tile(variant: Variant, sequences: Tensor) -> Shape:
    """A tall tile, since a small batch gives the weights so little reuse."""
    rows, vectors = (1, _LONE_VECTORS) if sequences.shape[1] == 1 else next(t for t in variant.tiles if t[1] == 2)
    return variant.shape(rows, vectors, accumulator_dtype(sequences.dtype))


def _loop(problem: Recur | RecurBackward, shape: Shape, plan: Planner) -> None:
    phases, is_forward = problem.phases(), isinstance(problem, Recur)
    loops, arrays = zip(*((_forward if is_forward else _backward)(phase, shape, plan) for phase in phases), strict=True)
    g = Phases(loops[0], loops[-1], max(loop.units.blocks for loop in loops) * loops[0].sequences.blocks)
    room = g.first.sequences.block * (GATES[problem.cell] if is_forward else 1) * shape.columns
    rounds, panels = (g.first.steps + 1) * len(phases), [each[0] for each in arrays]
    work = Work(
        g.items, sum(each.nbytes for each in panels) // len(phases), problem.flops // (rounds - len(phases)), rounds
    )
    options = shape, panels[0].dtype, tuple(phase.cell for phase in phases)
    launch(
        plan,
        f"recurrent.{'forward' if is_forward else 'backward'}",
        options,
        work,
        g,
        [*arrays, Private(room, panels[0].dtype)],
    )


def _forward(problem: Any, shape: Shape, plan: Planner) -> tuple[TimeLoop, list[Any]]:
    hidden, gates, depth = problem.y.shape[2], GATES[problem.cell], problem.weight.shape[1]
    g = _geometry(plan, problem, shape, problem.y, depth)
    panels = _panels(plan, problem.weight.view((gates, hidden, depth), (hidden * depth, depth, 1)), shape)
    return g, _arrays(plan, problem, g, panels, "inputs bias h0 c0 y h c memory previous", shape.columns)


def _backward(problem: Any, shape: Shape, plan: Planner) -> tuple[TimeLoop, list[Any]]:
    depth, hidden = problem.weight.shape
    g = _geometry(plan, problem, shape, problem.dy, depth)
    panels = _panels(plan, problem.weight.view((1, hidden, depth), (0, 1, hidden)), shape)
    return g, _arrays(
        plan, problem, g, panels, "dy dh dc memory previous c0 dinputs dhidden dh0 dc0", 2 * shape.columns
    )


def _geometry(plan: Planner, problem: Recur | RecurBackward, shape: Shape, y: Tensor | None, depth: int) -> TimeLoop:
    steps, batch, hidden = (problem.y if isinstance(problem, Recur) else problem.previous).shape
    units = Cut(hidden, shape.columns, ceil_div(hidden, shape.columns))
    sequences, threads = cut(batch, _BLOCK_TILES * shape.rows, shape.rows), min(threads_of(plan), units.blocks)
    y_step, y_sequence, _ = y.strides if y else (0, 0, 0)
    pitch = round_up(depth, _SKEW) + _SKEW
    return TimeLoop(steps, problem.reverse, sequences, units, threads, y_step, y_sequence, depth, pitch)


def _panels(plan: Planner, matrices: Tensor, shape: Shape) -> Tensor:
    """`(matrix, unit, depth)` as `(matrix, panel, depth, column)`."""
    weight, (count, units, depth) = matrices.reshape(*matrices.shape, 1, 1, 1), matrices.shape

    def fill(panels: Tensor) -> None:
        prefer_huge_pages(plan, panels)
        if count > 1 or matrices.strides[1] != 1:
            fill_panels(plan, weight, panels)
            return
        # A whole panel at a time would take a sliver from each row of the weight, and a page with each sliver.
        band, step = math.gcd(depth, _BAND), matrices.strides[2]
        bands = weight.view((depth // band, units, band, 1, 1, 1), (band * step, 1, step, 0, 0, 0))
        sizes = (depth // band, panels.shape[1], 1, 1, 1, band, shape.columns)
        fill_panels(plan, bands, panels.view(sizes, (band * shape.columns, *panels.strides[1:])))

    return plan.pack(weight, "cpu panels", panels_like(plan, weight, shape.columns), fill)


def _arrays(plan: Planner, problem: Any, g: TimeLoop, panels: Tensor, names: str, carried: int) -> list[Any]:
    """An item has `carried` values for each sequence, which no other reads."""
    return [
        panels,
        problem.lengths or Absent("int64"),
        *(getattr(problem, name) or Absent(problem.weight.dtype) for name in names.split()),
        plan.scratch((g.units.blocks, g.sequences.size, carried), panels.dtype),
        plan.scratch((2, g.sequences.size, g.pitch), panels.dtype),
    ]


def _clear_padding(problem: ClearPadding, plan: Planner) -> None:
    (steps, batch, features), dtype = problem.y.shape, accumulator_dtype(problem.y.dtype)
    g = Padding(cut(steps * batch, ITEM_ELEMENTS // features), batch, features)
    options, work = (variant_of(plan).shape(1, 1, dtype), dtype), Work(g.rows.blocks, problem.y.nbytes)
    launch(plan, "recurrent.clear_padding", options, work, g, [problem.y, problem.lengths])
