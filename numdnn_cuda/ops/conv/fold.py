"""Convolution of images, whose three or so channels are too few for tensor cores.

A copy puts the rows under the filter, of every plane, side by side, as channels. One window is then a
single run of that copy, which overlaps the next window's, and the rest is a 1×1 convolution. No pixel
outside a window is multiplied, even by zero.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import Candidate, Planner, Proposals, Refusal, Tensor, Window
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Transform

from ...arguments import MAX_COUNT, Divisor, Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div, round_up
from ...skeletons.vectors import as_bits
from ...skeletons.window import check_positions
from ...target import WIDEST
from .fold_geometry import Fold
from .roles import DirectPass, Proposer, Roles, build_named

_THREADS = 256
_MOST_CHANNELS, _MOST_FOLDED = 4, 64


class _Layout(NamedTuple):
    """The copies of the input and of the weight, each `(outer, planes, rows, pixels, pitch)`."""

    x: Tensor
    weight: Tensor
    lanes: int

    @classmethod
    def of(cls, roles: Roles, gpu: Gpu) -> _Layout:
        x, weight, y, window = roles
        lanes, folded, stride, size = WIDEST // x.itemsize, _folded(roles), window.stride[2], window.size[2]
        if gpu.target.has_wgmma and lanes == 8 and stride % 2 == 0:
            lanes = 4  # The copy engine needs only the start of each window aligned.
        pitch, width = round_up(folded, lanes), (y.shape[4] - 1) * stride + size
        images = Planner.scratch((x.shape[0], *y.shape[2:4], round_up(width, 2), pitch), x.dtype)
        filters = Planner.scratch((weight.shape[1], 1, 1, round_up(size, 2), pitch), x.dtype)
        return cls(images, filters, lanes if pitch % 8 else WIDEST // x.itemsize)

    def pointwise(self, problem: DirectPass) -> DirectPass:
        pitch, y, window = self.x.shape[4], Roles.of(problem).y, problem.window
        length, steps = window.size[2] * pitch, (self.x.strides[0], 1, *self.x.strides[1:3], window.stride[2] * pitch)
        x = self.x.view((y.shape[0], length, *y.shape[2:]), steps)
        weight = self.weight.view((1, y.shape[1], length, 1, 1, 1), (0, self.weight.strides[0], 1, 0, 0, 0))
        if isinstance(problem, Conv):
            return _flattened(replace(problem, x=x, weight=weight, window=Window()))
        return _flattened(replace(problem, x=x, dweight=weight, window=Window(), accumulate=False))


def _folded(roles: Roles) -> int:
    return roles.window.size[0] * roles.window.size[1] * roles.x.shape[1]


def _flattened(problem: DirectPass) -> DirectPass:
    """With its planes as further rows, if all its volumes allow that."""
    volumes = {name: t for name, t in problem.tensors.items() if t.ndim == 5}
    flat = {name: t.try_reshape((*t.shape[:2], 1, t.shape[2] * t.shape[3], t.shape[4])) for name, t in volumes.items()}
    return problem if None in flat.values() else problem.with_tensors({name: t for name, t in flat.items() if t})


def propose(problem: DirectPass, gpu: Gpu, on_tensor_cores: Proposer) -> Proposals:
    roles = x, weight, _, window = Roles.of(problem)
    is_image = weight.shape[0] == 1 and x.shape[1] <= _MOST_CHANNELS
    if not (is_image and window.dilation[2] == 1 and 1 < _folded(roles) <= _MOST_FOLDED):
        return
    layout = _Layout.of(roles, gpu)
    if not roles.affords(layout.x.nbytes) or layout.x.size // layout.x.shape[4] > MAX_COUNT:
        yield Refusal("fold", "would need too much workspace for its copy of the images")
        return
    for offer in on_tensor_cores(layout.pointwise(problem), gpu):
        if isinstance(offer, Candidate):
            yield Candidate(offer.name.replace("gemm", "fold"), partial(_build, problem, offer.name, on_tensor_cores))


def _fold(plan: Planner, source: Tensor, target: Tensor, window: Window, lanes: int) -> None:
    """`source` is (outer, channel, depth, height, width)."""
    items, (width, height, depth) = target.size // target.shape[4], map(Divisor.of, target.shape[3:0:-1])
    steps = window.stride, window.dilation, window.before
    geometry = Fold(items, width, height, depth, *steps, source.shape[2:], tuple(map(Long, source.strides)))
    options = (as_bits(source).dtype, lanes, *window.size[:2], source.shape[1], _THREADS)
    kernel = Kernel("conv.fold.fold_rows", options, _THREADS)
    launch(plan, kernel, ceil_div(items, _THREADS), as_bits(source), as_bits(target), geometry)


def _build(problem: DirectPass, name: str, on_tensor_cores: Proposer, plan: Planner) -> None:
    roles = x, weight, _, window = Roles.of(problem)
    check_positions(x, window)
    layout, filters = _Layout.of(roles, gpu_of(plan)), weight.reshape(*weight.shape[1:])
    _fold(plan, x, layout.x, window, layout.lanes)
    if isinstance(problem, Conv):
        fill = partial(_fold, plan, filters, window=Window(window.size), lanes=layout.lanes)
        layout = layout._replace(weight=plan.pack(weight, "fold", layout.weight, fill))
    build_named(on_tensor_cores(layout.pointwise(problem), gpu_of(plan)), name, plan)
    if isinstance(problem, ConvBackwardWeight):
        channels, pitch = filters.shape[1], layout.weight.shape[4]
        steps = (layout.weight.strides[0], 1, window.size[1] * channels, channels, pitch)
        plan.run(Transform(x=layout.weight.view(filters.shape, steps), y=filters, accumulate=problem.accumulate))
