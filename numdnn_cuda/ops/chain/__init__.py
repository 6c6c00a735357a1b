"""Chains. The kernels of the first problem take an Ending in place of their result."""

from __future__ import annotations

from numdnn.backend import Candidate, Problem, Proposals, Refusal
from numdnn.backend.problems.chain import Chain
from numdnn.backend.problems.matmul import Matmul

from ...gpu import Gpu
from .. import layer_norm
from ..elementwise.sequel import Sequel
from ..matmul import rows, wgmma


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Chain)
    if not (sequel := Sequel.of(problem)) or problem.shape[-1] % sequel.lanes:
        return [Refusal("chain", "needs float32 arithmetic, and a few arrays whose rows are runs of vectors")]
    if not isinstance(problem.first, Matmul):
        return layer_norm.propose(problem.first, gpu, sequel)
    if any(isinstance(offer, Candidate) for offer in rows.propose(problem.first)):
        return [Refusal("chain", "so few rows are quicker in a kernel of their own")]
    return wgmma.propose(problem.first, gpu, sequel)
