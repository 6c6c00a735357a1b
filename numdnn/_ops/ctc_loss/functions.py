"""The CTC loss."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor
from ...backend.window import MAX_INTEGER
from ..arguments import check_float, check_matches, integer
from ..dense import read_dense, write_dense
from ..gradients import Form, gradient, wanted, with_gradient
from ..memory import listed_beside
from ..registry import register
from .problems import INTEGERS, CtcLoss, CtcLossBackward, check_total

_INPUTS = ("log_probs", "targets", "input_lengths", "target_lengths")


class CtcGradient(NamedTuple):
    """The gradient of `ctc_loss`."""

    log_probs: Any


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """For each sequence, minus the logarithm of the probability of its labels, summed over their alignments.

    log_probs: `(steps, batch, classes)`, as `log_softmax` gives them.
    targets: the labels, as integers: `(batch, longest)`, padded with anything, or all end to end.
        One that is no class is an error on the CPU. On a GPU it makes its sequence's loss NaN.
    input_lengths, target_lengths: each sequence's steps and labels, as a list or an integer array.
    blank: the class that stands for no label.
    zero_infinity: a sequence that has no alignment gets a loss and a gradient of 0.
    """
    steps, labels = (tuple(getattr(array, "shape", ())) or (MAX_INTEGER,) for array in (log_probs, targets))
    if isinstance(input_lengths, tuple | list):
        input_lengths = listed_beside("ctc_loss", "input_lengths", input_lengths, steps[0], "log_probs", log_probs)
    if isinstance(given := target_lengths, tuple | list):
        target_lengths = listed_beside("ctc_loss", "target_lengths", given, labels[-1], "log_probs", log_probs)
        if len(labels) == 1:
            check_total(sum(given), labels[0])
    inputs = log_probs, targets, input_lengths, target_lengths
    return execute(_CTC_LOSS, inputs, (blank, zero_infinity), out, accumulate, save)


def _has_rows(scores: Tensor) -> bool:
    return scores.shape[2] == 1 or scores.strides[2] == 1


def _fields(call: Description, log_probs: Tensor, *integers: Tensor) -> dict[str, Any]:
    scores = log_probs if _has_rows(log_probs) else call.copy(log_probs)
    return dict(zip(_INPUTS, (scores, *(read_dense(call, t) if t.size else None for t in integers)), strict=True))


def _describe(call: Description, log_probs: Tensor, *others: Any) -> None:
    *integers, blank, zero_infinity = others
    check_float(log_probs)
    if log_probs.ndim != 3 or 0 in log_probs.shape[::2]:
        raise ArgumentError(f"log_probs has shape {log_probs.shape}; it must be (steps, batch, classes), with a step")
    for name, tensor in zip(_INPUTS[1:], integers, strict=True):
        if tensor is None or tensor.dtype not in INTEGERS:
            raise ArgumentTypeError(f"{name} is {tensor and tensor.dtype}, and must be an array of int32 or int64")
    (steps, batch, classes), (targets, *lengths) = log_probs.shape, integers
    if targets.ndim != 1 and targets.shape[:-1] != (batch,):
        raise ArgumentError(f"targets has shape {targets.shape}, and must have ({batch}, longest) or one axis")
    for vector, most in zip(lengths, (steps, targets.shape[-1]), strict=True):
        check_matches(vector, (batch,), vector.dtype)
        call.limit(vector, 0, most)
    settings = integer("blank", blank, 0, classes - 1), flag("zero_infinity", zero_infinity)
    loss = write_dense(call, call.result((batch,), log_probs.dtype))
    call.run(CtcLoss(blank=settings[0], zero_infinity=settings[1], loss=loss, **_fields(call, log_probs, *integers)))
    call.save((log_probs, *integers), *settings)


def _describe_backward(call: Description, dy: Tensor, log_probs: Tensor, *others: Any) -> None:
    *integers, needs, blank, zero_infinity = others
    check_matches(dy, log_probs.shape[1:2], log_probs.dtype)
    if (target := gradient(call, wanted(needs, log_probs=Form.of(log_probs))[0])) is not None:
        fields = _fields(call, log_probs, *integers) | {"blank": blank, "zero_infinity": zero_infinity}
        target = target if _has_rows(target) else call.staged(target)
        call.run(CtcLossBackward(dy=read_dense(call, dy), dlog_probs=target, **fields))


_CTC_LOSS = with_gradient(Op("ctc_loss", _describe, _INPUTS), _describe_backward, " ".join(_INPUTS), CtcGradient)

register(ctc_loss, _CTC_LOSS, note="As PyTorch's, it is right for the input of a `log_softmax` that made `log_probs`.")
