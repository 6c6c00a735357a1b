"""Sums and products of whole tensors."""

from dataclasses import dataclass

from ...backend._rules import or_wider, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor


@dataclass(frozen=True, kw_only=True)
class Add(Problem):
    """`y = a + alpha * b`. The tensors share one shape and dtype, and `y` may be exactly an input."""

    op = "add"
    outputs = ("y",)

    a: Tensor
    b: Tensor
    y: Tensor
    alpha: float = 1.0

    def _check(self) -> None:
        self._expect("a", None, FLOATS)
        self._expect("b y", self.a.shape, [self.a.dtype])


@dataclass(frozen=True, kw_only=True)
class Multiply(Problem):
    """`y = a * b`, as Add, except that `y` may have the accumulator's dtype."""

    op = "multiply"
    outputs = ("y",)

    a: Tensor
    b: Tensor
    y: Tensor

    def _check(self) -> None:
        self._expect("a", None, FLOATS)
        self._expect("b", self.a.shape, [self.a.dtype])
        self._expect("y", self.a.shape, or_wider(self.a.dtype))


@dataclass(frozen=True, kw_only=True)
class Sum(Problem):
    """From dense `(outer, reduced, inner)` to dense `(outer, inner)`. One may have the other's accumulator dtype."""

    op = "sum"
    outputs = ("y",)

    x: Tensor
    y: Tensor

    def _check(self) -> None:
        x, y = self.x, self.y
        self._expect("x", (None,) * 3, FLOATS, dense=True)
        self._expect("y", x.shape[::2], FLOATS, dense=True)
        require(x.dtype in or_wider(y.dtype) or y.dtype in or_wider(x.dtype), f"{x.dtype} is not summed to {y.dtype}")
