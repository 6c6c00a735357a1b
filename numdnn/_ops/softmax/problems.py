"""Softmax and log-softmax over the middle axis of `(outer, reduced, inner)`.

The tensors are dense in that order. An output may be exactly one of the inputs.
"""

from dataclasses import dataclass

from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor


@dataclass(frozen=True, kw_only=True)
class Softmax(Problem):
    op = "softmax"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    log: bool = False

    def _check(self) -> None:
        self._expect("x", (None,) * 3, FLOATS, dense=True)
        self._expect("y", self.x.shape, [self.x.dtype], dense=True)


@dataclass(frozen=True, kw_only=True)
class SoftmaxBackward(Problem):
    """`dx = y * (dy - sum(dy * y))`, or with `log`, `dx = dy - exp(y) * sum(dy)`."""

    op = "softmax_backward"
    outputs = ("dx",)

    dy: Tensor
    y: Tensor
    dx: Tensor
    log: bool = False

    def _check(self) -> None:
        self._expect("dy", (None,) * 3, FLOATS, dense=True)
        self._expect("y dx", self.dy.shape, [self.dy.dtype], dense=True)
