"""Sums, and what is made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...._graph.builder import power
from ....backend import FLOATS, Expr, Tensor, accumulator_dtype
from ....backend.expr import apply, cast, type_for
from ....backend.planner import scratch
from ..site import Site, require, rule
from .pointwise import sqrt


def _kept(x: Tensor, axes: Sequence[int] | None) -> tuple[int, ...]:
    """The shape of a sum over `axes`, or over all, with ones in their place."""
    summed = {axis % max(x.ndim, 1) for axis in axes or range(x.ndim)}
    return tuple(1 if axis in summed else size for axis, size in enumerate(x.shape))


def _wide_sum(site: Site, shape: tuple[int, ...], function: Callable[..., Expr], *inputs: Tensor) -> Tensor:
    return site.sum(scratch(shape, accumulator_dtype(site.result.dtype)), function, *inputs)


@rule("sum.default sum.dim_IntList")
def total(site: Site, x: Tensor, *others: Any) -> None:
    require(site.result.dtype in FLOATS or x.dtype not in FLOATS, "it sums floats as integers")
    require(site.result.dtype != "bool", "it sums to a bool")
    site.sum(site.result.reshape(*_kept(x, others[0] if others[1:] else None)), lambda x: x, x)


@rule("mean.default mean.dim")
def mean(site: Site, x: Tensor, *others: Any) -> None:
    y = site.result.reshape(*_kept(x, others[0] if others[1:] else None))
    site.map(y, lambda total: total / (x.size // y.size), _wide_sum(site, y.shape, lambda x: x, x))


@rule("var.correction var_mean.correction std.correction std_mean.correction")
def variance(site: Site, x: Tensor, axes: Any, correction: float | None, _: bool) -> None:
    y, *others = (result.reshape(*_kept(x, axes)) for result in site.results)
    count, root = x.size // y.size, sqrt if "std" in str(site.node.target) else lambda x: x
    freedom = max(count - (1 if correction is None else correction), 0)
    totals = _wide_sum(site, y.shape, lambda x: x, x)
    squares = _wide_sum(site, y.shape, lambda x, total: power(x - total / count, 2), x, totals)
    site.map(y, lambda total: root(total / freedom), squares)
    for centre in others:
        site.map(centre, lambda total: total / count, totals)


@rule("linalg_vector_norm norm.ScalarOpt_dim")
def vector_norm(site: Site, x: Tensor, order: float, axes: Any, *_: Any) -> None:
    require(order in (1, 2), "its order is not 1 or 2")
    y = site.result.reshape(*_kept(x, axes))
    totals = _wide_sum(site, y.shape, lambda x: power(apply("absolute", cast(x, type_for(y.dtype))), order), x)
    site.map(y, lambda total: power(total, 1 / order), totals)
