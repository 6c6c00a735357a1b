"""Definitions of sampling and its gradients. With `rough`, each weight is what its error may be a multiple of."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._numbers import Values
from .problems import GridSample, GridSampleBackwardGrid, GridSampleBackwardInput, Sampling

_NEAR, _FAR = np.polynomial.Polynomial([1, 0, -2.25, 1.25]), np.polynomial.Polynomial([3, -6, 3.75, -0.75])


class _Tap(NamedTuple):
    """Each field is `(N, points)`."""

    pixel: np.ndarray
    inside: np.ndarray
    weight: np.ndarray
    slope: Any  # Of the weight, by the coordinate. In a tap of several axes, one for each.


def _padded(problem: Sampling, place: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The place in the image that the padding shows, and its slope."""
    slope, span = np.ones_like(place), size - problem.align_corners
    if problem.padding_mode == "reflection" and span:
        edge = 0.0 if problem.align_corners else -0.5
        turns, rest = np.divmod(place - edge, span)
        place, slope = edge + np.where(turns % 2, span - rest, rest), np.where(turns % 2, -1.0, 1.0)
    if problem.padding_mode == "zeros":
        return place, slope
    return place.clip(0, size - 1), slope * ((place > 0) & (place < size - 1))


def _axis(problem: Sampling, coordinates: np.ndarray, size: int, rough: bool) -> Iterator[_Tap]:
    half, double = (size - problem.align_corners) / 2, problem.grid.dtype == "float64"
    place, far = coordinates * half + (size - 1) / 2, 2.0 ** (52 if double else 23)
    place = np.where(np.isnan(place), -far, place if double else place.astype(np.float32)).clip(-far, far).astype(float)
    doubt = 1 + double * np.minimum(size + abs(place), 2**20) / 8  # The place is rounded once or twice.
    place, slope = (place, 1.0) if problem.mode == "cubic" else _padded(problem, place, size)
    base = np.rint(place) if problem.mode == "nearest" else np.floor(place)
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[problem.mode]:
        tap, distance = base + offset, abs(place - base - offset)
        if problem.mode == "cubic":
            tap, piece = _padded(problem, tap, size)[0], _NEAR if offset in (0, 1) else _FAR
            weight, fall = piece(distance), piece.deriv()(distance)
        else:
            weight, fall = 1 - distance * (problem.mode == "linear"), -1.0
        rates = (doubt, doubt * half) if rough else (weight, fall * slope * (half if offset <= 0 else -half))
        yield _Tap(tap.clip(0, size - 1).astype(np.int64), (tap >= 0) & (tap < size), *rates)


def _taps(problem: Sampling, grid: np.ndarray, shape: tuple[int, ...], rough: bool) -> Iterator[_Tap]:
    sizes = shape[:1:-1][: grid.shape[2]]
    for taps in itertools.product(*(_axis(problem, grid[..., k], size, rough) for k, size in enumerate(sizes))):
        pixel = np.ravel_multi_index([tap.pixel for tap in taps], sizes, order="F")
        slopes = [math.prod(tap.slope if tap is own else tap.weight for tap in taps) for own in taps]
        yield _Tap(pixel, np.all([tap.inside for tap in taps], 0), np.prod([tap.weight for tap in taps], 0), slopes)


def _rows(images: np.ndarray) -> np.ndarray:
    """As `(N, pixels, C)`."""
    return images.reshape(*images.shape[:2], -1).swapaxes(1, 2)


def _read(x: np.ndarray, tap: _Tap) -> np.ndarray:
    return np.where(tap.inside[..., None], np.take_along_axis(_rows(x), tap.pixel[..., None], 1), 0.0)


def grid_sample(problem: GridSample, values: Values, rough: bool = False) -> Values:
    taps = _taps(problem, values["grid"], problem.x.shape, rough)
    y = np.sum([_read(values["x"], tap) * tap.weight[..., None] for tap in taps], 0)
    return {"y": y.swapaxes(1, 2).reshape(problem.y.shape)}


def grid_sample_backward_input(problem: GridSampleBackwardInput, values: Values, rough: bool = False) -> Values:
    dy, dx = _rows(values["dy"]), np.zeros(problem.dx.shape, np.longdouble)  # A crowded pixel's sum is long.
    for tap in _taps(problem, values["grid"], dx.shape, rough):
        np.add.at(_rows(dx), (tap.inside.nonzero()[0], tap.pixel[tap.inside]), (dy * tap.weight[..., None])[tap.inside])
    return {"dx": dx.astype(np.float64)}


def grid_sample_backward_grid(problem: GridSampleBackwardGrid, values: Values, rough: bool = False) -> Values:
    dgrid = np.zeros(problem.grid.shape)
    for tap in _taps(problem, values["grid"], problem.x.shape, rough):
        dots = np.where(tap.inside, (_read(values["x"], tap) * _rows(values["dy"])).sum(-1), 0.0)
        dgrid += np.stack([dots * slope for slope in tap.slope], -1)
    return {"dgrid": dgrid}
