"""Convolution of images, whose three or so channels are too few for tensor cores.

A copy puts the rows under the filter side by side, as channels. One window is then a single run of
that copy, which overlaps the next window's, and the rest is a 1×1 convolution. No pixel outside a
window is multiplied, even by zero.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import Candidate, Planner, Proposals, Tensor, Window
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Transform

from ...arguments import Divisor, Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.contraction.geometry import Fold
from ...skeletons.sweep.geometry import ceil_div
from ...skeletons.vectors import WIDEST, as_bits
from ...skeletons.window import check_positions
from .roles import Roles, build_named

Problem = Conv | ConvBackwardWeight
Proposer = Callable[[Problem, Gpu], Proposals]

_THREADS = 256
_MOST_CHANNELS, _MOST_FOLDED = 4, 64


class _Layout(NamedTuple):
    """The copies of the input and of the weight, each `(outer, rows, pixels, pitch)`."""

    x: Tensor
    weight: Tensor
    lanes: int

    @classmethod
    def of(cls, roles: Roles, gpu: Gpu) -> _Layout:
        x, weight, y, window = roles
        lanes, folded, stride = WIDEST // x.itemsize, window.size[1] * x.shape[1], window.stride[2]
        if gpu.target.has_wgmma and lanes == 8 and stride % 2 == 0:
            lanes = 4  # The copy engine needs only the start of each window aligned.
        pitch, width = folded + -folded % lanes, (y.shape[4] - 1) * stride + window.size[2]
        images = Planner.scratch((x.shape[0], y.shape[3], width + width % 2, pitch), x.dtype)
        return cls(
            images, Planner.scratch((weight.shape[1], 1, window.size[2] + window.size[2] % 2, pitch), x.dtype), lanes
        )

    def pointwise(self, problem: Problem) -> Problem:
        (batch, height, _, pitch), y, window = self.x.shape, Roles.of(problem).y, problem.window
        length = window.size[2] * pitch
        steps = (self.x.strides[0], 1, 0, self.x.strides[1], window.stride[2] * pitch)
        x = self.x.view((batch, length, 1, height, y.shape[4]), steps)
        weight = self.weight.view((1, y.shape[1], length, 1, 1, 1), (0, self.weight.strides[0], 1, 0, 0, 0))
        if isinstance(problem, Conv):
            return replace(problem, x=x, weight=weight, window=Window())
        return replace(problem, x=x, dweight=weight, window=Window(), accumulate=False)


def propose(problem: Problem, gpu: Gpu, on_tensor_cores: Proposer) -> Proposals:
    roles = x, weight, y, window = Roles.of(problem)
    flat = x.shape[2] == y.shape[2] == window.size[0] == 1 and not window.before[0] and window.dilation[2] == 1
    if (
        flat
        and weight.shape[0] == 1
        and x.shape[1] <= _MOST_CHANNELS
        and 1 < window.size[1] * x.shape[1] <= _MOST_FOLDED
    ):
        for offer in on_tensor_cores(_Layout.of(roles, gpu).pointwise(problem), gpu):
            if isinstance(offer, Candidate):
                yield Candidate(
                    offer.name.replace("gemm", "fold"), partial(_build, problem, offer.name, on_tensor_cores)
                )


def _fold(plan: Planner, source: Tensor, target: Tensor, window: Window, lanes: int) -> None:
    """`source` is (outer, channel, height, width)."""
    items, (_, height, width, _) = target.size // target.shape[3], target.shape
    geometry = Fold(
        items,
        Divisor.of(width),
        Divisor.of(height),
        window.stride[1],
        window.dilation[1],
        (window.before[1], window.before[2]),
        (source.shape[2], source.shape[3]),
        tuple(map(Long, source.strides)),
    )
    options = (as_bits(source).dtype, lanes, window.size[1], source.shape[1], _THREADS)
    launch(
        plan,
        Kernel("conv.fold.fold_rows", options, _THREADS),
        ceil_div(items, _THREADS),
        as_bits(source),
        as_bits(target),
        geometry,
    )


def _build(problem: Problem, name: str, on_tensor_cores: Proposer, plan: Planner) -> None:
    roles = x, weight, _, window = Roles.of(problem)
    check_positions(x, window)
    layout = _Layout.of(roles, gpu_of(plan))
    filters = weight.reshape(*weight.shape[1:3], *weight.shape[4:])
    _fold(plan, x.reshape(*x.shape[:2], *x.shape[3:]), layout.x, window, layout.lanes)
    if isinstance(problem, Conv):
        fill = partial(_fold, plan, filters, window=Window(window.size), lanes=layout.lanes)
        layout = layout._replace(weight=plan.pack(weight, "fold", layout.weight, fill))
    build_named(on_tensor_cores(layout.pointwise(problem), gpu_of(plan)), name, plan)
    if isinstance(problem, ConvBackwardWeight):
        steps = (layout.weight.strides[0], 1, filters.shape[1], layout.weight.shape[3])
        plan.run(Transform(x=layout.weight.view(filters.shape, steps), y=filters, accumulate=problem.accumulate))
