"""Planning a Transform that turns its tiles in shared memory."""

from __future__ import annotations

from numdnn.backend import ITEMSIZES, Planner, Tensor, coalesce
from numdnn.backend.problems.elementwise import Transform

from ...arguments import Long, real
from ...gpu import launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.vectors import as_bits, full_lanes, lanes_along
from .geometry import THREADS, TILE, Span, Strided, steps_of

_RANK = 4
_SHORTEST = 16  # Of the sides of a transposition.


def turned(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Views in which `y` is adjacent along the last axis but one and `x` along the last, if both are long enough."""
    y, x = coalesce(*(tensor.permute(*y.order) for tensor in (y, x)))
    axis = next((axis for axis in range(x.ndim - 1) if x.strides[axis] == 1 and x.shape[axis] >= _SHORTEST), None)
    if axis is None or y.strides[-1] != 1 or x.strides[-1] in (0, 1) or y.shape[-1] < _SHORTEST:
        return None
    order = [*(other for other in range(y.ndim) if other != axis), axis]
    return y.permute(*order), x.permute(*order)


def plan_transpose(problem: Transform, y: Tensor, x: Tensor, plan: Planner) -> None:
    y, x = (as_bits(y), as_bits(x)) if problem.is_copy else (y, x)
    dtype = y.dtype if problem.is_copy else "float64" if "float64" in (x.dtype, y.dtype) else "float32"
    most = full_lanes(y, x)
    options = (dtype, lanes_along(-1, x, most=most), lanes_along(-2, y, most=most), not problem.is_copy)
    kernel = Kernel("elementwise.transpose.tiles", options, THREADS, 1, TILE * (TILE + 1) * ITEMSIZES[dtype])
    span = Span.of([*y.shape[:-2], *(ceil_div(size, TILE) for size in y.shape[-2:])], _RANK)
    arrays = (
        Strided(t, steps_of([*t.strides[:-2], *(step * TILE for step in t.strides[-2:])], _RANK), (), Long(across))
        for t, across in ((y, y.strides[-1]), (x, x.strides[-2]))
    )
    sizes = Long(y.shape[-1]), Long(y.shape[-2])
    launch(plan, kernel, span.items, *arrays, span, sizes, real(problem.scale, dtype), problem.accumulate)
