"""The CTC loss."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, accumulator_dtype
from numdnn.backend.problems.ctc_loss import CtcLossBackward

from ...device import CpuDevice
from ...launch import Absent, Private, Work, launch, variant_of
from ...skeletons.blocking import round_up
from .geometry import Sequences

_FLOPS_PER_LABEL = 200  # Two exponentials and two logarithms.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    yield Candidate("ctc_loss/sweep", partial(_sweep, problem))


def _sweep(p: Any, plan: Planner) -> None:
    (steps, batch, classes), backward = p.log_probs.shape, isinstance(p, CtcLossBackward)
    wide, result = accumulator_dtype(p.log_probs.dtype), p.dlog_probs if backward else p.log_probs
    tile, strides = variant_of(plan).shape(1, 1, wide), (*p.log_probs.strides[:2], *result.strides[:2])
    g = Sequences(steps, classes, p.blank, p.zero_infinity, p.labels, p.pitch, *strides)
    line = round_up(p.longest + 1, tile.columns) + tile.columns
    given = [p.log_probs, p.targets or Absent("int64"), p.input_lengths, p.target_lengths]
    rows = Private(line * (3 + 2 * (steps + 3 if backward else 2)), wide)
    others = [p.dy, p.dlog_probs, rows, Private(classes + tile.columns, wide)] if backward else [p.loss, rows]
    work = Work(batch, p.bytes_moved * backward, steps * batch * line * _FLOPS_PER_LABEL * (1 + backward))
    operands: Any = [given, *others]
    if p.targets and not backward:
        plan.launch(p.check_labels, p.targets, p.target_lengths)
    launch(plan, f"ctc_loss.{p.op}", (tile, wide), work, g, operands)
