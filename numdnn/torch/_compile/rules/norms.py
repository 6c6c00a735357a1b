"""Batch, group, layer and RMS norms. PyTorch keeps their statistics apart, so these make the problems themselves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...._ops.spatial import Axes
from ....backend import Problem, Tensor, accumulator_dtype
from ....backend.expr import apply
from ....backend.planner import scratch
from ....backend.problems.group_norm import GroupNorm, GroupNormBackward
from ....backend.problems.layer_norm import LayerNorm, LayerNormBackward
from ....backend.problems.norm import BatchNorm, BatchNormBackward
from ..fused import RMS_NORM, RMS_NORM_BACKWARD
from ..site import Site, require, rule

aten = torch.ops.aten


def _run(site: Site, kind: type[Problem], **fields: Any) -> None:
    (problem := kind(**fields))._check()
    site.run(problem)


def _normalise(site: Site, kind: type[Problem], shape: tuple[int, ...], **fields: Any) -> None:
    """A forward problem, with statistics of `shape`. Some of PyTorch's are narrower, and in inference empty."""
    dtype = accumulator_dtype(site.result.dtype)
    statistics = [
        x.reshape(*shape) if x.size and x.dtype == dtype else scratch(shape, dtype) for x in site.results[1:3]
    ]
    _run(site, kind, mean=statistics[0], rstd=statistics[1], **fields)
    for wide, result in zip(statistics, site.results[1:3], strict=True):
        if result.size and result.dtype != dtype:
            site.recast(wide, result.reshape(*shape))


def _differentiate(site: Site, kind: type[Problem], mean: Tensor, rstd: Tensor, *shape: int, **fields: Any) -> None:
    dtype = accumulator_dtype(fields["x"].dtype)
    mean, rstd = (site.dense(site.original(x, dtype), dtype).reshape(*shape) for x in (mean, rstd))
    dweight, dbias = (tensor and tensor.reshape(tensor.size) for tensor in map(site.wanted, (1, 2)))
    _run(site, kind, mean=mean, rstd=rstd, dweight=dweight, dbias=dbias, **fields)


def _vectors(site: Site, **tensors: Tensor | None) -> dict[str, Any]:
    return {name: x and site.dense(x).reshape(x.size) for name, x in tensors.items()}


def _images(**tensors: Any) -> dict[str, Any]:
    return dict(zip(tensors, Axes.of(tensors["x"], 1, 0)(*tensors.values()), strict=True))


