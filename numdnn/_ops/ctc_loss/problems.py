"""The CTC loss of `N` sequences of up to `T` steps over `C` classes, and its gradient.

`targets` is `(N, longest)`, or all sequences' labels end to end, or absent if there are none. It and the lengths are
int32 or int64. A length is clamped to its axis. A sequence has the loss NaN if a label of its own is no class, or lies
beyond the end of `targets`. All tensors but `log_probs` and `dlog_probs` are dense, and those have adjacent classes.
"""

from dataclasses import dataclass

from ...backend._rules import require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor

INTEGERS = ("int32", "int64")


@dataclass(frozen=True, kw_only=True)
class Alignment(Problem):
    blank: int = 0
    zero_infinity: bool = False
    log_probs: Tensor  # (T, N, C)
    targets: Tensor | None = None
    input_lengths: Tensor  # (N,), as are the target lengths, the loss and its gradient.
    target_lengths: Tensor

    @property
    def labels(self) -> int:
        """How many there is room for."""
        return self.targets.size if self.targets else 0

    @property
    def pitch(self) -> int:
        """From one sequence's labels to the next's, or 0 if they lie end to end."""
        return self.targets.shape[1] if self.targets and self.targets.ndim == 2 else 0

    @property
    def longest(self) -> int:
        """The most labels that a sequence with a finite loss may have."""
        return min(self.pitch or self.labels, self.log_probs.shape[0])

    def _check_all(self, scores: str, vector: str) -> None:
        self._expect("log_probs", (None,) * 3, FLOATS)
        (_, batch, classes), dtypes = self.log_probs.shape, [self.log_probs.dtype]
        self._expect(scores, self.log_probs.shape, dtypes)
        require(all(classes == 1 or self.tensors[name].strides[2] == 1 for name in scores.split()), "classes have gaps")
        self._expect(vector, (batch,), dtypes, dense=True)
        self._expect("input_lengths target_lengths", (batch,), INTEGERS, dense=True)
        self._expect("targets", (batch, None) if self.pitch else (None,), INTEGERS, dense=True)
        require(0 <= self.blank < classes, "blank must be a class")


@dataclass(frozen=True, kw_only=True)
class CtcLoss(Alignment):
    op = "ctc_loss"
    outputs = ("loss",)

    loss: Tensor

    def _check(self) -> None:
        self._check_all("log_probs", "loss")


@dataclass(frozen=True, kw_only=True)
class CtcLossBackward(Alignment):
    """PyTorch's gradient: `dy` times a class's probability, less the share of the alignments that pass through it.

    Past a sequence's length it is zero. Before, it is NaN if the loss is not finite, unless `zero_infinity` applies.
    """

    op = "ctc_loss_backward"
    outputs = ("dlog_probs",)

    dy: Tensor
    dlog_probs: Tensor

    def _check(self) -> None:
        self._check_all("log_probs dlog_probs", "dy")
