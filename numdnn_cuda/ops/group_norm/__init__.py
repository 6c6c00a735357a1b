"""Group normalisation, in the memory order of `x`."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.group_norm import GroupNorm, GroupNormBackward

from ...arguments import Divisor, check_counts, optional, real
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.normalisation.geometry import Affine, Runs
from ...skeletons.orders import dense_like
from ...skeletons.reduction import THREADS, Reduction, add_parts
from ...skeletons.sweep.geometry import DEPTH, Sweep, width_for
from ...skeletons.vectors import packs_tightly, wide_bytes
from ...target import WARP
from .geometry import Images, Parts

_BLOCKS = 16  # For each multiprocessor: several waves, so that the last one matters little.
_MOST_ROUNDS = 4  # Of a warp on one part of a plane.
_LIGHT = ("clamp", "leaky_relu", "silu")  # Activations that need few registers of their own.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, GroupNorm | GroupNormBackward)
    build = partial(_forward, problem) if isinstance(problem, GroupNorm) else partial(_backward, problem)
    yield Candidate(f"group_norm/{'nhwc' if problem.x.channels_last else 'nchw'}", build)


class Layout(NamedTuple):
    """The way of the kernels through dense images."""

    dtype: str
    lanes: int
    channels_last: bool
    images: Images
    blocks: int

    @classmethod
    def of(cls, plan: Planner, groups: int, x: Tensor, *others: Tensor | None) -> Layout:
        batch, channels = x.shape[:2]
        pixels, last = x.size // (batch * channels), x.channels_last
        lanes = Reduction.of((1, channels if last else pixels, 1), x, *others).lanes
        wanted = _BLOCKS * gpu_of(plan).multiprocessors
        if last:
            vectors = channels // lanes
            sweep = Sweep.filling(vectors, pixels, width_for(vectors), THREADS, wanted // batch, DEPTH)
            blocks = batch * sweep.blocks
            check_counts(DEPTH * (THREADS >> sweep.shift) * channels)  # The offsets of a thread's round.
        else:
            vectors = pixels // lanes
            team = min(1 << (ceil_div(vectors, DEPTH) - 1).bit_length(), WARP)
            rounds = min(ceil_div(x.size, wanted * THREADS * DEPTH * lanes), _MOST_ROUNDS)
            parts = ceil_div(vectors, team * DEPTH * rounds)
            sweep = Sweep.of(1, vectors, team, team * ceil_div(vectors, parts * team))
            blocks = ceil_div(batch * channels * sweep.parts, THREADS // team)
            check_counts(batch * channels * sweep.parts)
        check_counts(batch * groups)
        parts, all_channels, width = map(Divisor.of, (sweep.parts, channels, channels // groups))
        return cls(x.dtype, lanes, last, Images(sweep, parts, batch, all_channels, groups, width), blocks)

    def parts(self, plan: Planner) -> Parts:
        g, each = self.images, 1 if self.channels_last else self.lanes
        shape, wide = (g.batch * g.parts.value, g.channels.value), accumulator_dtype(self.dtype)
        items = g.sweep.span, g.sweep.items - (g.parts.value - 1) * g.sweep.span, g.sweep.items * g.width.value
        counts = (real(count * each, self.dtype) for count in items)
        return Parts(plan.scratch(shape, wide), plan.scratch(shape, wide), *counts)

    def sweep(self, plan: Planner, factory: str, options: tuple[str, ...], resident: int, *arguments: Any) -> None:
        shared = THREADS * self.lanes * wide_bytes(self.dtype) * self.channels_last
        options_ = (self.dtype, self.lanes, self.channels_last, THREADS, *options)
        kernel = Kernel(f"group_norm.{factory}", options_, THREADS, resident, shared)
        launch(plan, kernel, self.blocks, *arguments, self.images)

    def merge(self, plan: Planner, factory: str, parts: Parts, *arguments: Any) -> None:
        g, dtype = self.images, self.dtype
        team = WARP if g.parts.value * g.width.value <= WARP * DEPTH else THREADS
        kernel = Kernel(f"group_norm.{factory}", (dtype, team, THREADS), THREADS, 1, 2 * WARP * wide_bytes(dtype))
        launch(plan, kernel, ceil_div(g.batch * g.groups, THREADS // team), parts, g, *arguments)

    def statistics(self, plan: Planner, x: Tensor, mean: Tensor | None, rstd: Tensor, eps: float) -> None:
        """Without `mean`, the deviations are those from 0."""
        parts = self.parts(plan)
        self.sweep(plan, "moments", (), 3 if packs_tightly(gpu_of(plan)) else 1, x, parts)
        image, groups = x.size // x.shape[0], self.images.groups
        step = x.shape[1] if self.channels_last else image
        runs = Runs.of(image // step, step, step // groups)
        self.merge(plan, "merge_moments", parts, x, runs, optional(mean, rstd.dtype), rstd, real(eps, x.dtype))


def _forward(problem: GroupNorm, plan: Planner) -> None:
    with dense_like(plan, problem, problem.x) as p:
        layout = Layout.of(plan, p.mean.shape[1], p.x, p.y)
        layout.statistics(plan, p.x, p.mean, p.rstd, p.eps)
        is_lean = p.activation.formula in _LIGHT and packs_tightly(gpu_of(plan))  # It fits 80 registers.
        layout.sweep(
            plan, "forward", (p.activation.formula,), 2 + is_lean, p.x, p.y, Affine.of(p, p.activation.arguments)
        )


def _backward(problem: GroupNormBackward, plan: Planner) -> None:
    with dense_like(plan, problem, problem.x) as p:
        layout = Layout.of(plan, p.mean.shape[1], p.x, p.dy, p.dx)
        affine = Affine.of(p, p.activation.gradient_arguments)
        parts, options = layout.parts(plan), (p.activation.formula,)
        resident = 2 if p.activation.formula in _LIGHT and gpu_of(plan).target.level >= 80 else 1
        layout.sweep(plan, "gradient_sums", options, resident, p.dy, p.x, affine, parts)
        for sums, total in ((parts.first, p.dbias), (parts.second, p.dweight)):
            if total is not None:
                add_parts(plan, sums, total)
        if p.dx is not None:
            shift, tilt = (plan.scratch(p.rstd.shape, p.rstd.dtype) for _ in range(2))
            layout.merge(plan, "merge_gradients", parts, affine.weight, p.rstd, shift, tilt)
            layout.sweep(plan, "backward", options, resident, p.dy, p.x, p.dx, affine, shift, tilt)
