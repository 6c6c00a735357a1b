"""2-D convolution of halves and its weight gradient, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import CHANNELS_LAST, IDENTITY, Candidate, Order, Planner, Proposals, Refusal, Tensor, Window
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import MAX_COUNT, Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.geometry import Correlation, Pixels, Sliding, Tally, Tile
from ...skeletons.contraction.pipeline_geometry import HalfLayout, Stages
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.moments import in_parts
from ...skeletons.sweep.geometry import ceil_div
from ...target import WARP
from ...tensor_map import PANEL, TensorMap
from .roles import FILTERS_LAST, Roles, sum_over_parts

Problem = Conv | ConvBackwardWeight

_RUN = 8  # The copy engine wants strides in multiples of 16 bytes.
_MAX_CORNER, _MAX_STRIDE = 127, 8  # What the fields of a 4-D im2col map hold.
_TOLERATED_ROUNDS = 1.04  # Of those that all multiprocessors would take, for blocks that keep to their columns.
_LONGEST_SPLIT = 1024  # Steps. A longer sum would drift.


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    step: float  # Microseconds that a multiprocessor of a busy H200 takes for 64 of the depth.
    resident: int = 1

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.columns, 2 * self.rows + WARP, self.stages)

    @property
    def ring_bytes(self) -> int:
        return Stages.of(self.tile).end

    def __str__(self) -> str:
        return f"gemm/wgmma/{self.rows}x{self.columns}x{self.stages}"


FORWARD = (
    Tiling(128, 128, 5, 0.37),
    Tiling(128, 256, 3, 0.70),
    Tiling(256, 128, 3, 0.77),
    Tiling(256, 64, 4, 0.48),
    Tiling(128, 64, 3, 0.28, resident=2),
    Tiling(64, 64, 6, 0.17, resident=2),
)
_GATHERING = [tiling for tiling in FORWARD if tiling[:2] != (256, 128)]  # That has no registers left for moments.
_BACKWARD = (
    Tiling(128, 128, 6, 0.40),
    Tiling(128, 256, 4, 0.70),
    Tiling(128, 192, 5, 0.55),
    Tiling(256, 128, 4, 0.77),
    Tiling(128, 64, 8, 0.30),
    Tiling(64, 192, 6, 0.40),
    Tiling(64, 64, 6, 0.17, resident=2),
)


def propose(problem: Problem, gpu: Gpu, members: int) -> Proposals:
    roles = Roles.of(problem)
    if reason := _refuse(roles, gpu):
        yield Refusal("gemm/wgmma", reason)
    elif isinstance(problem, Conv):
        tilings = (
            tiling
            for tiling in (_GATHERING if problem.moments else FORWARD)
            if _keeps_to_a_group(roles, tiling.columns)
        )
        for tiling in sorted(tilings, key=partial(forward_time, problem, gpu)):
            yield Candidate(str(tiling), partial(_convolve, problem, tiling, members))
    else:
        tilings = (tiling for tiling in _BACKWARD if _keeps_to_a_group(roles, tiling.rows))
        for tiling in sorted(tilings, key=lambda tiling: _split(roles, gpu, tiling).time):
            yield Candidate(str(tiling), partial(_correlate, problem, tiling))


def _refuse(roles: Roles, gpu: Gpu) -> str:
    x, weight, y, window = roles
    if not gpu.target.has_wgmma:
        return "needs sm_90a"
    if x.itemsize != 2:
        return "needs float16 or bfloat16"
    if weight.shape[0] > 1 and (weight.shape[1] % PANEL or weight.shape[2] % PANEL):
        return f"needs one group, or the channels of each in multiples of {PANEL}"
    if y.shape[1] % _RUN or (
        x.shape[1] % _RUN
        and not (is_mappable(x, 1) and x.shape[1] % 2 == 0 and window.taps == 1 and is_mappable(weight, 2))
    ):
        return f"needs channels in multiples of {_RUN}"
    return refuse_window(roles)


def _keeps_to_a_group(roles: Roles, filters: int) -> bool:
    """Whether a tile of so many filters reads the input channels of one group."""
    return roles.weight.shape[0] == 1 or roles.weight.shape[1] % filters == 0


def refuse_window(roles: Roles) -> str:
    """Why the copy engine cannot gather these windows, or nothing if it can."""
    x, _, y, window = roles
    if x.shape[2] != 1 or y.shape[2] != 1 or window.size[0] != 1 or window.before[0]:
        return "needs one or two spatial axes"
    low, high = _corners(x, y, window)
    if max(map(abs, (*low, *high, *window.reach))) > _MAX_CORNER or max(window.stride[1:]) > _MAX_STRIDE:
        return f"needs strides up to {_MAX_STRIDE}, and padding and filters that reach up to {_MAX_CORNER}"
    if max(y.size // y.shape[1], x.shape[1]) > MAX_COUNT:
        return "needs counts of pixels and channels that fit its 32-bit coordinates"
    return ""


def is_mappable(tensor: Tensor, inner: int, signed: tuple[int, ...] = ()) -> bool:
    """Whether a tensor map can describe it, with `inner` innermost. Only the `signed` axes may run backwards."""
    others = [(axis, step) for axis, step in enumerate(tensor.strides) if axis != inner and tensor.shape[axis] > 1]
    usable = all(
        step * tensor.itemsize % 16 == 0 and (step > 0 or (step < 0 and axis in signed)) for axis, step in others
    )
    return tensor.strides[inner] == 1 and tensor.alignment == 16 and usable


def _corners(x: Tensor, y: Tensor, window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    """How far the first and the last window's corners lie from the image's."""
    top, left = (-padding for padding in window.before[1:])
    bottom, right = ((y.shape[axis] - 1) * window.stride[axis - 2] - (x.shape[axis] - 1) for axis in (3, 4))
    return (top, left), (top + bottom, left + right)


def pixels_of(tensor: Tensor, rows: int, roles: Roles | None = None, run: int = PANEL) -> Pixels:
    """The tensor's own pixels, or with `roles` the windows of that convolution over it."""
    batch, channels, _, height, width = tensor.shape
    image = tensor.permute(*CHANNELS_LAST).reshape(batch, height, width, channels)
    if roles is None or roles.is_pointwise:
        matrix = image.try_reshape((batch * height * width, channels))
        return (
            Pixels(TensorMap(matrix, rows, run=run), True)
            if matrix
            else Pixels(TensorMap(image, rows, ((0, 0), (0, 0)), run=run), False)
        )
    corners, stride = _corners(tensor, roles.y, roles.window), (roles.window.stride[1], roles.window.stride[2])
    return Pixels(TensorMap(image, rows, corners, stride, run), False, stride, corners[0])


