"""Work along the middle axis of `(outer, size, inner)`, with any strides."""

from dataclasses import dataclass

from ...backend.problem import Problem
from ...backend.tensor import Tensor

DTYPES = ("float32", "float64", "int64")


@dataclass(frozen=True, kw_only=True)
class Scan(Problem):
    """`y[i, j, k]` is the sum, or the `product`, of `x[i, : j + 1, k]`. Floats are combined in float64."""

    op = "scan"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    product: bool = False

    def _check(self) -> None:
        self._expect("x", (None, None, None), DTYPES)
        self._expect("y", self.x.shape, [self.x.dtype])


@dataclass(frozen=True, kw_only=True)
class Extreme(Problem):
    """`y[i, 0, k]` is the largest, or the `smallest`, of `x[i, :, k]`, and `indices` its first place. A NaN wins."""

    op = "extreme"
    outputs = ("y", "indices")

    x: Tensor
    y: Tensor
    indices: Tensor
    smallest: bool = False

    def _check(self) -> None:
        self._expect("x", (None, None, None), DTYPES)
        self._expect("y", (self.x.shape[0], 1, self.x.shape[2]), [self.x.dtype])
        self._expect("indices", self.y.shape, ["int64"])
