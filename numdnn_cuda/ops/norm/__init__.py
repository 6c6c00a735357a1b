"""Batch normalisation."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.norm import BatchNorm, BatchNormBackward

from ...arguments import Long, Null, optional, real
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.epilogue.geometry import Epilogue, PerChannel
from ...skeletons.normalisation.geometry import Affine, Runs
from ...skeletons.orders import dense_like
from ...skeletons.reduction import THREADS, Reduction, add_parts, by_channel
from ...skeletons.sweep.geometry import DEPTH, Items, ceil_div
from .geometry import Gradients, Slopes, Statistics

_WHOLE_THREADS = {True: 256, False: 512}  # By whether vectors run along the channels.
_WHOLE_WIDTH = 2  # Vectors: one 32-byte sector of each row.
_RESIDENT = {BatchNorm: 2, BatchNormBackward: 2}
# Rounds of loads that a block which owns its channels may take, and still beat two more launches.
_WHOLE_ROUNDS, _WHOLE_ROUNDS_AT_MOST = 1, 64


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, BatchNorm | BatchNormBackward)
    layout = "nhwc" if problem.x.channels_last else "nchw"
    build = partial(_forward, problem) if isinstance(problem, BatchNorm) else partial(_backward, problem)
    split = Candidate(f"batch_norm/{layout}/split", partial(build, False))
    whole = Candidate(f"batch_norm/{layout}/whole", partial(build, True))
    view = Reduction.of(by_channel(problem.x), problem.x)
    sweep = view.in_parts(1, _WHOLE_WIDTH).sweep
    rounds = ceil_div(sweep.items << sweep.shift, _WHOLE_THREADS[view.across] * DEPTH)
    if (isinstance(problem, BatchNorm) and not problem.training) or rounds > _WHOLE_ROUNDS_AT_MOST:
        yield split
    elif rounds <= _WHOLE_ROUNDS or (not view.across and 2 * sweep.blocks > gpu.multiprocessors):
        yield from (whole, split)
    else:
        yield from (split, whole)


def _items(view: Reduction, whole: bool, resident: int, plan: Planner) -> Items:
    return view.in_parts(1, _WHOLE_WIDTH) if whole else view.split(resident * gpu_of(plan).multiprocessors)


def _forward(problem: BatchNorm, whole: bool, plan: Planner) -> None:
    with dense_like(plan, problem, problem.x) as p:
        shape, dtype = by_channel(p.x), p.x.dtype
        view = Reduction.of(shape, p.x, p.y, p.residual, *([p.mean, p.rstd] if shape[2] == 1 else []))
        count, resident = p.x.size // view.channels, 1 if whole else _RESIDENT[BatchNorm]
        items, threads = _items(view, whole, resident, plan), _WHOLE_THREADS[view.across] if whole else THREADS
        scalars = (real(value, dtype) for value in (p.momentum, p.eps, count / max(count - 1, 1)))
        running = PerChannel.of(p.running_mean, dtype), PerChannel.of(p.running_var, dtype)
        runs = Runs.of(view.outer, view.channels * view.inner, view.inner)
        statistics = Statistics._make((p.mean, p.rstd, *running, *scalars, p.x, runs))
        if p.training and not whole:
            _gather_statistics(plan, p.x, view, items, statistics)
        phase = "running" if not p.training else "whole" if whole else "map"
        kernel = view.kernel("norm.forward", phase, p.activation.formula, threads=threads, resident=resident)
        epilogue = Epilogue.of(dtype, p)
        launch(plan, kernel, items.sweep.blocks, p.x, p.y, items, statistics, PerChannel.of(p.weight, dtype), epilogue)


def _gather_statistics(plan: Planner, x: Tensor, view: Reduction, items: Items, statistics: Statistics) -> None:
    wide, parts = accumulator_dtype(x.dtype), items.sweep.parts
    means, squares = (plan.scratch((parts, view.channels), wide) for _ in range(2))
    kernel = view.kernel("norm.forward", "reduce", "clamp", resident=_RESIDENT[BatchNorm])
    launch(plan, kernel, items.sweep.blocks, x, means, squares, items)
    merged = Reduction(wide, parts, view.channels, 1, 1).in_parts(1, 2 if parts > THREADS else 8)
    span = items.sweep.span * (1 if view.across else view.lanes)
    kernel = Kernel("norm.merge_statistics", (x.dtype, THREADS), THREADS, 1, THREADS * means.itemsize)
    launch(
        plan, kernel, merged.sweep.blocks, means, squares, merged, statistics, Long(span), Long(x.size // view.channels)
    )


def _backward(problem: BatchNormBackward, whole: bool, plan: Planner) -> None:
    with dense_like(plan, problem, problem.x) as p:
        shape, dtype, wide = by_channel(p.x), p.x.dtype, p.mean.dtype
        view = Reduction.of(shape, p.x, p.dy, p.y, p.dx, p.dresidual, *([p.mean, p.rstd] if shape[2] == 1 else []))
        resident = 1 if whole else _RESIDENT[BatchNormBackward]
        items, threads = _items(view, whole, resident, plan), _WHOLE_THREADS[view.across] if whole else THREADS
        slopes = Slopes(p.dy, p.x, optional(p.y, dtype), Affine.of(p, p.activation.gradient_arguments))
        share = real(view.channels / p.x.size if p.training else 0, dtype)
        targets = PerChannel.of(p.dweight, dtype), PerChannel.of(p.dbias, dtype)
        gradients = Gradients(optional(p.dx, dtype), optional(p.dresidual, dtype), *targets, share)
        kernel = partial(view.kernel, "norm.backward", threads=threads, resident=resident)
        options = p.activation.formula, p.y is not None
        if whole:
            launch(plan, kernel("whole", *options), items.sweep.blocks, slopes, Null(wide), items, gradients)
            return
        parts, sums = plan.scratch((items.sweep.parts, 2, view.channels), wide), plan.scratch((2, view.channels), wide)
        launch(plan, kernel("reduce", *options), items.sweep.blocks, slopes, parts, items)
        add_parts(plan, parts, sums)
        launch(plan, kernel("map", *options), items.sweep.blocks, slopes, sums, items, gradients)