def _batch_norm(site: Site, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *others: Any) -> None:
    vectors = _vectors(site, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    attributes = dict(zip(("training", "momentum", "eps"), others, strict=True))
    _normalise(site, BatchNorm, x.shape[1:2], **_images(x=x, y=site.result), **vectors, **attributes)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_inference(site: Site, *arguments: Any) -> None:
    _batch_norm(site, *arguments[:5], False, *arguments[5:])


@rule("native_batch_norm.default _native_batch_norm_legit.default")
def batch_norm_undeclared(site: Site, *arguments: Any) -> None:
    require(not arguments[5] or arguments[3] is None, "it updates its arguments")
    _batch_norm(site, *arguments)


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(site: Site, *arguments: Any) -> None:
    _batch_norm(site, *arguments[:3], None, None, *arguments[3:])


@rule("_native_batch_norm_legit_functional")
def batch_norm_tracked(site: Site, *arguments: Any) -> None:
    """Results 3 and 4 are the new values of arguments 3 and 4."""
    running: list[Tensor | None] = [None, None]
    if not arguments[5] or site.users(3) or site.users(4):
        for place in (3, 4):
            old, new = arguments[place], site.results[place]
            running[place - 3] = site.results[place] = old if _replaces(site, place, old) else site.copy(old, new)
    _batch_norm(site, *arguments[:3], *running, *arguments[5:])


def _replaces(site: Site, place: int, old: Tensor) -> bool:
    """Whether the graph copies a result over its argument, which nothing else reads. Then it is updated in place."""
    argument: Any = site.node.args[place]
    readers = [user for user in argument.users if user is not site.node and user.op != "output"]
    copies = [user for user in site.users(place) if user.target is aten.copy_.default and user.args[0] is argument]
    return argument.op == "placeholder" and old.is_dense() and readers == copies != []


@contextmanager
def _input_gradient(site: Site, x: Tensor, rows: bool = False) -> Iterator[Tensor | None]:
    """Where to write it. PyTorch traces some as wide as the weight."""
    dx = site.wanted(0)
    if dx is None or (dx.dtype == x.dtype and (dx.is_dense() or not rows)):
        yield dx
    else:
        yield (own := scratch(x.shape, x.dtype, None if rows else dx.order))
        (site.recast if own.strides == dx.strides else site.copy)(own, dx)


@rule("native_batch_norm_backward")
def batch_norm_backward(site: Site, dy: Tensor, x: Tensor, weight: Any, *others: Any) -> None:
    running_mean, running_var, mean, rstd, training, eps, _ = others
    if not training:
        mean, rstd = running_mean, scratch(running_var.shape, accumulator_dtype(x.dtype))
        site.map(rstd, lambda variance: 1.0 / apply("sqrt", variance + eps), running_var)
    with _input_gradient(site, x) as dx:
        fields = _images(dy=dy, x=x, dx=dx) | _vectors(site, weight=weight)
        _differentiate(site, BatchNormBackward, mean, rstd, x.shape[1], training=training, **fields)


@rule("native_group_norm")
def group_norm(site: Site, x: Tensor, weight: Any, bias: Any, *others: Any) -> None:
    batch, _, _, groups, eps = others
    fields = _images(x=x, y=site.result) | _vectors(site, weight=weight, bias=bias)
    _normalise(site, GroupNorm, (batch, groups), eps=eps, **fields)


@rule("native_group_norm_backward")
def group_norm_backward(site: Site, dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *_: Any) -> None:
    with _input_gradient(site, x) as dx:
        fields = _images(dy=dy, x=x, dx=dx) | _vectors(site, weight=weight)
        _differentiate(site, GroupNormBackward, mean, rstd, *mean.shape, **fields)


def _rows(site: Site, shape: tuple[int, ...], **tensors: Any) -> dict[str, Any]:
    """A result is dense already."""
    length = math.prod(shape)
    return {name: x and site.dense(x).reshape(x.size // length, length) for name, x in tensors.items()}


@rule("native_layer_norm")
def layer_norm(site: Site, x: Tensor, shape: tuple[int, ...], weight: Any, bias: Any, eps: float) -> None:
    require(site.result.is_dense(), "its result is not contiguous")
    fields = _rows(site, shape, x=x, y=site.result) | _vectors(site, weight=weight, bias=bias)
    _normalise(site, LayerNorm, fields["x"].shape[:1], eps=eps, **fields)


@rule("native_layer_norm_backward")
def layer_norm_backward(site: Site, dy: Tensor, x: Tensor, shape: tuple[int, ...], *others: Any) -> None:
    mean, rstd, weight, _, _ = others
    with _input_gradient(site, x, rows=True) as dx:
        fields = _rows(site, shape, dy=dy, x=x, dx=dx) | _vectors(site, weight=weight)
        _differentiate(site, LayerNormBackward, mean, rstd, mean.size, **fields)


@rule(RMS_NORM)
def rms_norm(site: Site, x: Tensor, weight: Tensor | None, eps: float) -> None:
    fields = _rows(site, x.shape[-1:], x=x, y=site.result) | _vectors(site, weight=weight)
    _run(site, LayerNorm, rstd=site.results[1].reshape(site.results[1].size), eps=float(eps), **fields)


@rule(RMS_NORM_BACKWARD)
def rms_norm_backward(site: Site, dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None) -> None:
    fields = _rows(site, x.shape[-1:], dy=dy, x=x, dx=site.wanted(0)) | _vectors(site, weight=weight, rstd=rstd)
    _run(site, LayerNormBackward, dweight=site.wanted(1), **fields)
