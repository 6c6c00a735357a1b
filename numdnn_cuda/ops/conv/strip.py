"""Convolution with few channels in a group and any window, and its weight gradient."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from numdnn.backend import Candidate, Planner, Proposals, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import Divisor, Long
from ...gpu import gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.vectors import lanes_along, wide_bytes
from ...skeletons.window import THREADS, volume_of
from ...skeletons.window.geometry import Filters, Volume
from .endings import with_ending
from .roles import DirectPass, Roles, sum_over_parts

_GROUPS_LAST = (1, 2, 3, 4, 5, 0)
_BLOCKS = 32  # For each multiprocessor.


class _Strip(NamedTuple):
    axis: int  # The spatial axis that it lies along.
    length: int
    chunk: int


def propose(problem: DirectPass) -> Proposals:
    _, _, y, window = Roles.of(problem)
    # In channels-first data neighbouring threads take neighbouring columns, so the strip goes down.
    axes = (2, 1, 0) if y.channels_last else (1, 0, 2)
    sliding = [
        a for a in axes if window.stride[a] == window.dilation[a] == 1 and min(window.size[a], y.shape[2 + a]) > 1
    ]
    strips = [_Strip(axis, 16, 8) if window.size[axis] > 4 else _Strip(axis, 8, 4) for axis in sliding[:1]]
    for strip in (*strips, _Strip(1, 1, 1)):
        name = f"strip/{'nhwc' if y.channels_last else 'nchw'}/{strip.length}x{strip.chunk}"
        yield Candidate(
            name,
            partial(_convolve, problem, strip) if isinstance(problem, Conv) else partial(_correlate, problem, strip),
        )


def _lanes(roles: Roles, strip: _Strip, residual: Tensor | None = None) -> int:
    if roles.weight.shape[1:3] != (1, 1):
        return 1
    return lanes_along(1, roles.x, roles.y, residual, most=2 if strip.length > 8 else 4)


def _geometry(roles: Roles, strip: _Strip, lanes: int, blocks: int) -> tuple[Volume, Filters]:
    x, weight, y, window = roles
    outer, inner = (axis for axis in range(3) if axis != strip.axis)
    visited = [ceil_div(size, strip.length if axis == strip.axis else 1) for axis, size in enumerate(y.shape[2:])]
    volume = volume_of(window, x, y, visited, lanes, blocks, (outer, strip.axis, inner), weight.strides[3:])
    return volume, Filters(Divisor.of(weight.shape[1]), weight.shape[2], *map(Long, weight.strides[:3]))


def _convolve(problem: Conv, strip: _Strip, plan: Planner) -> None:
    with with_ending(plan, problem) as (p, formula, epilogue):
        roles, dtype = Roles.of(p), p.x.dtype
        lanes = _lanes(roles, strip, p.residual)
        if not p.weight.has_vectors(0, lanes):
            roles = roles._replace(weight=plan.copy(p.weight, _GROUPS_LAST))
        volume, filters = _geometry(roles, strip, lanes, _BLOCKS * gpu_of(plan).multiprocessors)
        kernel = Kernel("conv.strip.convolve", (dtype, lanes, *strip[1:], THREADS, formula), THREADS)
        launch(plan, kernel, volume.sweep.blocks, p.x, roles.weight, p.y, volume, filters, epilogue)


def _correlate(problem: ConvBackwardWeight, strip: _Strip, plan: Planner) -> None:
    roles, dtype = Roles.of(problem), problem.x.dtype
    lanes, size = _lanes(roles, strip), problem.window.size[strip.axis]
    jobs = roles.weight.shape[2] * problem.window.taps // size * ceil_div(size, strip.chunk)
    blocks = ceil_div(_BLOCKS * gpu_of(plan).multiprocessors, jobs)
    kernel = Kernel(
        "conv.strip.correlate", (dtype, lanes, *strip[1:], THREADS), THREADS, 1, THREADS * lanes * wide_bytes(dtype)
    )

    def write(parts: Tensor) -> None:
        volume, filters = _geometry(roles._replace(weight=parts), strip, lanes, blocks)
        arguments = (problem.x, problem.dy, parts, volume, filters, Divisor.of(jobs), Long(parts.size))
        launch(plan, kernel, volume.sweep.blocks * jobs, *arguments)

    sum_over_parts(plan, problem, None, _geometry(roles, strip, lanes, blocks)[0].sweep.parts, write)
