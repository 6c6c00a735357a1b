"""Definitions of the pools. A window is a box, so each pool is done one axis at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._numbers import Values
from ...backend import Tensor, Window
from .problems import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward


class _Axis(NamedTuple):
    """The windows of one axis, as tables of outputs by taps."""

    inputs: np.ndarray  # What each tap reads; some valid index where it is outside.
    inside: np.ndarray
    counted: np.ndarray  # Inside the input or its padding.

    def divisors(self, count_include_pad: bool) -> np.ndarray:
        return (self.counted if count_include_pad else self.inside).sum(-1)


def _axes(window: Window | None, x: Tensor, y: Tensor) -> list[_Axis]:
    axes = []
    for axis, (n, count) in enumerate(zip(x.shape[2:], y.shape[2:], strict=True)):
        output = np.arange(count)[:, None]
        if window is None:
            start, stop = output * n // count, -(-(output + 1) * n // count)
            inputs = start + np.arange((stop - start).max())
            inside = counted = inputs < stop
        else:
            size, stride, dilation, before, after = (field[axis] for field in window)
            inputs = output * stride - before + np.arange(size) * dilation
            inside, counted = (inputs >= 0) & (inputs < n), inputs < n + after
        axes.append(_Axis(np.clip(inputs, 0, n - 1), inside, counted))
    return axes


def _rotated(array: np.ndarray) -> np.ndarray:
    """The last spatial axis moved to be the first. Three of these change nothing."""
    return np.moveaxis(array, -1, 2)


def max_pool(problem: MaxPool, values: Values) -> Values:
    y, compact = values["x"], problem.indices is not None and problem.indices.dtype == "uint8"
    indices, step = np.zeros(y.shape, np.int64), 1
    for inputs, inside, _ in reversed(_axes(problem.window, problem.x, problem.y)):
        windows, taps = np.where(inside, y[..., inputs], -np.inf), inputs.shape[1]
        nans = np.isnan(windows)
        first_largest = (inside & (windows == windows.max(-1, keepdims=True))).argmax(-1)
        tap = np.where(nans.any(-1), taps - 1 - nans[..., ::-1].argmax(-1), first_largest)
        source = inputs[np.arange(len(inputs)), tap]
        indices = _rotated(np.take_along_axis(indices, source, -1) + (tap if compact else source) * step)
        step *= taps if compact else y.shape[-1]
        y = _rotated(np.take_along_axis(y, source, -1))
    return {"y": y, "indices": indices.astype(np.float64)}


def max_pool_backward(problem: MaxPoolBackward, values: Values) -> Values:
    dx, indices = np.zeros(problem.dx.shape), values["indices"].astype(np.int64)
    batch, channel, *outputs = np.ix_(*map(np.arange, indices.shape))
    if problem.window is None or problem.indices.dtype == "int64":
        sources = np.unravel_index(indices.ravel(), dx.shape[2:])
    else:
        taps = np.unravel_index(indices.ravel(), problem.window.size)
        parts = zip(_axes(problem.window, problem.dx, problem.dy), outputs, taps, strict=True)
        sources = tuple(axis.inputs[output, tap.reshape(indices.shape)] for axis, output, tap in parts)
    np.add.at(dx, (batch, channel, *(source.reshape(indices.shape) for source in sources)), values["dy"])
    return {"dx": dx}


def avg_pool(problem: AvgPool, values: Values) -> Values:
    y = values["x"]
    for axis in reversed(_axes(problem.window, problem.x, problem.y)):
        windows = np.ascontiguousarray(np.where(axis.inside, y[..., axis.inputs], 0.0))  # NumPy sums these pairwise.
        y = _rotated(windows.sum(-1) / axis.divisors(problem.count_include_pad))
    return {"y": y}


def avg_pool_backward(problem: AvgPoolBackward, values: Values) -> Values:
    dx = values["dy"]
    for axis, n in zip(_axes(problem.window, problem.dx, problem.dy)[::-1], problem.dx.shape[:1:-1], strict=True):
        shares, dx = dx / axis.divisors(problem.count_include_pad), np.zeros((*dx.shape[:-1], n))
        np.add.at(dx.T, axis.inputs[axis.inside], shares.T[np.nonzero(axis.inside)[0]])
        dx = _rotated(dx)
    return {"dx": dx}
