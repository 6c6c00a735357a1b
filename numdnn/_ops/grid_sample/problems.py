"""Sampling of `(N, C, D, H, W)` at the points of a grid.

A grid is `(N, points, rank)`, with a point for each pixel of the result. Its coordinates run from -1 to 1, along the
width, the height, and with a rank of 3 the depth.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backend._rules import IMAGES, or_wider, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor

MAX_SIDE, MAX_PIXELS = 2**22, 2**31 - 1  # Of an image. float32 can still tell its pixels' halves apart.
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # On each axis. The first is `(taps - 1) // 2` before the point's base.
PADDING_MODES = ("zeros", "border", "reflection")
CUBIC = -0.75  # Keys' coefficient, as PyTorch has it.
WHOLE = {"float32": 2.0**23, "float64": 2.0**52}  # From here on there are only integers, so adding it rounds.


class Side(NamedTuple):
    """One axis of the image. Coordinate `g` lies at `g * half + centre`, rounded once to the type of the arithmetic."""

    size: int
    folds: bool  # Its padding is not zeros.
    reflects: bool
    half: float
    centre: float
    last: float
    mirror: float  # Twice the place of the first mirror.
    period: float
    frequency: float
    least: float  # Beyond these two places, the result no longer changes.
    most: float

    @classmethod
    def of(cls, size: int, mode: str, padding_mode: str, align_corners: bool) -> "Side":
        span, folds = size - align_corners, padding_mode != "zeros"
        period, margin = 2.0 * max(span, 1), 2 if not folds else 1 if mode == "cubic" else 0
        ends = (-1.0 - margin, size - 1.0 + margin) if margin else (0.0, size - 1.0)
        places = span / 2, (size - 1) / 2, size - 1.0, align_corners - 1.0
        return cls(size, folds, padding_mode == "reflection", *places, period, 1 / period, *ends)


def formulas(mode: str, dtype: str, jit: Callable[..., Any], where: Any) -> tuple[Any, Any, Any]:
    """Makes `confine`, `index` and `weigh`, for tiles of `dtype`. `jit` makes a function that a kernel may call."""
    whole, nearest, cubic = WHOLE[dtype], mode == "nearest", mode == "cubic"

    @jit
    def rounded(place: Any) -> Any:
        size = (abs(place) + whole) - whole
        return where(place < 0.0, -size, size)

    @jit
    def confine(side: Side, place: Any) -> tuple[Any, Any, Any]:
        """A place after the padding; its base, from which taps count; and its slope by the coordinate."""
        place = where(place > -whole, place, -whole)  # NaN too.
        place = where(place < whole, place, whole)
        slope = place * 0.0 + side.half
        if side.reflects:
            place = place - rounded((place - 0.5 * side.mirror) * side.frequency) * side.period
            flipped = place + place < side.mirror
            place, slope = where(flipped, side.mirror - place, place), where(flipped, -slope, slope)
        slope = where((place <= side.least) | (place >= side.most), 0.0, slope)
        place = where(place < side.least, side.least, where(place > side.most, side.most, place))
        base = rounded(place)
        if cubic:  # On a pixel the taps run from -1 to 2, and in a mirror from -2 to 1.
            base = where((base != place) | (slope >= 0.0), base, base - 1.0)
        return place, base if nearest else where(base > place, base - 1.0, base), slope

    @jit
    def index(side: Side, tap: Any) -> Any:
        """The pixel that a tap reads, or a negative number. Only a cubic pads each tap."""
        if cubic and side.folds:
            if side.reflects:
                tap = where(tap > side.last, (side.last - tap) + side.last - side.mirror, tap)
                tap = where(tap < 0.0, side.mirror - tap, tap)
            return where(tap < 0.0, 0.0, where(tap > side.last, side.last, tap))
        return where(tap > side.last, -1.0, tap)

    @jit
    def weigh(fraction: Any, offset: int) -> tuple[Any, Any]:
        """The weight of the tap so far from the base, and its slope by the place."""
        one = where(fraction < 2.0, 1.0, fraction)
        if nearest:
            return one, one * 0.0
        t, sign = (fraction, one) if offset <= 0 else (1.0 - fraction, -one)
        if not cubic:
            return (1.0 - fraction if offset == 0 else fraction), -sign
        if 0 <= offset <= 1:
            return ((CUBIC + 2) * t - (CUBIC + 3)) * t * t + 1.0, (3 * (CUBIC + 2) * t - 2 * (CUBIC + 3)) * t * sign
        return CUBIC * t * (1.0 - t) * (1.0 - t), CUBIC * (1.0 - t) * (1.0 - 3.0 * t) * sign

    return confine, index, weigh


@dataclass(frozen=True, kw_only=True)
class Sampling(Problem):
    mode: str = "linear"
    padding_mode: str = "zeros"
    align_corners: bool = False
    grid: Tensor

    @property
    def taps(self) -> int:
        """On each axis."""
        return TAPS[self.mode]

    def sides(self, x: Tensor) -> list[Side]:
        """Of the width, the height and the depth, as the coordinates come."""
        return [Side.of(size, self.mode, self.padding_mode, self.align_corners) for size in x.shape[:1:-1]]

    def _check_images(self, image: str, samples: str) -> None:
        self._expect(image, IMAGES, FLOATS)
        x = self.tensors[image]
        self._expect(samples, (*x.shape[:2], None, None, None), [x.dtype])
        self._expect("grid", (x.shape[0], math.prod(self.tensors[samples].shape[2:]), None), or_wider(x.dtype))
        require(self.grid.shape[2] in (3, 2 if x.shape[2] == 1 else 3), "grid must have a coordinate for each axis")
        require(max(x.shape[2:]) <= MAX_SIDE and math.prod(x.shape[2:]) <= MAX_PIXELS, f"{image} is too large")
        require(self.mode in TAPS and self.padding_mode in PADDING_MODES, "its mode or padding_mode is unknown")


@dataclass(frozen=True, kw_only=True)
class GridSample(Sampling):
    op = "grid_sample"
    outputs = ("y",)

    x: Tensor
    y: Tensor

    def _check(self) -> None:
        self._check_images("x", "y")


@dataclass(frozen=True, kw_only=True)
class GridSampleBackwardInput(Sampling):
    op = "grid_sample_backward_input"
    outputs = ("dx",)

    dy: Tensor
    dx: Tensor

    def _check(self) -> None:
        self._check_images("dx", "dy")


@dataclass(frozen=True, kw_only=True)
class GridSampleBackwardGrid(Sampling):
    op = "grid_sample_backward_grid"
    outputs = ("dgrid",)

    x: Tensor
    dy: Tensor
    dgrid: Tensor

    def _check(self) -> None:
        self._check_images("x", "dy")
        self._expect("dgrid", self.grid.shape, [self.grid.dtype], dense=True)
        require(self.mode != "nearest", "the gradient is zero in the mode nearest")
