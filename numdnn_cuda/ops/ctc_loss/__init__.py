"""The CTC loss."""

from __future__ import annotations

from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal, Tensor, accumulator_dtype
from numdnn.backend.problems.ctc_loss import Alignment, CtcLoss

from ...arguments import Divisor, Long, Null, check_counts, optional
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.vectors import wide_bytes
from ...target import WARP
from .geometry import Lattice, Scores, Sequences

_BLOCKS = (128, 1), (512, 1), (512, 4), (512, 16)  # The threads, and the labels that each holds in its registers.
_THREADS = 128


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Alignment)
    if block := next((block for block in _BLOCKS if problem.longest < block[0] * block[1]), None):
        yield Candidate("ctc_loss/sweep", partial(_sweep, problem, *block))
    else:
        yield Refusal("ctc_loss/sweep", f"takes fewer than {_BLOCKS[-1][0] * _BLOCKS[-1][1]} labels in a sequence")


def _scores(tensor: Tensor) -> Scores:
    return Scores(tensor, Long(tensor.strides[0]), Long(tensor.strides[1]))


def _sweep(p: Any, threads: int, pairs: int, plan: Planner) -> None:
    (steps, batch, classes), wide = p.log_probs.shape, accumulator_dtype(p.log_probs.dtype)
    check_counts(steps * batch, 2 * p.labels + 3 * batch)
    given = _scores(p.log_probs), optional(p.targets, "int64"), p.input_lengths, p.target_lengths
    g = Sequences(*given, steps, Divisor.of(batch), classes, p.blank, p.zero_infinity, p.labels, p.pitch)
    sweep = Kernel("ctc_loss.sweep", (wide, pairs, threads), threads, 1, 2 * threads * wide_bytes(wide))
    if isinstance(p, CtcLoss):
        launch(plan, sweep, batch, g, Lattice(Null(wide), Null("int32"), Null("int32")), p.loss)
        return
    states, links = plan.scratch((2, steps, p.labels + batch, 2), wide), plan.scratch((p.labels + 1,), "int32")
    lattice, losses = Lattice(states, links, plan.scratch((batch, 4), "int32")), plan.scratch((batch,), wide)
    launch(plan, sweep, 3 * batch, g._replace(zero_infinity=False), lattice, losses)
    kernel, blocks = Kernel("ctc_loss.gradient", (wide, _THREADS), _THREADS), ceil_div(steps * batch * WARP, _THREADS)
    launch(plan, kernel, blocks, g, lattice, losses, p.dy, _scores(p.dlog_probs))
