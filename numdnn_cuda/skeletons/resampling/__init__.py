"""Planning on the resampling skeleton, in which each pixel of a target gathers some pixels of a source."""

from __future__ import annotations

import math
from typing import Any

from numdnn.backend import Planner, Tensor

from ...arguments import Divisor, Long, check_counts
from ...gpu import launch
from ...kernel import Kernel
from ..blocking import ceil_div
from ..reduction import THREADS, Reduction
from .geometry import Grids

_REPEATS, _SCALAR_REPEATS = 4, 8  # Loads that a thread has under way.


def launch_resampling(
    plan: Planner, factory: str, options: Any, wide: str, last: bool, source: Tensor, target: Tensor, *arguments: Any
) -> None:
    """`factory(wide, lanes, repeats, threads, *options)` takes the two dense tensors, their Grids and `arguments`."""
    outer, inner = source.shape[:2] if last else (math.prod(source.shape[:2]), 1)
    check_counts(inner)
    lanes = Reduction.of((1, inner, 1), *sorted((source, target), key=lambda tensor: -tensor.itemsize)).lanes
    repeats = 1 if wide == "float64" else _REPEATS if lanes > 1 else _SCALAR_REPEATS
    items = ceil_div(outer, repeats) * (target.size // (outer * lanes))
    extents: Any = tuple(map(Divisor.of, target.shape[2:])), source.shape[2:]
    steps = Long(target.size // outer), Long(source.size // outer)
    g = Grids(items, Long(outer), Divisor.of(inner // lanes), extents[0], extents[1], *steps)
    kernel = Kernel(factory, (wide, lanes, repeats, THREADS, *options), THREADS)
    launch(plan, kernel, ceil_div(items, THREADS), source, target, g, *arguments)
