"""Padding of the spatial axes of `(N, C, D, H, W)`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...backend._rules import IMAGES, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor
from ...backend.window import Window

MODES = ("constant", "reflect", "replicate", "circular")


class Border(NamedTuple):
    """How one axis is padded. A kernel may compile the methods, as functions of a Border.

    A place `p` before the input shows its element `low + slope * p`, and one after it `high + slope * p`.
    If that is outside the input too, it shows the constant.
    """

    size: int
    before: int
    after: int
    slope: int
    low: int
    high: int

    def source(self, output: int) -> int:
        """The input that an output shows."""
        place = output - self.before
        if place < 0:
            return self.low + self.slope * place
        return place if place < self.size else self.high + self.slope * place

    def copies(self, position: int) -> tuple[int, int]:
        """The range of the numbers of an input's copies. 0 is the one that is no padding."""
        if self.slope == 0:
            return -self.before if position == 0 else 0, 1 + (self.after if position == self.size - 1 else 0)
        early, late = self.slope * (position - self.low), self.slope * (position - self.high) - self.size
        return -1 if -self.before <= early < 0 else 0, 2 if 0 <= late < self.after else 1

    def copy(self, position: int, number: int) -> int:
        """The output that is one of those copies."""
        if number == 0 or self.slope == 0:
            return self.before + position + number
        return self.before + self.slope * (position - (self.low if number < 0 else self.high))


def widest(mode: str, size: int) -> float:
    """The most padding on one side of an axis: it may mirror or wrap only once."""
    return {"reflect": size - 1, "circular": size}.get(mode, math.inf)


@dataclass(frozen=True, kw_only=True)
class Padding(Problem):
    window: Window  # It has only `before` and `after`.
    mode: str = "constant"

    def borders(self, x: Tensor) -> list[Border]:
        def line(size: int) -> tuple[int, int, int]:
            lines = (1, 0, 0), (-1, 0, 2 * size - 2), (0, 0, size - 1), (1, size, -size)
            return lines[MODES.index(self.mode)]

        sides = zip(x.shape[2:], self.window.before, self.window.after, strict=True)
        return [Border(size, before, after, *line(size)) for size, before, after in sides]

    def readers(self, x: Tensor) -> int:
        """The most outputs that may show one input."""
        return math.prod(3 if b.slope else 1 + b.before + b.after for b in self.borders(x))

    def _check_pair(self, inner: str, outer: str) -> None:
        self._expect(inner, IMAGES, FLOATS)
        require(self.mode in MODES, f"mode must be one of {', '.join(MODES)}")
        require(self.window == Window(before=self.window.before, after=self.window.after), "its window may only pad")
        x = self.tensors[inner]
        for size, before, after, *_ in (borders := self.borders(x)):
            require(min(before, after) >= 0 and max(before, after) <= widest(self.mode, size), "its padding is unfit")
        self._expect(outer, (*x.shape[:2], *(b.before + b.size + b.after for b in borders)), [x.dtype])


@dataclass(frozen=True, kw_only=True)
class Pad(Padding):
    op = "pad"
    outputs = ("y",)

    value: float = 0.0  # The constant, which may be infinite.
    x: Tensor
    y: Tensor

    def _check(self) -> None:
        self._check_pair("x", "y")


@dataclass(frozen=True, kw_only=True)
class PadBackward(Padding):
    op = "pad_backward"
    outputs = ("dx",)

    dy: Tensor
    dx: Tensor

    def _check(self) -> None:
        self._check_pair("dx", "dy")
