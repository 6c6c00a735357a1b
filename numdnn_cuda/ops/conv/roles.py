"""What a convolution and its gradients have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from numdnn import UnsupportedError
from numdnn.backend import Candidate, Order, Planner, Proposals, Tensor, Window, accumulator_dtype
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight

from ...arguments import check_counts
from ...gpu import Gpu
from ...skeletons.contraction.geometry import FEW_CHANNELS
from ...skeletons.contraction.tiers import refuse_mma
from ...skeletons.orders import order_of
from ...skeletons.reduction import add_parts
from ...skeletons.window import check_positions

AnyPass = Conv | ConvBackwardInput | ConvBackwardWeight
DirectPass = Conv | ConvBackwardWeight  # The input gradient is mostly made of forward passes.
Proposer = Callable[[DirectPass, Gpu], Proposals]

FILTERS_LAST: Order = (0, 1, 3, 4, 5, 2)  # A weight's memory order with the input channel innermost.
OUTPUTS_LAST: Order = (0, 2, 3, 4, 5, 1)  # And with the output channel, which is one transposition from PyTorch's.

_SPARE_BYTES, _GROWTH = 1 << 28, 2  # A copy may take so much workspace, or so many times what the images do.


class Roles(NamedTuple):
    """The tensors shaped as the forward pass's input, weight and output."""

    x: Tensor
    weight: Tensor
    y: Tensor
    window: Window

    @classmethod
    def of(cls, problem: AnyPass) -> Roles:
        tensors = problem.tensors
        x, weight, y = (tensors.get(name) or tensors[f"d{name}"] for name in ("x", "weight", "y"))
        return cls(x, weight, y, problem.window)

    def affords(self, nbytes: int) -> bool:
        """Whether an algorithm may spread the images over so much workspace."""
        return nbytes <= max(_SPARE_BYTES, _GROWTH * (self.x.nbytes + self.y.nbytes))

    @property
    def is_head(self) -> bool:
        """Whether it is the mirror image of a layer with few input channels."""
        return self.weight.shape[1] <= FEW_CHANNELS < self.weight.shape[2] and max(self.window.stride) == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads the same input pixel, and no other."""
        steps = (step for step, size in zip(self.window.stride, self.y.shape[2:], strict=True) if size > 1)
        aligned = self.x.shape[2:] == self.y.shape[2:] and not any(self.window.before)
        return self.window.taps == 1 and aligned and max(steps, default=1) == 1


def refuse_gathering(problem: AnyPass, gpu: Gpu) -> str:
    """Why `mma.sync` cannot read its tensors where they lie, or nothing if it can."""
    x, weight, y, window = Roles.of(problem)
    try:
        check_positions(x, window)
        check_counts(y.shape[1])
    except UnsupportedError as error:
        return str(error)
    return refuse_mma(weight.dtype, problem.precision, 0, gpu)


def build_named(offers: Proposals, name: str, plan: Planner) -> None:
    """For a candidate that restates its problem, and stands for one of the candidates of that."""
    next(offer for offer in offers if isinstance(offer, Candidate) and offer.name == name).build(plan)


def with_plain_epilogue(plan: Planner, problem: Conv) -> AbstractContextManager[Conv]:
    """The problem with a contiguous bias, and a residual that lies as the output does."""
    residual, y = problem.residual, problem.y
    if residual is None or residual.strides == y.strides:
        return plan.dense(problem, bias=None)
    order = order_of(y)
    return plan.dense(problem, bias=None, residual=order, y=order)


def sum_over_parts(
    plan: Planner, problem: ConvBackwardWeight, order: Order | None, count: int, write: Callable[[Tensor], None]
) -> None:
    """Plan `write(parts)`, which fills `count` dense weight gradients in a row, and then their sum.

    A single part is written straight to the result, and has its dtype.
    """
    with plan.dense(problem, 16, dweight=order) as dense:
        total = dense.dweight
        if count == 1 and not dense.accumulate:
            write(total)
            return
        parts = plan.scratch((count, total.size), accumulator_dtype(total.dtype))
        write(parts.view(total.shape, total.strides))
        add_parts(plan, parts, total, dense.accumulate)
