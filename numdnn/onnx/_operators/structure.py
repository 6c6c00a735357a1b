"""Constants, shapes and branches. Nothing here is left to do when a plan runs, but for a Range's arithmetic."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...backend import FLOATS, Tensor
from ...backend.expr import INDEX, cast
from ...backend.planner import scratch
from .._folding import known
from .._lowering import lowering
from .._table import Body, operator
from .._values import listed, require, values


@operator()
def Constant(
    value: Any = None, value_float: Any = None, value_floats: Any = None, value_int: Any = None, value_ints: Any = None
) -> Tensor:
    if value:
        return replace(value)
    reals, integers = (
        one if many is None else many for one, many in ((value_float, value_floats), (value_int, value_ints))
    )
    return known(np.array(integers, np.int64) if reals is None else np.array(reals, np.float32))


@operator()
def ConstantOfShape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (value or known(np.float32(0))).reshape().broadcast(listed(shape))


@operator()
def Range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    (first,), (end,), (step,) = map(listed, (start, limit, delta))
    require(step, "its delta is 0")
    count = math.ceil((end - first) / step) if start.dtype in FLOATS else -((first - end) // step)
    place = cast(INDEX, "float64") if start.dtype in FLOATS else INDEX
    return lowering().map(scratch((max(count, 0),), start.dtype), lambda: place * step + first)


@operator()
def Shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return known(np.array(x.shape[start:end], np.int64))


@operator()
def Size(x: Tensor) -> Tensor:
    return known(np.int64(x.size))


@operator()
def NonZero(x: Tensor) -> Tensor:
    """Of constants and shapes, as older exports have it for a Range."""
    return known(np.argwhere(values(x)).T)


@operator()
def Identity(x: Tensor) -> Tensor:
    return x


@operator()
def If(condition: Tensor, then_branch: Body, else_branch: Body) -> list[Tensor]:
    (holds,) = listed(condition)
    return lowering().walk(then_branch if holds else else_branch, {})
