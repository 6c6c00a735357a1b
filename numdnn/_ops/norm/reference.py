"""Definitions of normalising over any sets of values, of batch norm as one such, and of the sum of each channel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._numbers import Values, per_channel
from ...backend import Activation
from ..elementwise import activations
from .problems import BatchNorm, BatchNormBackward, Moments


class Sets(NamedTuple):
    """Which values share their statistics."""

    means: Callable[[np.ndarray], np.ndarray]  # From the data's shape to a statistic's.
    spread: Callable[[np.ndarray], np.ndarray]  # And from that to one that broadcasts against the data.

    def average(self, array: np.ndarray) -> np.ndarray:
        return self.spread(self.means(array))

    def centre(self, values: Values) -> np.ndarray:
        return self.spread(values["mean"]) if "mean" in values else np.zeros(())

    def normalised(self, values: Values) -> np.ndarray:
        return (values["x"] - self.centre(values)) * self.spread(values["rstd"])

    def before_activation(self, values: Values) -> np.ndarray:
        weight, bias = parameters(values)
        return self.normalised(values) * weight + bias + values.get("residual", 0.0)

    def moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.means(x), self.means((x - self.average(x)) ** 2)

    def forward(self, values: Values, mean: np.ndarray, variance: np.ndarray, eps: float, last: Activation) -> Values:
        results = {"mean": mean, "rstd": 1 / np.sqrt(variance + eps)}
        return results | {"y": activations.value(last, self.before_activation(values | results))}

    def backward(self, values: Values, last: Activation, training: bool = True) -> Values:
        """The slope of the activation is taken at `y`, if that is given."""
        gate = values["y"] if "y" in values else self.before_activation(values)
        dz, unit = activations.gradient(last, values["dy"], gate), self.normalised(values)
        dunit = dz * parameters(values)[0]
        if training:
            dunit = dunit - (self.average(dunit) if "mean" in values else 0.0) - unit * self.average(dunit * unit)
        dx = self.spread(values["rstd"]) * dunit
        return {"dx": dx, "dweight": channel_sums(dz * unit), "dbias": channel_sums(dz), "dresidual": dz}


def parameters(values: Values) -> list[np.ndarray]:
    """The weight and the bias, which run along axis 1 of the data."""
    vectors = values.get("weight", np.ones(1)), values.get("bias", np.zeros(1))
    return [vector.reshape(-1, *(1,) * (values["x"].ndim - 2)) for vector in vectors]


def channel_sums(array: np.ndarray) -> np.ndarray:
    """NumPy sums pairwise only along a contiguous axis."""
    return np.ascontiguousarray(array.swapaxes(0, 1)).reshape(array.shape[1], -1).sum(-1)


CHANNELS = Sets(lambda array: channel_sums(array) / (array.size // array.shape[1]), per_channel)


def moments(problem: Moments, values: Values) -> Values:
    return {"moments": np.stack(CHANNELS.moments(values["x"]))}


def batch_norm(problem: BatchNorm, values: Values) -> Values:
    x, moved = values["x"], {}
    if problem.training:
        (mean, variance), count = CHANNELS.moments(x), x.size // x.shape[1]
        if (known := values.get("moments")) is not None:
            mean, variance = known[0], np.where(np.isfinite(known[1]), known[1], variance)
        for name, latest in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
            if name in values:
                moved[name] = (1 - problem.momentum) * values[name] + problem.momentum * latest
    else:
        mean, variance = values["running_mean"], values["running_var"]
    return moved | CHANNELS.forward(values, mean, variance, problem.eps, problem.activation)


def batch_norm_backward(problem: BatchNormBackward, values: Values) -> Values:
    return CHANNELS.backward(values, problem.activation, problem.training)
