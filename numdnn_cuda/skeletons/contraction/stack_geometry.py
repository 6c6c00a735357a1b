"""A batch of matrices of halves, as Hopper's copy engine reads and writes it."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import Tensor

from ...tensor_map import TensorMap

BATCH_AXES = 3


class Stack(NamedTuple):
    layout: Any  # A tensor map, whose boxes lie within one matrix.
    moves: tuple[int, ...]  # For each axis of the batch: 0 if it is broadcast, and otherwise 1.

    @classmethod
    def of(cls, matrices: Tensor, rows: int) -> Stack:
        own, missing = distinct(matrices), BATCH_AXES + 2 - matrices.ndim
        view = own.view((1,) * missing + own.shape, (0,) * missing + own.strides)
        return cls(TensorMap(view, rows, axis=BATCH_AXES), tuple(int(size > 1) for size in view.shape[:BATCH_AXES]))


def distinct(matrices: Tensor) -> Tensor:
    """Without the repeats of a batch that is broadcast."""
    batch = (size if step else 1 for size, step in zip(matrices.shape[:-2], matrices.strides, strict=False))
    return matrices.view((*batch, *matrices.shape[-2:]), matrices.strides)
