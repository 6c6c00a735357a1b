"""Normalisation of each row of `(rows, length)`. Every tensor is dense.

`mean` and `rstd` are `(rows,)`, in the accumulator's dtype. The parameters and their gradients are
`(length,)`, in that dtype or the data's. Without `mean`, the mean is taken to be 0: that is RMS norm.
"""

from dataclasses import dataclass

from ...backend._rules import check_norm
from ...backend.problem import Problem
from ...backend.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Problem):
    """`y = (x - mean) * rstd * weight + bias`, where `rstd = 1 / sqrt(average((x - mean) ** 2) + eps)`."""

    op = "layer_norm"
    outputs = ("y", "mean", "rstd")

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    y: Tensor
    mean: Tensor | None = None
    rstd: Tensor
    eps: float = 1e-5

    def _check(self) -> None:
        check_norm(self, (None, None), self.x.shape[:1], dense=True)


@dataclass(frozen=True, kw_only=True)
class LayerNormBackward(Problem):
    """The gradients of LayerNorm; any of them may be unwanted."""

    op = "layer_norm_backward"
    outputs = ("dx", "dweight", "dbias")

    dy: Tensor
    x: Tensor
    mean: Tensor | None = None
    rstd: Tensor
    weight: Tensor | None = None
    dx: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None

    def _check(self) -> None:
        check_norm(self, (None, None), self.x.shape[:1], dense=True)
