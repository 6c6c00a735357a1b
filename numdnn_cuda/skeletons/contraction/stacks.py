"""Copies for the matrices that a Stack cannot describe where they lie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from numdnn.backend import Planner, Tensor
from numdnn.backend.problems.elementwise import Transform

from ...target import WIDEST
from ..blocking import round_up
from .stack_geometry import distinct


def is_stack(matrices: Tensor, written: bool = False) -> bool:
    """Whether a Stack can describe it. Rows that are written must be whole runs of 16 bytes."""
    own, run = distinct(matrices), WIDEST // matrices.itemsize
    steps = (step for size, step in zip(own.shape[:-1], own.strides, strict=False) if size > 1)
    has_rows = own.strides[-1] == 1 and not (written and own.shape[-1] % run)
    return has_rows and own.alignment == WIDEST and all(step > 0 and step % run == 0 for step in steps)


def _room_for(matrices: Tensor) -> Tensor:
    *others, width = matrices.shape
    pitch = round_up(width, WIDEST // matrices.itemsize)
    return Planner.scratch((*others, pitch), matrices.dtype).slice(matrices.ndim - 1, 0, width)


def as_stack(plan: Planner, matrices: Tensor) -> Tensor:
    """It, or a copy that a Stack can describe. That of a constant is kept."""
    if is_stack(matrices):
        return matrices
    own = distinct(matrices)
    copy = plan.pack(own, "stack", _room_for(own), lambda room: plan.run(Transform(x=own, y=room)))
    return copy.broadcast(matrices.shape)


@contextmanager
def into_stack(plan: Planner, matrices: Tensor, accumulate: bool = False) -> Iterator[Tensor]:
    """Where the block is to write a result, or what is to be added to it."""
    if is_stack(matrices, written=True) and not accumulate:
        yield matrices
        return
    yield (room := _room_for(matrices))
    plan.run(Transform(x=room, y=matrices, accumulate=accumulate))
