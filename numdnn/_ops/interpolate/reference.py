"""Definitions of interpolation and its gradient."""

from fractions import Fraction

import numpy as np

from ..._numbers import Values
from .problems import Interpolate, InterpolateBackward, Resampling, Ruler

Terms = tuple[np.ndarray, np.ndarray, np.ndarray]  # Of one axis: the output, the input and the weight of each.


def _cubic(distance: np.ndarray, width: int, a: Fraction) -> np.ndarray:
    """In Python's integers, so that nothing cancels."""
    d, w, (over, under) = distance.astype(object), width, a.as_integer_ratio()
    near = under * (2 * d**3 - 3 * d**2 * w + w**3) + over * (d**3 - d**2 * w)
    far = over * (d**3 - 5 * d**2 * w + 8 * d * w**2 - 4 * w**3)
    return (np.where(distance <= w, near, far) / (under * w**3)).astype(np.float64)


def _terms(ruler: Ruler, magnitudes: bool) -> Terms:
    each, last, unit = np.arange(ruler.outputs), ruler.inputs - 1, ruler.unit
    ticks, extent = each * ruler.step + ruler.start, ruler.radius * ruler.width
    if not ruler.blends:
        place = ticks // unit if unit else each.astype(np.float32) * (np.float32(ruler.step) / np.float32(ruler.start))
        return each, place.astype(np.int64).clip(0, last), np.ones(ruler.outputs)
    if ruler.clamps and extent == unit:
        ticks = ticks.clip(0, last * unit)
    taps = (ticks // unit)[:, None] + np.arange(-(extent // unit) - 1, extent // unit + 3)
    offsets = taps * unit - ticks[:, None]
    used = (-extent < offsets) & (offsets <= extent) & (ruler.clamps | (taps == taps.clip(0, last)))
    outputs, distance = used.nonzero()[0], abs(offsets[used])
    linear = (ruler.width - distance) / ruler.width
    weights = linear if ruler.radius == 1 else _cubic(distance, ruler.width, Fraction(ruler.coefficient))
    weights = (abs(weights) if magnitudes else weights) / np.bincount(outputs, weights)[outputs]
    pairs, which = np.unique(outputs * ruler.inputs + taps[used].clip(0, last), return_inverse=True)
    return *np.divmod(pairs, ruler.inputs), np.bincount(which, weights)  # Taps that read one input are one term.


def resampled(problem: Resampling, values: np.ndarray, magnitudes: bool = False) -> np.ndarray:
    """With `magnitudes`, every weight counts as positive."""
    backward, (source, target) = isinstance(problem, InterpolateBackward), problem.tensors.values()
    for axis, ruler in enumerate(problem.rulers(*((target, source) if backward else (source, target))), 2):
        outputs, inputs, weights = _terms(ruler, magnitudes)
        reads, writes = (outputs, inputs) if backward else (inputs, outputs)
        lines = np.moveaxis(values, axis, 0)
        sums = np.zeros((target.shape[axis], *lines.shape[1:]))
        np.add.at(sums, writes, (lines[reads].T * weights).T)
        values = np.moveaxis(sums, 0, axis)
    return values


def interpolate(problem: Interpolate, values: Values) -> Values:
    return {"y": resampled(problem, values["x"])}


def interpolate_backward(problem: InterpolateBackward, values: Values) -> Values:
    return {"dx": resampled(problem, values["dy"])}
