"""Copies whose sizes are whole vectors, which is all that the tensor cores' kernels read.

Along the inner axis both operands are padded with zeros, so that no zero meets an infinity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from numdnn.backend import Planner, Proposals, Tensor
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.elementwise import Transform, Zero
from numdnn.backend.problems.matmul import Matmul, runs_along

from ...gpu import Gpu, gpu_of
from ...skeletons.blocking import round_up
from ...target import WIDEST
from .. import conv
from ..conv.roles import build_named


def room_for(matrices: Tensor, shape: Sequence[int]) -> Tensor:
    """Scratch in which the same axis is adjacent."""
    axes = range(len(shape))
    is_turned = len(shape) > 1 and runs_along(matrices, 0)
    return Planner.scratch(shape, matrices.dtype, (*axes[:-2], axes[-1], axes[-2]) if is_turned else None)


def padded(plan: Planner, source: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy with zeros after each axis. That of a constant is kept."""

    def fill(room: Tensor) -> None:
        for axis, size in enumerate(source.shape):
            if size < shape[axis]:
                plan.run(Zero(y=room.slice(axis, size, shape[axis] - size)))
        plan.run(Transform(x=source, y=room.view(source.shape, room.strides)))

    return plan.pack(source, "padded", room_for(source, shape), fill)


def _enlarged(problem: Matmul, enlarge: Callable[[Tensor, Sequence[int]], Tensor]) -> Matmul:
    """A convolution needs whole vectors of depth and of columns, and a weight gradient of rows and of columns."""
    (*batch, height, width), depth, run = problem.y.shape, problem.a.shape[-1], WIDEST // problem.y.itemsize
    rows, inner, columns = (round_up(size, run) for size in (height, depth, width))
    rows, inner = (height, inner) if isinstance(problem.as_convolution(), Conv) else (rows, depth)
    b, result = problem.b.view((depth, width), problem.b.strides[-2:]), (*batch, rows, columns)
    shapes = {"a": (*batch, rows, inner), "b": (inner, columns), "bias": (columns,), "residual": result, "y": result}
    tensors = problem.tensors | {"b": b}
    changes = {name: enlarge(t, shapes[name]) for name, t in tensors.items() if name != "y" and t.shape != shapes[name]}
    changes["b"] = changes.get("b", b).broadcast((*batch, inner, columns))
    if result == problem.y.shape:
        return problem.with_tensors(changes)
    return replace(problem.with_tensors(changes), y=Planner.scratch(result, problem.y.dtype), accumulate=False)


def stand_in(problem: Matmul) -> Matmul | None:
    """The layouts of the padded problem, if there is anything to pad."""
    whole = _enlarged(problem, room_for)
    return None if whole == problem else whole


def offers(whole: Matmul, gpu: Gpu) -> Proposals:
    convolution = whole.as_convolution()
    assert convolution is not None
    return conv.propose(convolution, gpu)


def build(problem: Matmul, name: str, plan: Planner) -> None:
    whole = _enlarged(problem, lambda tensor, shape: padded(plan, tensor, shape))
    build_named(offers(whole, gpu_of(plan)), name, plan)
    if whole.y.shape != problem.y.shape:
        corner = whole.y.view(problem.y.shape, whole.y.strides)
        plan.run(Transform(x=corner, y=problem.y, accumulate=problem.accumulate))
