"""Group normalisation, in the memory order of `x`."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

from numdnn.backend import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    IDENTITY,
    Activation,
    Candidate,
    Planner,
    Problem,
    Proposals,
    Tensor,
)
from numdnn.backend.problems.group_norm import GroupNorm, GroupNormBackward

from ...device import CpuDevice
from ...launch import Absent, Operand, Work, launch
from ...skeletons.blocking import all_in, channel_vector
from ...skeletons.reduction import add_up, channel_layout, channel_tile, items_of
from .geometry import TABLE_ROWS, Groups, Images

_ACTIVATION_FLOPS = 64  # For each element: an exponential takes as long as so many in a matrix product.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, GroupNorm | GroupNormBackward):
        build = partial(_forward, problem) if isinstance(problem, GroupNorm) else partial(_backward, problem)
        yield Candidate(f"group_norm/{'nhwc' if problem.x.channels_last else 'nchw'}", build)


class _Passes:
    """Plans the kernels of a dense problem."""

    def __init__(self, plan: Planner, p: GroupNorm | GroupNormBackward) -> None:
        self.plan, self.p, self.planar = plan, p, not p.x.channels_last
        (batch, channels), dtype = p.x.shape[:2], p.mean.dtype
        self.shape = channel_tile(plan, dtype)
        self.options = (self.shape, dtype, self.planar)
        summed = channel_layout((1, *p.x.shape[1:]), self.planar, self.shape.columns, reduces=True)
        self.count = summed.columns.blocks if self.planar else summed.rows.blocks
        self.parts = plan.scratch((batch, self.count, 2, channels), "float64")
        self.table = plan.scratch((batch, TABLE_ROWS, channels), dtype)
        self.weight = channel_vector(plan, p.weight, p.x)
        pixels = p.x.size // (batch * channels)
        self.pivot_steps = channels * pixels, pixels if self.planar else 1

    def over_data(
        self, factory: str, activation: Activation, options: tuple[Hashable, ...], *operands: Operand
    ) -> None:
        p, reduces = self.p, operands[-1] is self.parts
        layout = channel_layout((1, *p.x.shape[1:]), self.planar, self.shape.columns, reduces)
        a, b = activation.arguments if isinstance(p, GroupNorm) else activation.gradient_arguments
        g = Images(layout, items_of(layout), p.x.size // p.x.shape[0], self.count, a, b, *self.pivot_steps)
        flops = p.x.size * _ACTIVATION_FLOPS * (activation.formula != "clamp")
        work = Work(p.x.shape[0] * g.items, sum(t.nbytes for t in set(operands) if isinstance(t, Tensor)), flops)
        launch(self.plan, f"group_norm.{factory}", options, work, g, operands)

    def over_groups(self, factory: str, *operands: Operand, eps: float = 0.0) -> None:
        (batch, channels), groups = self.p.x.shape[:2], self.p.mean.shape[1]
        pixels = self.p.x.size // (batch * channels)
        g = Groups(channels, channels // groups, pixels, self.count, *self.pivot_steps, eps)
        launch(self.plan, f"group_norm.{factory}", (), Work(batch * groups, self.parts.nbytes), g, operands)

    def tabulate(self) -> None:
        p = self.p
        self.over_groups("tabulate", p.mean, p.rstd, self.weight, channel_vector(self.plan, p.bias, p.x), self.table)


def _dense(problem: Any, plan: Planner) -> Any:
    order = CHANNELS_LAST if problem.x.channels_last else CHANNELS_FIRST
    return plan.dense(problem, **all_in(order, (name for name, t in problem.tensors.items() if t.ndim == 5)))


def _forward(problem: GroupNorm, plan: Planner) -> None:
    with _dense(problem, plan) as p:
        passes, narrow = _Passes(plan, p), channel_tile(plan, "float64")
        wide = narrow._replace(vectors=passes.shape.columns // narrow.lanes)
        for pivots in (p.x, passes.table) if p.x.dtype == "float64" else (p.x,):  # See `moment_reducer`.
            passes.over_data("moments", p.activation, (wide, passes.planar), p.x, pivots, passes.parts)
            passes.over_groups("statistics", pivots, passes.parts, p.mean, p.rstd, eps=p.eps)
            passes.tabulate()
            passes.pivot_steps = TABLE_ROWS * p.x.shape[1], 1  # The table's first row has the means.
        passes.over_data("forward", p.activation, (*passes.options, p.activation.formula), p.x, passes.table, p.y)


def _backward(problem: GroupNormBackward, plan: Planner) -> None:
    with _dense(problem, plan) as p:
        passes, shares = _Passes(plan, p), [plan.scratch(p.x.shape[:2], "float64") for _ in range(2)]
        passes.tabulate()
        # A slope that costs more than a store is taken only once, and its product with `dy` waits in `dx`.
        keeps = p.activation.formula != "clamp" and p.dx is not None and p.dx.dtype == p.mean.dtype
        options, kept = (*passes.options, p.activation.formula, keeps), p.dx if keeps else Absent(p.x.dtype)
        passes.over_data("gradient_sums", p.activation, options, p.dy, p.x, passes.table, kept, passes.parts)
        passes.over_groups("merge_gradients", passes.parts, p.rstd, passes.weight, passes.table, *shares)
        for share, total in zip(shares, (p.dweight, p.dbias), strict=True):
            if total is not None:
                add_up(plan, share, total)
        if p.dx is not None:
            activation, dy = (IDENTITY, p.dx) if keeps else (p.activation, p.dy)
            passes.over_data("backward", activation, (*passes.options, activation.formula), dy, p.x, passes.table, p.dx)
