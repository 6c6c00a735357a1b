"""Problems that reduce `(N, C, D, H, W)` to one value per channel.

Per-channel tensors are `(C,)` and contiguous. `mean` and `rstd` have the accumulator's dtype; each
of the others has that or the data's.
"""

from dataclasses import dataclass, field

from ...backend._rules import IMAGES, check_moments, check_norm, require
from ...backend.activations import IDENTITY, Activation
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor


@dataclass(frozen=True, kw_only=True)
class Moments(Problem):
    """The two rows of `moments` are each channel's mean and its biased variance, in the accumulator's dtype.

    Where the sum of the squared deviations overflows, the variance may be infinite or NaN.
    """

    op = "moments"
    outputs = ("moments",)
    since = 2

    x: Tensor
    moments: Tensor

    def _check(self) -> None:
        self._expect("x", IMAGES, FLOATS)
        check_moments(self, self.x)


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Problem):
    """`y = activation((x - mean) * rstd * weight + bias + residual)`. `y` may be exactly `residual`.

    In training the statistics are the batch's, and the running ones, if given, move towards them
    (the variance unbiased). Otherwise they are the running ones, which are only read. Either way
    `mean` and `rstd = 1 / sqrt(variance + eps)` receive what was used.

    `moments` are those of `x`, if they are known already. A variance there that is not finite is worked out again.
    """

    op = "batch_norm"
    outputs = ("y", "mean", "rstd", "running_mean", "running_var")

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    y: Tensor
    mean: Tensor
    rstd: Tensor
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    activation: Activation = IDENTITY
    moments: Tensor | None = field(default=None, metadata={"since": 2})

    def writes(self, name: str) -> bool:
        return super().writes(name) and (self.training or not name.startswith("running_"))

    def _check(self) -> None:
        _check_batch(self)
        check_moments(self, self.x)
        require(self.training or not self.moments, "only training uses moments")
        absent = [self.running_mean, self.running_var].count(None)
        require(absent in (0, 2 * self.training), "it needs both running statistics, or in training neither")


@dataclass(frozen=True, kw_only=True)
class BatchNormBackward(Problem):
    """The gradients of BatchNorm; any of them may be unwanted.

    The activation's slope is taken at `y` if that is given. Otherwise there was no residual, and
    it is taken at the activation's input, computed again from `x`. `dresidual` is `dy` times that
    slope. Outside training the statistics do not depend on `x`.
    """

    op = "batch_norm_backward"
    outputs = ("dx", "dweight", "dbias", "dresidual")

    dy: Tensor
    x: Tensor
    y: Tensor | None = None
    mean: Tensor
    rstd: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    dx: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None
    dresidual: Tensor | None = None
    training: bool = False
    activation: Activation = IDENTITY

    def _check(self) -> None:
        _check_batch(self)


def _check_batch(problem: BatchNorm | BatchNormBackward) -> None:
    check_norm(problem, IMAGES, problem.x.shape[1:2])
    require(
        not problem.training or problem.x.size > problem.x.shape[1], "training needs more than one value per channel"
    )
