"""Matrix products. One whose `b` has no batch is a 1×1 convolution, or the weight gradient of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal, Tensor, accumulator_dtype
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.matmul import Matmul

from ...device import CpuDevice
from ...encoding import CACHE_LINE
from ...launch import Absent, Private, Work, launch, threads_of
from ...skeletons.blocking import ceil_div, channel_vector, cut, cut_into
from ...skeletons.epilogue import epilogue
from ...skeletons.geometry import Cut
from ...variants import Shape, Variant
from .. import conv
from ..conv.gemm import packed_panels, tile_for
from ..conv.geometry import LONGEST_RUN, Filters
from .geometry import BAND, Product, Stack

_BLOCK_TILES = 40  # Beyond this, more reuse of a slab gains nothing.
_ITEMS_PER_THREAD = 8
_FEW_ROWS = 16  # With more, packing `b` pays.
_FEWEST_VECTORS = 4  # Of a dot product, whose lanes must then be added up.
_DOT_COLUMNS = 64  # Of an item.
_SWEPT_SUMS = 4096  # Of an item, which stay in the level 1 cache.
_DEEPEST_SWEEP = 1 << 16  # A weight gradient's kernel shares out a longer sum.
_STREAMED_BYTES = 1 << 18  # Smaller weights may well be in the cache.
_STREAMED_DEPTH = 64  # Of a slab, which then stays in the level 1 cache.
_WIDENING_COLUMNS = 128  # Each panel would convert a half-precision `a` again, which takes as long as its products.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    assert isinstance(problem, Matmul)
    unpacked = _in_place(problem, device.variant)
    if (convolution := problem.as_convolution()) is None:
        shape = tile_for(device.variant, problem.y.shape[-1], accumulator_dtype(problem.y.dtype))
        return [unpacked, Candidate(f"gemm/batch/{shape}", partial(_tiles, problem, shape))]
    # Unlike an image's channels, a linear layer's inputs are seldom zero for a whole tile.
    packed = sorted(conv.propose(convolution, device), key=lambda offer: offer.name.startswith("sparse"))
    if not problem.b.constant:
        return [unpacked, *packed]
    streaming = [_streaming(problem, convolution.weight, device.variant)] if isinstance(convolution, Conv) else []
    return [*streaming, *packed, unpacked]


def _streaming(problem: Matmul, weight: Tensor, variant: Variant) -> Candidate | Refusal:
    """A convolution's tile fetches one cache line in each step, so a few wide ones use weights faster than that."""
    shape = tile_for(variant, problem.y.shape[-1], accumulator_dtype(problem.y.dtype))
    is_starved = ceil_div(problem.y.shape[-2], shape.rows) * CACHE_LINE < shape.vectors * variant.vector_bytes
    if is_starved and problem.y.ndim == 2 and problem.b.nbytes >= _STREAMED_BYTES:
        return Candidate(f"stream/{shape}", partial(_stream, problem, weight, shape))
    return Refusal("stream", "needs a large b, and fewer tiles of rows than a tile has cache lines across")


def _in_place(problem: Matmul, variant: Variant) -> Candidate | Refusal:
    """For so few rows that packing `b` would take longer than multiplying by it."""
    if problem.y.shape[-1] < problem.y.shape[-2] and problem.bias is None:
        problem = problem.transposed()
    a, b, dtype = problem.a, problem.b, accumulator_dtype(problem.y.dtype)
    (height, depth), (tile_rows, vectors), lanes = a.shape[-2:], variant.tiles[0], variant.lanes(dtype)
    is_cached = math.prod(b.shape[-2:]) * b.itemsize <= variant.cache_bytes
    if height <= _FEW_ROWS and a.strides[-1] == b.strides[-2] == 1 and depth >= _FEWEST_VECTORS * lanes:
        rows, columns = (1, 8) if height == 1 else (4 if tile_rows * vectors > 16 else 2, 4)
        return Candidate(f"dots/{rows}x{columns}", partial(_dots, problem, rows, columns, lanes))
    shape = variant.shape(1 if height == 1 else 4, vectors, dtype)
    is_few = height <= (shape.rows if is_cached else _FEW_ROWS) and depth <= _DEEPEST_SWEEP
    if is_few and b.strides[-1] == 1 and b.shape[-1] >= shape.columns:
        return Candidate(f"sweep/{shape}", partial(_sweep, problem, shape))
    return Refusal("dots", "like sweep, it needs a few rows, and long lines of adjacent elements in b")


def _stack(matrices: Tensor | None) -> Stack:
    return Stack(*((0,) * 5 + (matrices.strides if matrices else ()))[-5:])


