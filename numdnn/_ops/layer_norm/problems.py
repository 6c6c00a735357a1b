"""Normalisation of each row of `(rows, length)`. Every tensor is dense.

`mean` and `rstd` are `(rows,)`, in the accumulator's dtype. The parameters and their gradients are
`(length,)`, in that dtype or the data's. Without `mean`, the mean is taken to be 0: that is RMS norm.
With `narrow`, `x` is float32 and `y` or `dy` is of halves, as under autocast.
"""

from dataclasses import dataclass, field, replace

from ...backend._rules import check_norm, require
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
    narrow: bool = field(default=False, metadata={"since": 2})

    def _check(self) -> None:
        check_norm(_widened(self, "y"), (None, None), self.x.shape[:1], dense=True)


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
    narrow: bool = field(default=False, metadata={"since": 2})

    def _check(self) -> None:
        check_norm(_widened(self, "dy"), (None, None), self.x.shape[:1], dense=True)


def _widened(problem: LayerNorm | LayerNormBackward, name: str) -> Problem:
    if not problem.narrow:
        return problem
    problem._expect(name, None, ("float16", "bfloat16"))
    require(problem.x.dtype == "float32", "with narrow, x must be float32")
    return problem.with_tensors({name: replace(problem.tensors[name], dtype="float32")})
