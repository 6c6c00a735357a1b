"""Convolutions, pools and softmax: ops of the core's, with their gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...._ops.spatial import Axes
from ....backend import Tensor
from ....backend.planner import scratch
from ..site import Site, require, rule


def _each(x: Tensor, *values: Any) -> list[Any]:
    """With one entry for each spatial axis. An empty list is None."""
    return [value * (x.ndim - 2) if len(value) == 1 else value or None for value in values]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> tuple[Any, ...]:
    *window, transposed, extra, groups = geometry
    stride, padding, dilation, extra = _each(x, *window, extra)
    if transposed:
        return "conv_transpose", (x, weight, bias), stride, padding, extra, dilation, groups, 1
    return "conv", (x, weight, bias, None), stride, padding, dilation, groups, 1, None


@rule("convolution")
def convolution(site: Site, *arguments: Any) -> None:
    site.follow("conv")
    site.call(*_convolution(*arguments))


@rule("convolution_backward")
def convolution_backward(site: Site, dy: Tensor, x: Tensor, weight: Tensor, _: Any, *geometry: Any) -> None:
    site.follow("conv")
    dx, dweight, dbias = map(site.wanted, range(3))
    call = _convolution(x, weight, dbias, *geometry[:-1])
    site.pull(*call, dy=dy, saved=(x, weight, None), x=dx, weight=dweight, bias=dbias)


def _batched(site: Site, x: Tensor) -> None:
    """PyTorch's pools also take one image, which the core would read as a batch with fewer spatial axes."""
    require(x.ndim == (5 if "3d" in str(site.node.target) else 4), "the input has no batch axis")


def _max_pool(site: Site, x: Tensor, *window: Any) -> tuple[Any, ...]:
    _batched(site, x)
    if len(window) == 1:
        return "adaptive_max_pool", (x,), False, 1, *window
    return "max_pool", (x,), False, 1, *_each(x, *window[:4]), window[4]


@rule("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d")
def max_pool(site: Site, x: Tensor, *window: Any) -> None:
    site.call(*_max_pool(site, x, *window))
    if site.wanted(1):
        pool: Any = site.tasks.pop().problem
        site.run(replace(pool, indices=Axes.of(x, 1).canonical(site.results[1])))


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(site: Site, dy: Tensor, x: Tensor, *window: Any) -> None:
    site.pull(*_max_pool(site, x, *window[:-1]), dy=dy, saved=window[-1:], x=site.result)


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def adaptive_max_pool_backward(site: Site, dy: Tensor, x: Tensor, indices: Tensor) -> None:
    max_pool_backward(site, dy, x, dy.shape[2:], indices)


def _avg_pool(site: Site, x: Tensor, *window: Any) -> tuple[Any, ...]:
    _batched(site, x)
    if len(window) == 1:
        return "adaptive_avg_pool", (x,), 1, *window
    *sizes, ceil_mode, count_include_pad, divisor = window
    require(divisor is None, "it has a divisor_override")
    return "avg_pool", (x,), count_include_pad, 1, *_each(x, *sizes), 1, ceil_mode


@rule("avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def avg_pool(site: Site, x: Tensor, *window: Any) -> None:
    site.call(*_avg_pool(site, x, *window))


@rule("avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def avg_pool_backward(site: Site, dy: Tensor, x: Tensor, *window: Any) -> None:
    site.pull(*_avg_pool(site, x, *(window or [dy.shape[2:]])), dy=dy, saved=(), x=site.result)


def _softmax(site: Site, x: Tensor, axis: int) -> tuple[Any, ...]:
    log = "log" in str(site.node.target)
    return "log_softmax" if log else "softmax", (x,), axis, log


@rule("_softmax _log_softmax")
def softmax(site: Site, x: Tensor, axis: int, _: bool) -> None:
    site.call(*_softmax(site, site.dense(x, site.result.dtype, x.order), axis))


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(site: Site, dy: Tensor, y: Tensor, axis: int, _: Any) -> None:
    dx = site.result if site.result.dtype == y.dtype else scratch(y.shape, y.dtype, y.order)
    site.pull(*_softmax(site, y, axis), dy=dy, saved=(y,), x=dx)
    if dx is not site.result:
        site.copy(dx, site.result)
