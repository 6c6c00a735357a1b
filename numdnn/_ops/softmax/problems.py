"""Softmax and log-softmax over the middle axis of `(outer, reduced, inner)`, and cross-entropy.

The tensors are dense in that order. An output may be exactly one of the inputs.
"""

from dataclasses import dataclass

from ...backend._rules import require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor, accumulator_dtype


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


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Problem):
    """`loss = logarithm - (x[index] - largest)` for each row, where `logarithm = log(sum(exp(x - largest)))`.

    `x` is `(rows, classes)`, with its classes adjacent. The results are `(rows,)`, in the accumulator's dtype. An index
    that is out of range is as for Take. `largest` may overlook a NaN.
    """

    op = "cross_entropy"
    outputs = ("loss", "largest", "logarithm")
    since = 2

    x: Tensor
    indices: Tensor
    loss: Tensor
    largest: Tensor
    logarithm: Tensor

    def ranges(self) -> dict[str, tuple[int, int]]:
        return {"indices": (0, self.x.shape[1] - 1)}

    def _check(self) -> None:
        self._expect("x", (None, None), FLOATS)
        require(self.x.strides[1] == 1 or self.x.shape[1] == 1, f"x={self.x} must have its classes adjacent")
        self._expect("indices", self.x.shape[:1], ["int64"], dense=True)
        self._expect("loss largest logarithm", self.x.shape[:1], [accumulator_dtype(self.x.dtype)], dense=True)
