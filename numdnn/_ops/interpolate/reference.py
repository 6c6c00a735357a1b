"""Definitions of interpolation and its gradient."""

import numpy as np

from ..._numbers import Values
from .problems import Interpolate, InterpolateBackward, Resampling


def _taps(problem: Resampling, inputs: int, outputs: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each tap, the input that each output reads, and its weight. One past the last input stands for none."""
    each = np.arange(outputs)
    if inputs == outputs or (outputs == 2 * inputs and not problem.linear):
        return [(each * inputs // outputs, np.ones(outputs))]
    if not problem.linear:
        place = each.astype(np.float32) * (np.float32(inputs) / np.float32(outputs))
        return [(np.minimum(place.astype(np.int64), inputs - 1), np.ones(outputs))]
    unit = max(outputs - 1, 1) if problem.align_corners else 2 * outputs
    ticks = each * (inputs - 1) if problem.align_corners else (2 * each + 1) * inputs - outputs
    low, rest = np.divmod(ticks.clip(0, (inputs - 1) * unit), unit)
    return [(low, (unit - rest) / unit), (low + 1, rest / unit)]


def interpolate(problem: Interpolate, values: Values) -> Values:
    y = values["x"]
    for axis in (2, 3, 4):
        x, taps = np.moveaxis(y, axis, -1), _taps(problem, y.shape[axis], problem.y.shape[axis])
        x = np.concatenate([x, np.zeros_like(x[..., :1])], -1)
        y = np.moveaxis(np.sum([x[..., index] * weight for index, weight in taps], 0), -1, axis)
    return {"y": y}


def interpolate_backward(problem: InterpolateBackward, values: Values) -> Values:
    dx = values["dy"]
    for axis in (2, 3, 4):
        dy, inputs = np.moveaxis(dx, axis, 0), problem.dx.shape[axis]
        dx = np.zeros((inputs + 1, *dy.shape[1:]))
        for index, weight in _taps(problem, inputs, len(dy)):
            np.add.at(dx, index, (dy.T * weight).T)
        dx = np.moveaxis(dx[:-1], 0, axis)
    return {"dx": dx}
