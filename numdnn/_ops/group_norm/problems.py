"""Group normalisation of `(N, C, D, H, W)`.

`mean` and `rstd` are dense `(N, groups)`, in the accumulator's dtype. Per-channel tensors are `(C,)`
and contiguous, in that dtype or the data's.
"""

from dataclasses import dataclass

from ...backend._rules import IMAGES, check_norm, require
from ...backend.activations import IDENTITY, Activation
from ...backend.problem import Problem
from ...backend.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Problem):
    """`y = activation((x - mean) * rstd * weight + bias)`, where `rstd = 1 / sqrt(variance + eps)`."""

    op = "group_norm"
    outputs = ("y", "mean", "rstd")

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    y: Tensor
    mean: Tensor
    rstd: Tensor
    eps: float = 1e-5
    activation: Activation = IDENTITY

    def _check(self) -> None:
        _check_groups(self)


@dataclass(frozen=True, kw_only=True)
class GroupNormBackward(Problem):
    """The gradients of GroupNorm; any of them may be unwanted. The activation's input is computed again."""

    op = "group_norm_backward"
    outputs = ("dx", "dweight", "dbias")

    dy: Tensor
    x: Tensor
    mean: Tensor
    rstd: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    dx: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None
    activation: Activation = IDENTITY

    def _check(self) -> None:
        _check_groups(self)


def _check_groups(problem: GroupNorm | GroupNormBackward) -> None:
    check_norm(problem, IMAGES, (*problem.x.shape[:1], None))
    require(problem.rstd.shape == problem.mean.shape, "mean and rstd must have one shape")
    require(problem.x.shape[1] % problem.mean.shape[1] == 0, "the groups of mean must divide the channels of x")
