"""Resampling of `(N, C, D, H, W)` to other spatial sizes, each axis on its own."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...backend._rules import IMAGES, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, MAX_BYTES, Tensor


class Line(NamedTuple):
    """Output `o` of an axis lies at `(o * step + start) / unit` among the inputs.

    With `unit` 0 it lies at `o * (step / start)` in float32 arithmetic, whose rounding PyTorch's "nearest" shows.
    """

    step: int
    start: int
    unit: int

    @classmethod
    def of(cls, inputs: int, outputs: int, blends: bool, align_corners: bool) -> "Line":
        if outputs == inputs or (outputs == 2 * inputs and not blends):
            return cls(1, 0, outputs // inputs)
        if not blends:
            return cls(inputs, outputs, 0)
        if align_corners:
            return cls(inputs - 1, 0, max(outputs - 1, 1))
        return cls(2 * inputs, inputs - outputs, 2 * outputs)


UNCHANGED = Line(1, 0, 1)
_LATER = {"since": 2}


class Lines(tuple[Line, ...]):
    """One for each spatial axis."""

    def __str__(self) -> str:
        return ",".join(":".join(map(str, line)) for line in self)

    @classmethod
    def parse(cls, text: str) -> "Lines":
        lines = [tuple(map(int, part.split(":"))) for part in text.split(",")]
        require([len(line) for line in lines] == [3] * 3, "expected three of step:start:unit")
        return cls(map(Line._make, lines))


class Ruler(NamedTuple):
    """How one axis is resampled. A kernel may compile `reach` and `weigh`, as functions of a Ruler.

    The outputs lie on a Line. Each takes the input at or before its place, or if it `blends`, those within `radius`
    times `width / unit` of it, with weights that are made to sum to 1.
    """

    inputs: int
    outputs: int
    step: int
    start: int
    unit: int
    blends: bool
    width: int = 1
    radius: int = 1  # 1 for a triangle, and 2 for Keys' cubic with this coefficient:
    coefficient: float = 0.0
    clamps: bool = True  # Taps beyond the inputs read the nearest one. Otherwise they are left out.

    @classmethod
    def of(cls, inputs: int, outputs: int, linear: bool, align_corners: bool) -> "Ruler":
        line = Line.of(inputs, outputs, linear, align_corners)
        return cls(inputs, outputs, *line, linear and inputs != outputs, line.unit)

    @property
    def taps(self) -> int:
        """The most inputs that one output reads."""
        return min(-(-2 * self.radius * self.width // self.unit), self.inputs) if self.blends else 1

    @property
    def readers(self) -> int:
        """About the most outputs that read one input."""
        return math.ceil(self.outputs * self.taps / self.inputs)

    def reach(self, output: int) -> tuple[int, int, int, int, int]:
        """The range of the inputs that an output reads; that of its taps; and its place, times `unit`."""
        ticks, last = output * self.step + self.start, self.inputs - 1
        if self.unit == 0:
            first: Any = np.int64(np.float32(output) * (np.float32(self.step) / np.float32(self.start)))
            end = first + 1
        elif not self.blends:
            first = ticks // self.unit
            end = first + 1
        else:
            extent = self.radius * self.width
            if self.clamps and extent == self.unit:
                ticks = min(max(ticks, 0), last * self.unit)
            first, end = (ticks - extent) // self.unit + 1, (ticks + extent) // self.unit + 1
        return min(max(first, 0), last), min(max(end, 1), self.inputs), first, end, ticks

    def weigh(self, reach: tuple[int, int, int, int, int], weights: Any) -> None:
        """Write the weight of each input in an output's reach."""
        (low, high, first, end, ticks), total = reach, 0.0
        for k in range(high - low):
            weights[k] = 0.0
        for tap in range(first if self.clamps else low, end if self.clamps else high):
            distance, weight = abs(tap * self.unit - ticks), 1.0
            if self.blends:  # As a product of its roots' factors, a weight keeps its digits near each.
                t, weight = distance / self.width, (self.width - distance) / self.width
                if distance > self.width:
                    rest = max(2 * self.width - distance, 0) / self.width
                    weight *= -self.coefficient * rest * rest
                elif self.radius == 2:
                    weight *= 1 + t - (self.coefficient + 2) * t * t
            weights[min(max(tap, low), high - 1) - low] += weight
            total += weight
        for k in range(high - low):
            weights[k] /= total


@dataclass(frozen=True, kw_only=True)
class Resampling(Problem):
    linear: bool = False
    align_corners: bool = False
    cubic: float | None = field(default=None, metadata=_LATER)  # The coefficient, for Keys' cubic.
    antialias: bool = field(default=False, metadata=_LATER)  # The filter widens with the outputs' spacing.
    excludes: bool = field(default=False, metadata=_LATER)  # Taps beyond the inputs are left out.
    lines: Lines | None = field(default=None, metadata=_LATER)  # Unless the sizes place the outputs.

    def rulers(self, x: Tensor, y: Tensor) -> list[Ruler]:
        def ruler(inputs: int, outputs: int, given: Line | None) -> Ruler:
            blends, radius = self.linear or self.cubic is not None, 1 if self.cubic is None else 2
            line = given or Line.of(inputs, outputs, blends, self.align_corners)
            if not blends or line == UNCHANGED:
                return Ruler(inputs, outputs, *line, False)
            width = max(line.unit, line.step * self.antialias)
            return Ruler(inputs, outputs, *line, True, width, radius, self.cubic or 0.0, not self.excludes)

        return list(map(ruler, x.shape[2:], y.shape[2:], self.lines or (None,) * 3))

    def readers(self, x: Tensor, y: Tensor) -> int:
        """About the most outputs that read one input."""
        return math.prod(ruler.readers for ruler in self.rulers(x, y))

    def _check_pair(self, source: str, target: str, x: Tensor, y: Tensor) -> None:
        self._expect(source, IMAGES, FLOATS)
        first, blends = self.tensors[source], self.linear or self.cubic is not None
        self._expect(target, (*first.shape[:2], None, None, None), [first.dtype])
        require(not self.linear or self.cubic is None, "linear excludes cubic")
        require(blends or not (self.align_corners or self.antialias), "align_corners and antialias need a filter")
        for (step, start, unit), inputs, outputs in zip(self.lines or (), x.shape[2:], y.shape[2:], strict=False):
            require(step >= 0 and (unit > 0 or (unit == 0 < start and not blends)), "a line has a wrong step or unit")
            require(max((outputs + 2) * step + abs(start), (inputs + 2) * unit) <= MAX_BYTES, "a line is too long")
            require(step <= 2 * inputs * (unit or start), "a line steps over the whole input")


@dataclass(frozen=True, kw_only=True)
class Interpolate(Resampling):
    op = "interpolate"
    outputs = ("y",)

    x: Tensor
    y: Tensor

    def _check(self) -> None:
        self._check_pair("x", "y", self.x, self.y)


@dataclass(frozen=True, kw_only=True)
class InterpolateBackward(Resampling):
    op = "interpolate_backward"
    outputs = ("dx",)

    dy: Tensor
    dx: Tensor

    def _check(self) -> None:
        self._check_pair("dy", "dx", self.dx, self.dy)
