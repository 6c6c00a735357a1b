"""Batch normalisation."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import IDENTITY, Candidate, Planner, Problem, Proposals, Refusal, Tensor
from numdnn.backend.problems.norm import BatchNorm, BatchNormBackward, Moments

from ...arguments import Long, Null, optional, real
from ...gpu import Gpu, gpu_of, launch
from ...skeletons.blocking import ceil_div
from ...skeletons.epilogue.geometry import Epilogue, PerChannel
from ...skeletons.moments import in_parts, rows_of
from ...skeletons.normalisation.geometry import Affine, Runs
from ...skeletons.orders import order_of
from ...skeletons.reduction import THREADS, Reduction, add_parts, by_channel
from ...skeletons.sweep.geometry import DEPTH, Items
from ...target import WIDEST
from .geometry import Gradients, Rows, Slopes, Statistics

_WHOLE_THREADS = {True: 256, False: 512}  # By whether vectors run along the channels.
_WHOLE_WIDTH = 2  # Vectors: one 32-byte sector of each row.
_RESIDENT = 2
# Rounds of loads that a block which owns its channels may take, and still beat two more launches.
_WHOLE_ROUNDS, _WHOLE_ROUNDS_AT_MOST = 1, 64


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Moments | BatchNorm | BatchNormBackward)
    layout = "nhwc" if problem.x.channels_last else "nchw"
    if isinstance(problem, Moments):
        return [Candidate(f"moments/{layout}", partial(_moments, problem))]
    build = partial(_forward, problem) if isinstance(problem, BatchNorm) else partial(_backward, problem)
    split = Candidate(f"batch_norm/{layout}/split", partial(build, False))
    whole = Candidate(f"batch_norm/{layout}/whole", partial(build, True))
    view, is_known = Reduction.of(by_channel(problem.x), problem.x), "moments" in problem.tensors
    sweep = view.in_parts(1, _WHOLE_WIDTH).sweep
    rounds = ceil_div(sweep.items << sweep.shift, _WHOLE_THREADS[view.across] * DEPTH)
    if (isinstance(problem, BatchNorm) and not problem.training) or rounds > _WHOLE_ROUNDS_AT_MOST:
        return [split]
    if rounds <= _WHOLE_ROUNDS or (not view.across and 2 * sweep.blocks > gpu.multiprocessors):
        return [Refusal("batch_norm", "one launch would find the moments sooner")] if is_known else [whole, split]
    return [split] if is_known else [split, whole]


def _matrix(images: Tensor, model: Tensor) -> Tensor | None:
    """The images with a dense row for each outer index of `model`, if they lie so."""
    outer = by_channel(model)[0]
    matrix = images.permute(*order_of(model)).try_reshape((outer, images.size // outer))
    return matrix if matrix and matrix.slice(0, 0, 1).is_dense() else None


def _in_rows(plan: Planner, problem: Any) -> AbstractContextManager[Any]:
    """The problem with images that Rows can describe, and with aligned vectors to read."""
    x, copies = problem.x, {}
    for name, tensor in problem.tensors.items():
        if tensor.ndim == x.ndim and not _matrix(tensor, x):
            copies[name] = order_of(x)
        elif name in ("weight", "bias") and x.channels_last and tensor.alignment < WIDEST:
            copies[name] = (0,)
    return plan.staged(problem, **copies)


def _view(x: Tensor, *others: Tensor | None) -> Reduction:
    """`others` are more images, and the vectors that are read in whole pieces."""
    present = [tensor for tensor in (x, *others) if tensor]
    images = [_matrix(tensor, x) for tensor in present if tensor.ndim == x.ndim]
    second_rows = [matrix.slice(0, 1, 1) for matrix in images if matrix and matrix.shape[0] > 1]
    vectors = [tensor for tensor in present if tensor.ndim < x.ndim and by_channel(x)[2] == 1]
    return Reduction.of(by_channel(x), *images, *second_rows, *vectors)


def _rows(images: Tensor | None, x: Tensor) -> Rows:
    matrix = images and _matrix(images, x)
    return Rows(optional(images, x.dtype), Long(matrix.strides[0] if matrix else 0))


def _items(view: Reduction, whole: bool, plan: Planner) -> Items:
    return view.in_parts(1, _WHOLE_WIDTH) if whole else view.split(_RESIDENT * gpu_of(plan).multiprocessors)


def _kernel(view: Reduction, whole: bool, factory: str) -> Any:
    threads, resident = (_WHOLE_THREADS[view.across], 1) if whole else (THREADS, _RESIDENT)
    return partial(view.kernel, factory, threads=threads, resident=resident)


def _moments(problem: Moments, plan: Planner) -> None:
    with _in_rows(plan, problem) as p:
        items = _items(view := _view(p.x), False, plan)
        with in_parts(plan, p.x, p.moments, items.sweep.parts) as parts:
            launch(plan, _kernel(view, False, "norm.moments")(), items.sweep.blocks, _rows(p.x, p.x), items, parts)


def _forward(problem: BatchNorm, whole: bool, plan: Planner) -> None:
    with _in_rows(plan, problem) as p:
        dtype, wide, moments = p.x.dtype, p.mean.dtype, p.moments
        if p.training and not whole and not moments:
            moments = plan.scratch((2, p.mean.size), wide)
            _moments(Moments(x=p.x, moments=moments), plan)
        known = rows_of(moments) if moments else []
        view = _view(p.x, p.y, p.residual, p.mean, p.rstd, p.running_mean, p.running_var, *known)
        items, count = _items(view, whole, plan), p.x.size // view.channels
        x, residual, y = (_rows(images, p.x) for images in (p.x, p.residual, p.y))
        scalars = (real(value, dtype) for value in (p.momentum, p.eps, count / max(count - 1, 1)))
        running = PerChannel.of(p.running_mean, dtype), PerChannel.of(p.running_var, dtype)
        batch = *(known or (Null(wide),) * 2), p.x, Runs.of(view.outer, x.step, view.inner)
        statistics = Statistics._make((p.mean, p.rstd, *running, *scalars, *batch))
        phase = "running" if not p.training else "whole" if whole else "map"
        kernel = _kernel(view, whole, "norm.forward")(phase, p.activation.formula)
        epilogue = Epilogue.of(dtype, p)._replace(scales=PerChannel.of(p.weight, dtype))
        launch(plan, kernel, items.sweep.blocks, x, residual, y, items, statistics, epilogue)


def _slopes(problem: BatchNormBackward) -> tuple[Slopes, tuple[str, bool]]:
    """And what is compiled in of them."""
    dy, x, y = (_rows(images, problem.x) for images in (problem.dy, problem.x, problem.y))
    affine = Affine.of(problem, problem.activation.gradient_arguments)
    return Slopes(dy, x, y, affine), (problem.activation.formula, problem.y is not None)


def _backward(problem: BatchNormBackward, whole: bool, plan: Planner) -> None:
    with _in_rows(plan, problem) as p:
        dtype, wide, view = p.x.dtype, p.mean.dtype, _view(p.x, p.dy, p.y, p.dx, p.dresidual, p.mean, p.rstd)
        items, kernel = _items(view, whole, plan), _kernel(view, whole, "norm.backward")
        sums: Any = Null(wide)
        if not whole:
            (slopes, options), early = _slopes(p), p.y and p.dresidual
            parts, sums = (plan.scratch((count, 2, view.channels), wide) for count in (items.sweep.parts, 1))
            launch(plan, kernel("reduce", *options), items.sweep.blocks, slopes, parts, items, _rows(early, p.x))
            add_parts(plan, parts, sums)
            if early:  # The second pass reads it in place of both `dy` and `y`.
                p = replace(p, dy=early, y=None, dresidual=None, activation=IDENTITY)
        (slopes, options), share = _slopes(p), real(view.channels / p.x.size if p.training else 0, dtype)
        targets = PerChannel.of(p.dweight, dtype), PerChannel.of(p.dbias, dtype)
        gradients = Gradients(_rows(p.dx, p.x), _rows(p.dresidual, p.x), *targets, share)
        arguments = slopes, sums, items, gradients, _rows(None, p.x)
        launch(plan, kernel("whole" if whole else "map", *options), items.sweep.blocks, *arguments)
