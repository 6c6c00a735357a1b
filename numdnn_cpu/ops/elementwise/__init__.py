"""Copies, conversions, and Exprs."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal, Tensor, coalesce
from numdnn.backend.problems.elementwise import Map, MapEach, Reduce, Transform, Zero

from ...device import CpuDevice
from ...launch import Work, launch, variant_of
from ...program import MOST_POINTERS
from ...skeletons.blocking import ITEM_ELEMENTS, cut
from ...variants import Shape
from . import maps
from .geometry import Copy

_VECTORS = 2
_COLOURS = 3
_MOST_TENSORS = MOST_POINTERS - 4  # The others are the index, and a sum's.
_TRANSPOSED_COLUMNS = 64  # A block of that many rows of `x` is read as that many streams.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Transform):
        yield Candidate("transform", partial(_transform, problem))
    elif isinstance(problem, Zero):
        yield Candidate("zero", partial(_zero, problem))
    elif isinstance(problem, Map | Reduce | MapEach):
        parts = problem.maps() if isinstance(problem, MapEach) else [problem]  # A launch costs little here.
        if len(parts[0].tensors) > _MOST_TENSORS:
            yield Refusal(problem.op, f"takes at most {_MOST_TENSORS} tensors")
        else:
            yield Candidate("reduce" if isinstance(problem, Reduce) else "map", partial(maps.build, parts))


def _in_order_of(lead: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return coalesce(*(maps.as_bytes(tensor).permute(*lead.order) for tensor in (lead, *others)))


def _transform(problem: Transform, plan: Planner) -> None:
    y, x = _in_order_of(problem.y, problem.x)
    copy(plan, x, y, problem.scale, problem.accumulate)


def _zero(problem: Zero, plan: Planner) -> None:
    (y,) = _in_order_of(problem.y)
    copy(plan, y.slice(y.ndim - 1, 0, 0), y)


def copy(plan: Planner, x: Tensor, y: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
    """Transform, where the last axis is `y`'s innermost. On that axis `x` may be shorter, and zeros follow it."""
    x_column, y_column = (1 if tensor.shape[-1] == 1 else tensor.strides[-1] for tensor in (x, y))
    outer_x, outer_y = coalesce(*(tensor.view(y.shape[:-1], tensor.strides[:-1]) for tensor in (x, y)))
    adjacent = [axis for axis, step in enumerate(outer_x.strides) if abs(step) == 1]
    transposes = bool(adjacent) and y_column == 1 and x_column not in (0, 1)
    row_axis = adjacent[-1] if transposes else outer_x.ndim - 1
    height = outer_x.shape[row_axis]
    if outer_x.strides[row_axis] < 0:
        outer_x, outer_y = (tensor.slice(row_axis, height - 1, height, -1) for tensor in (outer_x, outer_y))
    outer = [axis for axis in reversed(range(outer_x.ndim)) if axis != row_axis]

    computes = scale != 1 or accumulate or x.dtype != y.dtype
    dtype = ("float64" if "float64" in (x.dtype, y.dtype) else "float32") if computes else x.dtype
    shape = variant_of(plan).shape(1, _VECTORS, dtype)
    columns = cut(
        y.shape[-1], _TRANSPOSED_COLUMNS if transposes and height > shape.lanes else ITEM_ELEMENTS, shape.columns
    )
    rows = cut(height, ITEM_ELEMENTS // columns.block, shape.lanes if transposes else 1)
    geometry = Copy(
        rows,
        columns,
        read=x.shape[-1],
        x_row=outer_x.strides[row_axis],
        x_column=x_column,
        y_row=outer_y.strides[row_axis],
        y_column=y_column,
        axes=len(outer),
        sizes=tuple(outer_x.shape[axis] for axis in outer),
        x_strides=tuple(outer_x.strides[axis] for axis in outer),
        y_strides=tuple(outer_y.strides[axis] for axis in outer),
        scale=scale,
        accumulate=accumulate,
    )
    work = Work(math.prod(geometry.sizes) * rows.blocks * columns.blocks, x.nbytes + y.nbytes)
    factory, tile = ("copy_transposing", shape.lanes) if transposes else ("copy_rows", shape)
    if transposes and geometry.y_row == geometry.read == columns.size == _COLOURS:
        factory, tile = "copy_interleaving", Shape(_COLOURS, 1, shape.lanes)
    launch(plan, f"elementwise.{factory}", (tile, dtype, computes), work, geometry, [outer_x, outer_y])