def _with_dense_rows(plan: Planner, problem: Matmul) -> AbstractContextManager[Matmul]:
    written = {"residual": problem.residual, "y": problem.y}
    apart = [name for name, t in written.items() if t and t.shape[-1] > 1 and t.strides[-1] != 1]
    return plan.staged(problem, **dict.fromkeys(apart))


def _launch(
    plan: Planner, p: Matmul, kernel: str, options: Any, cuts: Sequence[Cut], *room: Private, b: Tensor | None = None
) -> None:
    """`cuts` are of the rows, the columns and the depth. `b` is the problem's, packed."""
    (*batch, _, width), stacks = p.y.shape, map(_stack, (p.a, p.b, p.residual, p.y))
    filters = Filters(0, p.b.strides[-1] if width > 1 else 1, p.b.strides[-2], ())
    g = Product._make((*(1, 1, *batch)[-2:], *stacks, filters, epilogue(p), *cuts))
    work = Work(math.prod(batch) * g.rows.blocks * g.columns.blocks, p.bytes_moved, p.flops)
    tensors = [p.a, b or p.b, channel_vector(plan, p.bias, p.y), p.residual or Absent(p.y.dtype), p.y]
    launch(plan, kernel, (*options, accumulator_dtype(p.y.dtype), p.activation.formula), work, g, [*tensors, *room])


def _widened(plan: Planner, problem: Matmul) -> Matmul:
    dtype = accumulator_dtype(problem.y.dtype)
    pays = problem.a.dtype != dtype and problem.y.shape[-1] >= _WIDENING_COLUMNS
    return replace(problem, a=plan.copy(problem.a, dtype=dtype)) if pays else problem


def _tiles(problem: Matmul, shape: Shape, plan: Planner) -> None:
    (*batch, height, width), dtype = problem.y.shape, accumulator_dtype(problem.y.dtype)
    rows, slabs = cut(height, _BLOCK_TILES * shape.rows, shape.rows), cut(problem.a.shape[-1], LONGEST_RUN)
    wanted = ceil_div(_ITEMS_PER_THREAD * threads_of(plan), math.prod(batch) * rows.blocks)
    room = (Private(count * shape.columns, dtype) for count in (rows.block, slabs.block + shape.lanes))
    with _with_dense_rows(plan, _widened(plan, problem)) as p:
        _launch(plan, p, "matmul.tiles", [shape, False], (rows, cut_into(width, wanted, shape.columns), slabs), *room)


def _stream(problem: Matmul, weight: Tensor, shape: Shape, plan: Planner) -> None:
    """`weight` is `b` as the convolution has it, whose packed form this shares."""
    (height, width), depth, panels = problem.y.shape, problem.a.shape[1], packed_panels(plan, weight, shape.columns)
    slabs = cut(depth, min(max(depth // LONGEST_RUN, _STREAMED_DEPTH), LONGEST_RUN))  # Their sums are a run too.
    cuts = cut_into(height, 1, shape.rows), cut(width, shape.columns, shape.columns), slabs
    room = Private(cuts[0].block * shape.columns, panels.dtype), Private(0, panels.dtype)
    with _with_dense_rows(plan, _widened(plan, problem)) as p:
        _launch(plan, p, "matmul.tiles", [shape, True], cuts, *room, b=panels)


def _dots(problem: Matmul, rows: int, columns: int, lanes: int, plan: Planner) -> None:
    (height, width), dtype = problem.y.shape[-2:], accumulator_dtype(problem.y.dtype)
    slabs = cut(problem.a.shape[-1], LONGEST_RUN * lanes, lanes)
    cuts = cut_into(height, 1, rows), cut(width, _DOT_COLUMNS, columns), slabs
    with _with_dense_rows(plan, problem) as p:
        _launch(plan, p, "matmul.dots", (rows, columns, lanes), cuts, Private(cuts[0].block * cuts[1].block, dtype))


def _sweep(problem: Matmul, shape: Shape, plan: Planner) -> None:
    (*batch, height, width), dtype = problem.y.shape, accumulator_dtype(problem.y.dtype)
    rows = cut_into(height, 1, shape.rows)
    blocks = max(ceil_div(width * rows.block, _SWEPT_SUMS), ceil_div(threads_of(plan), math.prod(batch)))
    cuts = rows, cut_into(width, blocks, shape.columns), cut(problem.a.shape[-1], LONGEST_RUN * BAND, BAND)
    with _with_dense_rows(plan, problem) as p:
        _launch(plan, p, "matmul.sweep", [shape], cuts, *[Private(rows.block * cuts[1].block, dtype)] * 2)
