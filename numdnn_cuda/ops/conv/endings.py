"""Preparing a convolution's epilogue, for the kernels that serve floats and bytes alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from numdnn.backend import Planner, Tensor
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.elementwise import Transform
from numdnn.backend.problems.quantized import QuantizedConv

from ...gpu import launch
from ...kernel import Kernel
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.quantized_geometry import Requantization, Scaling
from ...skeletons.orders import order_of
from ...target import WARP
from ..elementwise import fill
from .roles import FILTERS_LAST, with_plain_epilogue


@contextmanager
def with_ending(plan: Planner, problem: Conv) -> Iterator[tuple[Conv, Any, Any]]:
    """For a kernel that pads with zeros: the problem to give it, what to compile in, and its epilogue."""
    if isinstance(problem, QuantizedConv):
        with plan.dense(_without_padding(plan, problem), bias=None, scales=None) as q:
            yield q, Requantization.of(q), Scaling.of(q, _corrections(plan, q))
    else:
        with with_plain_epilogue(plan, problem) as p:
            yield p, p.activation.formula, Epilogue.of(p.x.dtype, p)


def _without_padding(plan: Planner, problem: QuantizedConv) -> QuantizedConv:
    """Padding stands for zero. Where that is not the byte 0, it becomes a part of a copy of `x`."""
    x, window = problem.x, problem.window
    if not (problem.x_zero_point and any((*window.before, *window.after))):
        return problem
    extent = map(sum, zip(x.shape[2:], window.before, window.after, strict=True))
    order = order_of(x)
    padded = inner = plan.scratch((*x.shape[:2], *extent), x.dtype, order)
    for axis, before in enumerate(window.before, 2):
        inner = inner.slice(axis, before, x.shape[axis])
    fill(plan, padded, problem.x_zero_point)
    plan.run(Transform(x=x, y=inner))
    return replace(problem, x=padded, window=window._replace(before=(0, 0, 0), after=(0, 0, 0)))


def _corrections(plan: Planner, problem: QuantizedConv) -> Tensor | None:
    """What the zero point of `x` takes from each channel's sums."""
    weight, zero_point, filters = problem.weight, problem.x_zero_point, problem.y.shape[1]
    if not zero_point:
        return None

    def add_up(totals: Tensor) -> None:
        dense = weight
        if not (weight.is_dense() or weight.is_dense(FILTERS_LAST)):
            dense = plan.copy(weight, FILTERS_LAST)
        kernel = Kernel("epilogue.quantized.corrections", (), WARP)
        launch(plan, kernel, filters, dense, totals, math.prod(weight.shape[2:]), zero_point)

    return plan.pack(weight, ("corrections", zero_point), plan.scratch((filters,), "int32"), add_up)
