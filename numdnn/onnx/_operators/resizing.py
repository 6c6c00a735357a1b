"""Resizing and sampling. What `interpolate` does not have is a weighted sum of taken rows, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import numdnn

from ..._errors import UnsupportedError
from ..._ops.interpolate.functions import Method, resample
from ..._ops.interpolate.problems import UNCHANGED, Line, Lines
from ...backend import FLOATS, Tensor, accumulator_dtype
from ...backend.expr import where
from .._folding import known
from .._table import operator
from .._values import along, axes_of, computed, converted, listed, require, reshaped, summed, taken, with_size
from .indexing import Gather

_FINEST = 2**20  # The denominator of a place. Two of them and an axis's size fit 64 bits.


class Axis(NamedTuple):
    inputs: int
    outputs: int
    scale: float
    start: float  # Of the region of interest, as shares of the axis.
    end: float


def _aligned(o: np.ndarray, a: Axis) -> np.ndarray:
    return o * (a.inputs - 1) / max(a.outputs - 1, 1)


def _cropped(o: np.ndarray, a: Axis) -> np.ndarray:
    share = o / (a.outputs - 1) if a.outputs > 1 else o + 0.5
    return (a.start + share * (a.end - a.start)) * (a.inputs - 1)


# Where each output lies among the inputs.
PLACES: dict[str, Callable[[np.ndarray, Axis], np.ndarray]] = {
    "asymmetric": lambda o, a: o / a.scale,
    "half_pixel": lambda o, a: (o + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": lambda o, a: (o + 0.5 - a.outputs / 2) / a.scale + (a.inputs - 1) / 2,
    "pytorch_half_pixel": lambda o, a: (o + 0.5) / a.scale - 0.5 if a.outputs > 1 else o * 0.0,
    "tf_half_pixel_for_nn": lambda o, a: (o + 0.5) / a.scale,
    "align_corners": _aligned,
    "tf_crop_and_resize": _cropped,
}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _blended(x: Tensor, axis: int, places: np.ndarray, a: float | None, narrowing: float, excludes: bool) -> Tensor:
    """Linear, or with its coefficient `a` cubic. A filter that narrows the band is so much wider."""
    reach, size = math.ceil((1 if a is None else 2) / narrowing), x.shape[axis]
    taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = abs(taps - places) * narrowing
    weights = np.maximum(1 - distances, 0) if a is None else _cubic(distances, a)
    weights *= ((taps >= 0) & (taps < size)) | (not excludes)
    weights /= np.where(weights.any(0), weights.sum(0), 1)
    rows = taken(x, known(taps.clip(0, size - 1)), axis)
    shares = known(weights.astype(accumulator_dtype(x.dtype)).reshape(*taps.shape, *[1] * (x.ndim - axis - 1)))
    total = summed(
        lambda row, share: where(abs(share) > 0, row * share, 0.0), with_size(rows.shape, axis, 1), rows, shares
    )
    return reshaped(total, with_size(x.shape, axis, len(places)))


def _line(places: np.ndarray) -> Line:
    """Through the places of the first two outputs."""
    start, step = (Fraction(each).limit_denominator(_FINEST) for each in (places[0], places[1] - places[0]))
    unit = math.lcm(start.denominator, step.denominator)
    return Line(int(step * unit), int(start * unit), unit)


def _nearest_line(a: Axis, places: np.ndarray) -> Line | None:
    """If these are the places that `interpolate` has."""
    own = np.floor(np.arange(a.outputs, dtype=np.float32) * (np.float32(a.inputs) / np.float32(a.outputs)))
    return Line.of(a.inputs, a.outputs, False, False) if np.array_equal(own, places) else None


def _blending_line(a: Axis, placing: str, antialias: int) -> Line | None:
    """Unless the filter would widen by another factor than the outputs are apart."""
    line = _line(PLACES[placing](np.arange(2), a))
    fits = not antialias or math.isclose(max(line.step / line.unit, 1), max(1 / a.scale, 1))
    return line if fits and a.inputs < _FINEST else None


def _resampled(x: Tensor, found: dict[int, Axis], lines: dict[int, Line | None], method: Method) -> Tensor | None:
    """With the kernels of `interpolate`, which keep the batch, and a channel axis that is the second or the last."""
    channel = next((axis for axis in (1, x.ndim - 1) if axis not in found), None)
    if not 3 <= x.ndim <= 5 or 0 in found or channel is None or not all(lines.values()):
        return None
    order = [0, channel, *(axis for axis in range(1, x.ndim) if axis != channel)]
    size = tuple(found[axis].outputs if axis in found else x.shape[axis] for axis in order[2:])
    every = Lines([UNCHANGED] * (5 - x.ndim) + [lines.get(axis) or UNCHANGED for axis in order[2:]])
    return resample(x.permute(*order), size, method._replace(lines=every)).permute(*map(order.index, range(x.ndim)))


def _axes(x: Tensor, roi: Any, scales: Any, sizes: Any, axes: Sequence[int] | None, policy: str) -> dict[int, Axis]:
    chosen = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    inputs, outputs, factors = [x.shape[axis] for axis in chosen], listed(sizes), listed(scales)
    require(bool(outputs) != bool(factors), "it needs either scales or sizes")
    if factors:
        outputs = [int(np.float32(n) * np.float32(factor)) for n, factor in zip(inputs, factors, strict=True)]
    else:
        factors = [m / n if n else 1.0 for m, n in zip(outputs, inputs, strict=True)]
    if policy != "stretch" and listed(sizes):
        factors = [(min if policy == "not_larger" else max)(factors)] * len(factors)
        outputs = [int(n * factors[0] + 0.5) for n in inputs]
    require(min(factors) > 0, f"the scales {factors} are not positive")
    region = listed(roi) or [0] * len(inputs) + [1] * len(inputs)
    rows = zip(inputs, outputs, factors, region[: len(inputs)], region[len(inputs) :], strict=True)
    return {axis: Axis(*row) for axis, row in zip(chosen, rows, strict=True)}


@operator(
    since=11,
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=PLACES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    crops, dtype = coordinate_transformation_mode == "tf_crop_and_resize", x.dtype
    if mode != "nearest" and dtype not in FLOATS:
        raise UnsupportedError(f"numdnn does not blend {dtype}")
    found = _axes(x, roi if crops else None, scales, sizes, axes, keep_aspect_ratio_policy)
    found = {axis: a for axis, a in found.items() if (a.scale, a.start, a.end) != (1, 0, 1)}
    exact = {axis: PLACES[coordinate_transformation_mode](np.arange(a.outputs), a) for axis, a in found.items()}
    places = exact
    if mode == "nearest":  # A scale is a float32, so a place that should be whole is so only after rounding.
        places = {
            axis: ROUNDINGS[nearest_mode](each.astype(np.float32)).clip(0, x.shape[axis] - 1)
            for axis, each in exact.items()
        }
    if found and not crops and x.size and dtype in FLOATS and all(a.outputs for a in found.values()):
        if mode == "nearest":
            lines, method = {axis: _nearest_line(a, places[axis]) for axis, a in found.items()}, Method()
        else:
            lines = {axis: _blending_line(a, coordinate_transformation_mode, antialias) for axis, a in found.items()}
            cubic = cubic_coeff_a if mode == "cubic" else None
            method = Method(mode == "linear", False, cubic, bool(antialias), bool(exclude_outside))
        if y := _resampled(x, found, lines, method):
            return y
    for axis, a in found.items():
        if mode == "nearest":
            x = Gather(x, known(places[axis].astype(np.int64)), axis)
        else:
            coefficient, narrowing = cubic_coeff_a if mode == "cubic" else None, min(a.scale, 1) if antialias else 1
            x = _blended(x, axis, places[axis], coefficient, narrowing, bool(exclude_outside))
    for axis, a in found.items() if crops else ():
        outside = along(known((exact[axis] < 0) | (exact[axis] > a.inputs - 1)), axis, x.ndim)
        x = computed(lambda x, outside: where(outside, extrapolation_value, x), x, outside)
    return converted(x, dtype)


@operator("Upsample", mode=("nearest", "linear"))
@operator("Resize", mode=("nearest", "linear"))
def Resize10(x: Tensor, scales: Tensor, mode: str = "nearest") -> Tensor:
    """An axis that shrinks takes the input after each place, as in ONNX Runtime."""
    factors = np.array(listed(scales), np.float32)
    for rounding, part in (("ceil", factors.clip(max=1)), ("floor", factors.clip(min=1))):
        x = Resize(x, None, known(part), coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding)
    return x


@operator(
    since=16, mode=("nearest", "linear", "cubic", "bilinear", "bicubic"), padding_mode=("zeros", "border", "reflection")
)
def GridSample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    if x.ndim not in (4, 5):
        raise UnsupportedError("numdnn samples along two or three axes")
    grid = grid if grid.dtype == x.dtype else converted(grid, accumulator_dtype(x.dtype))
    return numdnn.grid_sample(
        x, grid, mode=mode.removeprefix("bi"), padding_mode=padding_mode, align_corners=bool(align_corners)
    )
