"""A pointwise convolution of channels-first images is a batch of products, which Hopper reads as it lies."""

from __future__ import annotations

from numdnn.backend import Candidate, Proposals
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.matmul import Matmul

from ...gpu import Gpu
from ...skeletons.contraction.stacks import is_stack
from .roles import DirectPass, Roles


def propose(problem: DirectPass, gpu: Gpu) -> Proposals:
    """A product has no bias for its rows, so there must be none."""
    if not (isinstance(problem, Conv) and gpu.target.has_wgmma and problem.x.itemsize == 2):
        return
    groups, filters, channels = problem.weight.shape[:3]
    if groups > 1 or problem.bias or problem.scales or problem.moments or not Roles.of(problem).is_pointwise:
        return
    batch, pixels = problem.y.shape[0], problem.y.size // (problem.y.shape[0] * filters)
    x, y, residual = (
        t.try_reshape((*t.shape[:2], pixels)) for t in (problem.x, problem.y, problem.residual or problem.y)
    )
    if x and y and residual and all(is_stack(planes, written=True) for planes in (x, y, residual)):
        product = Matmul(
            a=problem.weight.reshape(filters, channels).broadcast((batch, filters, channels)),
            b=x,
            residual=problem.residual and residual,
            y=y,
            activation=problem.activation,
            accumulate=problem.accumulate,
        )
        yield Candidate("planes", lambda plan: plan.run(product))
