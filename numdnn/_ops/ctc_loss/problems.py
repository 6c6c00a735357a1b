"""The CTC loss of `N` sequences of up to `T` steps over `C` classes, and its gradient.

`targets` is `(N, longest)`, or all sequences' labels end to end, or absent if there are none. It and the lengths are
int32 or int64. All tensors but `log_probs` and `dlog_probs` are dense, and those have adjacent classes.

On the host the core checks the lengths, and a candidate launches `check_labels` first. Elsewhere a length is clamped to
its axis, and a sequence has the loss NaN if a label of its own is no class, or lies beyond the end of `targets`.
"""

from dataclasses import dataclass

import numpy as np

from ..._arrays.host import raw_view
from ..._errors import ArgumentError, LabelError
from ...backend._rules import require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor

INTEGERS = ("int32", "int64")


def check_total(total: int, labels: int) -> None:
    """For labels that lie end to end."""
    if total != labels:
        raise ArgumentError(f"ctc_loss: target_lengths add up to {total}, and targets has {labels} labels")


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

    def ranges(self) -> dict[str, tuple[int, int]]:
        return {"input_lengths": (0, self.log_probs.shape[0]), "target_lengths": (0, self.pitch or self.labels)}

    def check_labels(self, stream: int, targets: int, target_lengths: int) -> None:
        """A launch, on those two tensors in the host's memory. What lies past a sequence's length may be anything."""
        assert self.targets is not None
        labels, counts = raw_view(self.targets, targets), raw_view(self.target_lengths, target_lengths)
        if not self.pitch:
            check_total(int(counts.sum()), self.labels)
        wrong = (labels < 0) | (labels >= (classes := self.log_probs.shape[2]))
        if self.pitch:
            wrong &= np.arange(self.pitch) < counts[:, None]
        if wrong.any():
            place = np.argwhere(wrong)[0].tolist()
            raise LabelError(f"ctc_loss: targets{place}={labels[*place]} must be from 0 to {classes - 1}")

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
