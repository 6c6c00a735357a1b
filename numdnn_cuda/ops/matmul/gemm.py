"""Batches of products, and those with too few tiles to fill the GPU, on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from numdnn.backend import Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.matmul import Matmul, runs_along, swapped

from ...arguments import Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import Matrix, Tile, Walk, group_steps
from ...skeletons.contraction.tiers import (
    LONGEST_RUN,
    KernelMaker,
    contract,
    mma_kernel,
    mma_tiles,
    portable_kernel,
    portable_tiles,
    ranked,
    refuse_mma,
    span_of,
)
from ...skeletons.epilogue.geometry import Epilogue
from ...target import WIDEST
from ..conv.padding import padded

_SMALLEST_TILE = 64 * 64
_DEEP_ON_TENSOR_CORES, _DEEP = 2048, 512  # From here on, one block's time is longer than a second launch's.
_THREADS = 256


def _refuse(problem: Matmul, gpu: Gpu) -> str:
    return refuse_mma(problem.y.dtype, problem.precision, 0, gpu)


def starves(problem: Matmul, gpu: Gpu) -> bool:
    """Whether it has so few tiles that most of the GPU would wait for them, unless the depth is split."""
    *batch, height, width = problem.y.shape
    side, deep = (16, _DEEP) if _refuse(problem, gpu) else (64, _DEEP_ON_TENSOR_CORES)
    tiles = math.prod(batch) * ceil_div(height, side) * ceil_div(width, 64)
    depth, room = problem.a.shape[-1], gpu.multiprocessors * 64 // side
    return (4 * tiles <= room and depth >= deep) or (2 * tiles <= room and depth >= 4 * deep)


def propose(problem: Matmul, gpu: Gpu, kind: str = "batch") -> Proposals:
    """The `kind` "split" offers only the best tile, and only where the depth would be split."""
    if problem.y.dtype == "float64":
        return
    *batch, height, width = problem.y.shape
    split = problem.a.shape[-1] if starves(problem, gpu) else 0
    rank, count = partial(ranked, math.prod(batch), height, width, split, gpu), None
    if kind == "split":
        count = int(problem.a.shape[-1] >= _DEEP and math.prod(problem.y.shape) <= _SMALLEST_TILE * gpu.multiprocessors)
    if reason := _refuse(problem, gpu):
        yield Refusal(f"gemm/mma/{kind}", reason)
    else:
        for tile in mma_tiles(rank, gpu)[:count]:
            yield Candidate(f"gemm/mma/{kind}/{tile}", partial(_build_mma, problem, tile))
    for tile in portable_tiles(rank, gpu)[:count] if reason or kind == "batch" else ():
        yield Candidate(f"gemm/portable/{kind}/{tile}", partial(_build, problem, tile, partial(portable_kernel, tile)))


def matrix_of(matrices: Tensor) -> Matrix:
    (*_, height, width), (*steps, down, across) = matrices.shape, matrices.strides
    walks = Walk.line(height, down), Walk.line(width, across)
    return Matrix(matrices, *walks, group_steps(*steps[::-1]), along_rows=runs_along(matrices, 0))


def with_plain_epilogue(plan: Planner, problem: Matmul) -> AbstractContextManager[Matmul]:
    """The problem with a contiguous bias, and a residual that lies as the output does."""
    residual, y = problem.residual, problem.y
    if residual is None or residual.strides == y.strides:
        return plan.dense(problem, bias=None)
    return plan.dense(problem, bias=None, residual=y.order, y=y.order)


def _in_runs(plan: Planner, operand: Tensor) -> Tensor:
    """The operand, or a copy in which its lines are 16-byte runs, of which the last is filled with zeros."""
    run, axis = WIDEST // operand.itemsize, operand.ndim - 1 - runs_along(operand, 0)
    if operand.has_vectors(axis, run):
        return operand
    sizes = [size if step else 1 for size, step in zip(operand.shape[:-2], operand.strides, strict=False)]
    distinct = operand.view((*sizes, *operand.shape[-2:]), operand.strides)
    shape = [size + -size % run * (at == axis) for at, size in enumerate(distinct.shape)]
    order = (*(at for at in range(operand.ndim) if at != axis), axis)
    copy = padded(plan, distinct, plan.scratch(shape, operand.dtype, order))
    return copy.view(operand.shape, copy.strides)


def _build_mma(problem: Matmul, tile: Tile, plan: Planner) -> None:
    a, b = _in_runs(plan, problem.a), swapped(_in_runs(plan, swapped(problem.b)))
    _build(replace(problem, a=a, b=b), tile, partial(mma_kernel, tile, False, gpu_of(plan)), plan)


def _build(problem: Matmul, tile: Tile, make: KernelMaker, plan: Planner) -> None:
    with with_plain_epilogue(plan, problem) as p:
        left, right, result, groups = matrix_of(p.a), matrix_of(swapped(p.b)), matrix_of(p.y), p.y.shape[-3::-1]
        depth, (height, width), formula = p.a.shape[-1], p.y.shape[-2:], p.activation.formula
        tiles = math.prod(groups) * ceil_div(height, tile.rows) * ceil_div(width, tile.columns)
        room = tile.resident * gpu_of(plan).multiprocessors
        span = span_of(left, right, tiles, max(room, tiles)) if depth >= _DEEP else depth
        if span >= depth:
            run = min(WIDEST // p.y.itemsize, LONGEST_RUN)
            lanes = run if all(tensor.has_vectors(-1, run) for tensor in (p.y, p.residual or p.y)) else 1
            kernel = make(left, right, lanes, formula)
            contract(plan, kernel, tile, (left, right, result), groups, depth, Epilogue.of(p.y.dtype, p))
            return
        parts = plan.scratch((count := ceil_div(depth, span), *p.y.shape), "float32")
        kernel, first = make(left, right, 1 if width % 4 else 4, "clamp"), parts.view(p.y.shape, parts.strides[1:])
        contract(plan, kernel, tile, (left, right, matrix_of(first)), groups, span, Epilogue.of(p.y.dtype))
        sizes = tuple(map(Divisor.of, (width, height, *groups, 1, 1)[:4]))
        kernel, ending = Kernel("matmul.add_parts", (p.y.dtype, formula), _THREADS), Epilogue.of(p.y.dtype, p)
        launch(plan, kernel, ceil_div(p.y.size, _THREADS), parts, count, p.y.size, sizes, result, ending)
