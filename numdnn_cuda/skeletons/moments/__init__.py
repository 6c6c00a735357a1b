"""Each channel's mean and variance, from the parts that a norm's first pass or a convolution leaves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from numdnn.backend import Planner, Tensor, accumulator_dtype

from ...arguments import Long, Null
from ...gpu import launch
from ..reduction import THREADS, Reduction
from .geometry import Parts


def rows_of(tensor: Tensor) -> list[Tensor]:
    return [tensor.slice(0, row, 1) for row in range(tensor.shape[0])]


@contextmanager
def in_parts(plan: Planner, images: Tensor, moments: Tensor | None, count: int) -> Iterator[Parts]:
    """The block plans to fill `count` parts, none of them empty. Without `moments` they are null."""
    wide, channels = accumulator_dtype(images.dtype), images.shape[1]
    if moments is None:
        yield Parts(Null(wide), Null(wide), Null(wide), channels)
        return
    counts, means, squares = (plan.scratch((count, channels), wide) for _ in range(3))
    yield (parts := Parts(counts, means, squares, channels))
    view = Reduction(wide, count, channels, 1, 1)
    items = view.in_parts(1, 2 if count > THREADS else 8)
    arguments = parts, items, *rows_of(moments), Long(images.size // channels)
    launch(plan, view.kernel("moments.merge"), items.sweep.blocks, *arguments)