def sliding_of(roles: Roles, depth: int = PANEL) -> Sliding:
    (_, height, width), (_, down, across) = roles.window.size, roles.window.dilation
    sizes, (filters, channels) = map(Divisor.of, roles.y.shape[3:]), roles.weight.shape[1:3]
    panels = ceil_div(channels, depth)
    return Sliding(next(sizes), next(sizes), (height, width), (down, across), panels, Divisor.of(filters))


def _has_a_map(weight: Tensor, inner: int) -> bool:
    """Whether `filters_of` can describe it. The groups must follow each other along the other channel."""
    outer = 3 - inner
    in_a_row = weight.shape[0] == 1 or weight.strides[0] == weight.shape[outer] * weight.strides[outer]
    return in_a_row and is_mappable(weight, inner, (4, 5))


def filters_of(weight: Tensor, inner: int, rows: int, run: int = PANEL) -> tuple[TensorMap, tuple[int, int, int]]:
    """A map over (the other channel of every group, tap, `inner` channel), and the number in it of each tap."""
    outer, steps = 3 - inner, weight.strides[4:]
    reaches = [(size - 1) * step for size, step in zip(weight.shape[4:], steps, strict=True)]
    unit, lowest = math.gcd(*steps) or 16 // weight.itemsize, sum(min(reach, 0) for reach in reaches)
    shape = (weight.shape[0] * weight.shape[outer], sum(map(abs, reaches)) // unit + 1, weight.shape[inner])
    view = weight.view(shape, (weight.strides[outer], unit, 1), lowest)
    return TensorMap(view, rows, run=run), (-lowest // unit, steps[0] // unit, steps[1] // unit)


def forward_time(problem: Conv, gpu: Gpu, tiling: Tiling, depth: int = PANEL) -> float:
    roles, filters = Roles.of(problem), problem.y.shape[1]
    tiles = ceil_div(roles.y.size // filters, tiling.rows) * ceil_div(filters, tiling.columns)
    # With one block on a multiprocessor nothing hides an epilogue, nor the wait for its residual.
    epilogue = (
        0.25 + tiling.rows * tiling.columns / 30000 + 0.6 * (problem.residual is not None)
    ) / tiling.resident**0.5
    return ceil_div(tiles, gpu.multiprocessors) * (
        roles.window.taps * ceil_div(roles.weight.shape[2], depth) * tiling.step + epilogue
    )


def _convolve(problem: Conv, tiling: Tiling, members: int, plan: Planner) -> None:
    if problem.accumulate and problem.residual is None and problem.activation == IDENTITY and is_mappable(problem.y, 1):
        problem = replace(problem, residual=problem.y, accumulate=False)
    tensors = problem.tensors
    copies: dict[str, Order | None] = {
        name: CHANNELS_LAST for name in ("x", "residual", "y") if name in tensors and not is_mappable(tensors[name], 1)
    }
    copies.update({"y": CHANNELS_LAST} if problem.accumulate else {})
    copies.update({} if any(_has_a_map(problem.weight, inner) for inner in (1, 2)) else {"weight": FILTERS_LAST})
    copies.update({} if problem.bias is None or problem.bias.is_dense() else {"bias": None})
    with plan.staged(problem, **copies) as p:
        roles, dtype, filters = Roles.of(p), p.x.dtype, p.y.shape[1]
        transposed = not _has_a_map(p.weight, 2)
        weight, taps = filters_of(p.weight, 1, PANEL) if transposed else filters_of(p.weight, 2, tiling.columns)
        pixels = p.y.size // filters
        down, across = ceil_div(pixels, tiling.rows), ceil_div(filters, tiling.columns)
        blocks, period = _grid(down, across, tiling.resident * gpu_of(plan).multiprocessors, bool(p.moments))
        shared = HalfLayout.of(tiling.tile).nbytes
        formula = "identity" if p.moments else p.activation.formula
        options = (dtype, tiling.tile, transposed, formula, members > 1, bool(p.moments))
        kernel = Kernel("conv.wgmma.convolve", options, tiling.tile.threads, tiling.resident, shared)
        with in_parts(plan, p.y, p.moments, ceil_div(min(period * tiling.rows, pixels), PANEL)) as parts:
            launch(
                plan,
                kernel._replace(divides_loosely=not p.activation.function),
                blocks,
                pixels_of(p.x, tiling.rows, roles),
                weight,
                taps,
                pixels_of(p.y, PANEL),
                pixels_of(p.residual or p.y, PANEL),
                sliding_of(roles),
                down * across,
                Divisor.of(across),
                filters,
                Definition.of(*roles, members) if members > 1 else (),
                Epilogue.of(dtype, p),
                not (p.scales or p.bias or p.residual) and p.activation == IDENTITY,
                Tally(parts if p.moments else (), Divisor.of(period), down, pixels),
            )


def _grid(down: int, across: int, room: int, gathers: bool) -> tuple[int, int]:
    """The blocks, and the period of a Tally. Unless a block keeps to one column, each tile leaves its own parts."""
    period = min(max(room // across, 1), down)
    if gathers and ceil_div(down, period) <= _TOLERATED_ROUNDS * ceil_div(down * across, room):
        return period * across, period
    return min(down * across, room), down


class _Split(NamedTuple):
    time: float
    across: int
    down: int
    span: int  # Pixels.
    parts: int


def _split(roles: Roles, gpu: Gpu, tiling: Tiling) -> _Split:
    """The cheapest way to share the pixels among blocks: one part, or enough to fill one or two waves."""
    filters = roles.y.shape[1]
    across = ceil_div(roles.window.taps * ceil_div(roles.weight.shape[2], PANEL), tiling.columns // PANEL)
    down, steps = ceil_div(filters, tiling.rows), ceil_div(roles.y.size // filters, PANEL)
    room = gpu.multiprocessors * tiling.resident

    def split(wanted: int) -> _Split:
        span = min(ceil_div(steps, max(wanted, 1)), _LONGEST_SPLIT)
        parts = ceil_div(steps, span)
        block = span * tiling.step + 0.5 + tiling.rows * tiling.columns / 8000
        adding = 1.8 + parts * roles.weight.size / 700_000 if parts > 1 else 0
        return _Split(
            ceil_div(parts * across * down, gpu.multiprocessors) * block + adding, across, down, span * PANEL, parts
        )

    return min(
        split(wanted)
        for wanted in (1, room // (2 * across * down), room // (across * down), 2 * room // (across * down))
    )


def _correlate(problem: ConvBackwardWeight, tiling: Tiling, plan: Planner) -> None:
    copies = {name: CHANNELS_LAST for name in ("dy", "x") if not is_mappable(problem.tensors[name], 1)}
    with plan.staged(problem, **copies) as p:
        roles, filters = Roles.of(p), p.dy.shape[1]
        _, across, down, span, parts = _split(roles, gpu_of(plan), tiling)
        kernel = Kernel(
            "conv.wgmma.correlate", (p.x.dtype, tiling.tile), tiling.tile.threads, tiling.resident, tiling.ring_bytes
        )
        operands = pixels_of(p.dy, PANEL), pixels_of(p.x, PANEL, roles)
        sizes = filters, p.dweight.shape[2], p.dy.size // filters
        rest = sliding_of(roles), Correlation(Divisor.of(across), Divisor.of(down), *sizes, span)
        blocks = across * down * parts
        sum_over_parts(plan, p, FILTERS_LAST, parts, lambda sums: launch(plan, kernel, blocks, *operands, sums, *rest))
