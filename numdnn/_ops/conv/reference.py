"""Definitions of convolution and its gradients: one matrix product for each tap of the filter."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._numbers import Values, per_channel, rounded
from ...backend import Activation, Window
from ..elementwise import activations
from ..elementwise.evaluation import evaluate
from ..norm.reference import CHANNELS
from .problems import Conv, ConvBackwardInput, ConvBackwardWeight


def conv(problem: Conv, values: Values) -> Values:
    y = activate(problem.activation, before_activation(problem, values))
    return {"y": y, "moments": np.stack(CHANNELS.moments(rounded(y, problem.y.dtype)))} if problem.moments else {"y": y}


def activate(activation: Activation, z: np.ndarray) -> np.ndarray:
    function = activation.function
    return evaluate(function, [z], z.shape)[0] if function else activations.value(activation, z)


def before_activation(problem: Conv, values: Values) -> np.ndarray:
    scales = per_channel(values.get("scales", np.ones(1)))
    return sums_of(problem, values["x"], values["weight"]) * scales + _bias(values) + values.get("residual", 0.0)


def sums_of(problem: Conv, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The convolution alone, in the dtype of `x`."""
    groups = problem.weight.shape[0]
    x, y = _split(x, groups), _split(np.zeros(problem.y.shape, x.dtype), groups)
    for tap, outputs, inputs in _taps(problem.window, x.shape, y.shape):
        product = np.ascontiguousarray(weight[tap]) @ _matrices(x[inputs])
        y[outputs] += product.reshape(y[outputs].shape)
    return _join(y)


def conv_backward_input(problem: ConvBackwardInput, values: Values) -> Values:
    groups = problem.weight.shape[0]
    dy, dx = _split(values["dy"], groups), _split(np.zeros(problem.dx.shape), groups)
    for tap, outputs, inputs in _taps(problem.window, dx.shape, dy.shape):
        product = np.ascontiguousarray(values["weight"][tap]).mT @ _matrices(dy[outputs])
        dx[inputs] += product.reshape(dx[inputs].shape)
    return {"dx": _join(dx) + _bias(values)}


def conv_backward_weight(problem: ConvBackwardWeight, values: Values) -> Values:
    dweight = np.zeros(problem.dweight.shape)
    dy, x = _split(values["dy"], len(dweight)), _split(values["x"], len(dweight))
    for tap, outputs, inputs in _taps(problem.window, x.shape, dy.shape):
        dweight[tap] = _matrices(dy[outputs]) @ _matrices(x[inputs]).mT
    return {"dweight": dweight}


def _bias(values: Values) -> np.ndarray:
    return per_channel(values.get("bias", np.zeros(1)))


def _split(array: np.ndarray, groups: int) -> np.ndarray:
    """`(N, C, D, H, W)` as `(groups, C / groups, N, D, H, W)`."""
    return np.ascontiguousarray(array.swapaxes(0, 1)).reshape(groups, -1, len(array), *array.shape[2:])


def _join(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:]).swapaxes(0, 1)


def _matrices(array: np.ndarray) -> np.ndarray:
    """A matrix of channels by pixels for each group."""
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1)


def _taps(window: Window, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """For each tap that reads more than padding: its index, the outputs at which it does, and what they read."""
    axes = []
    for n, count, (size, stride, dilation, before, _) in zip(
        x_shape[-3:], y_shape[-3:], zip(*window, strict=True), strict=True
    ):
        useful = []
        for tap in range(size):
            positions = np.arange(count) * stride - before + tap * dilation
            if len(inside := np.flatnonzero((positions >= 0) & (positions < n))):
                first, last = inside[0], inside[-1]
                useful.append((tap, slice(first, last + 1), slice(positions[first], positions[last] + 1, stride)))
        axes.append(useful)
    for parts in itertools.product(*axes):
        yield tuple((..., *index) for index in zip(*parts, strict=True))
