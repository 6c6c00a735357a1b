"""Resampling of `(N, C, D, H, W)` to other spatial sizes, each axis on its own."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...backend._rules import IMAGES, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor


class Ruler(NamedTuple):
    """Where the outputs of one axis lie among its inputs.

    Output `o` is at `(o * step + start) / unit`, but no further out than the first and last inputs.
    It takes the input at or before that place, and if it `blends`, a share of the next. With `unit`
    0 it is at `o * (inputs / outputs)` in float32 arithmetic, whose rounding PyTorch's "nearest" shows.
    """

    inputs: int
    outputs: int
    step: int
    start: int
    unit: int
    blends: bool

    @classmethod
    def of(cls, inputs: int, outputs: int, linear: bool, align_corners: bool) -> "Ruler":
        if outputs == inputs or (outputs == 2 * inputs and not linear):
            return cls(inputs, outputs, 1, 0, outputs // inputs, False)
        if not linear:
            return cls(inputs, outputs, 0, 0, 0, False)
        if align_corners:
            return cls(inputs, outputs, inputs - 1, 0, max(outputs - 1, 1), True)
        return cls(inputs, outputs, 2 * inputs, inputs - outputs, 2 * outputs, True)


@dataclass(frozen=True, kw_only=True)
class Resampling(Problem):
    linear: bool = False
    align_corners: bool = False

    def rulers(self, x: Tensor, y: Tensor) -> list[Ruler]:
        sizes = zip(x.shape[2:], y.shape[2:], strict=True)
        return [Ruler.of(inputs, outputs, self.linear, self.align_corners) for inputs, outputs in sizes]

    def readers(self, x: Tensor, y: Tensor) -> int:
        """About the most outputs that read one input."""
        return math.prod(math.ceil(ruler.outputs * (1 + ruler.blends) / ruler.inputs) for ruler in self.rulers(x, y))

    def _check_pair(self, source: str, target: str) -> None:
        self._expect(source, IMAGES, FLOATS)
        first = self.tensors[source]
        self._expect(target, (*first.shape[:2], None, None, None), [first.dtype])
        require(self.linear or not self.align_corners, "align_corners needs linear")


@dataclass(frozen=True, kw_only=True)
class Interpolate(Resampling):
    op = "interpolate"
    outputs = ("y",)

    x: Tensor
    y: Tensor

    def _check(self) -> None:
        self._check_pair("x", "y")


@dataclass(frozen=True, kw_only=True)
class InterpolateBackward(Resampling):
    op = "interpolate_backward"
    outputs = ("dx",)

    dy: Tensor
    dx: Tensor

    def _check(self) -> None:
        self._check_pair("dy", "dx")
