"""Matrix products. One whose `b` has no batch is a 1×1 convolution, or the weight gradient of one."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.matmul import Matmul

from ...device import CpuDevice
from ...launch import Absent, Private, Work, launch, threads_of
from ...skeletons.blocking import ceil_div, channel_vector, cut, cut_into
from ...skeletons.epilogue import epilogue
from ...variants import Shape
from .. import conv
from ..conv.gemm import tile_for
from ..conv.geometry import CHAIN, Filters
from .geometry import Product, Stack

_BLOCK_TILES = 40  # Beyond this, more reuse of a slab gains nothing.
_ITEMS_PER_THREAD = 8
_WIDENING_COLUMNS = 128  # Each panel would convert a half-precision `a` again, which takes as long as its products.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    assert isinstance(problem, Matmul)
    if convolution := problem.as_convolution():
        yield from conv.propose(convolution, device)
        return
    shape = tile_for(device.variant, problem.y.shape[-1], accumulator_dtype(problem.y.dtype))
    yield Candidate(f"gemm/batch/{shape}", partial(_tiles, problem, shape))


def _stack(matrices: Tensor | None) -> Stack:
    return Stack(*((0,) * 5 + (matrices.strides if matrices else ()))[-5:])


def _tiles(problem: Matmul, shape: Shape, plan: Planner) -> None:
    (*batch, height, width), dtype = problem.y.shape, accumulator_dtype(problem.y.dtype)
    if problem.a.dtype != dtype and width >= _WIDENING_COLUMNS:
        problem = replace(problem, a=plan.copy(problem.a, dtype=dtype))
    apart = [name for name, t in problem.tensors.items() if name in ("residual", "y") and t.strides[-1] != (width > 1)]
    with plan.staged(problem, **dict.fromkeys(apart)) as p:
        rows, matrices = cut(height, _BLOCK_TILES * shape.rows, shape.rows), math.prod(batch)
        wanted = ceil_div(_ITEMS_PER_THREAD * threads_of(plan), matrices * rows.blocks)
        columns, slabs = cut_into(width, wanted, shape.columns), cut(p.a.shape[-1], CHAIN)
        stacks = map(_stack, (p.a, p.b, p.residual, p.y))
        filters = Filters(0, p.b.strides[-1] if width > 1 else 1, p.b.strides[-2], ())
        g = Product._make((*(1, 1, *batch)[-2:], *stacks, filters, epilogue(p), rows, columns, slabs))
        work = Work(matrices * rows.blocks * columns.blocks, p.bytes_moved, p.flops)
        tensors = [p.a, p.b, channel_vector(plan, p.bias, p.y), p.residual or Absent(p.y.dtype), p.y]
        room = [Private(count * shape.columns, dtype) for count in (rows.block, slabs.block + shape.lanes)]
        launch(plan, "matmul.tiles", (shape, dtype, p.activation.formula), work, g, [*tensors, *room])
