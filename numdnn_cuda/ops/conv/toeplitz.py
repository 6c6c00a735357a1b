"""Depthwise convolution with a wide filter, and its weight gradient, as Toeplitz products on tensor cores."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from numdnn.backend import CHANNELS_FIRST, Candidate, Order, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import Divisor, Long, check_counts
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.fragments import BLOCK, RUN
from ...skeletons.vectors import lanes_along
from ...skeletons.window import THREADS, check_positions, has_unit_pixels
from ...skeletons.window.geometry import Plane
from ...target import WARP
from .endings import with_ending
from .roles import AnyPass, DirectPass, Roles, sum_over_parts
from .toeplitz_geometry import STRIPES, Forward, Gradient, Taps, Tiles, steps_for


class _Tile(NamedTuple):
    rows: int
    columns: int

    def count(self, y: Tensor) -> int:
        """In one channel."""
        return y.shape[0] * ceil_div(y.shape[3], self.rows) * ceil_div(y.shape[4], self.columns)

    def cost(self, y: Tensor) -> int:
        """Its area with a typical halo, which counts against small tiles."""
        return self.count(y) * (self.rows + BLOCK) * (self.columns + BLOCK)


_TILES = (_Tile(56, 64), _Tile(64, 64), _Tile(32, 32), _Tile(16, 16), _Tile(16, 256))
_OFFERED = 2
_NARROWEST, _LARGEST = 7, 63  # A narrower band is nearly all zeros, and a larger one overfills shared memory.
_MOST_ROWS = 16  # Of the filter, in one block of the weight gradient. Each takes four registers.
_WARPS, _FEWER_WARPS = 16, 12  # That must fit one multiprocessor. Loads of under 16 bytes pass through registers.
_MORE_WARPS = 4  # Of the forward pass, whose rare redoing of sums would otherwise take the registers of a block.
_BLOCKS = 8  # For each multiprocessor. Each block pays for its table or its diagonals, and the last for idling.
_MOST_TILES = 32  # For one block, so that the weight gradient's sums do not drift.
# Useful multiply-adds for each unit of the tiles' cost, from which they beat scalar arithmetic.
_WORTH_TILES, _WORTH_TRANSPOSING, _WORTH_A_PATCH = 10, 24, 16


def propose(problem: DirectPass, gpu: Gpu, rivals: Proposals) -> Proposals:
    """The tiles that waste least, before or after the `rivals`."""
    roles = _as_planes(Roles.of(problem))
    x, _, y, _ = roles
    if not _is_wide(roles):
        return rivals
    if reason := _refuse(roles, gpu):
        return [*rivals, Refusal("toeplitz", reason)]
    tiles = sorted(_TILES, key=lambda tile: tile.cost(y))[:_OFFERED]
    build = partial(_convolve, problem) if isinstance(problem, Conv) else partial(_correlate, problem)
    own = [Candidate(f"toeplitz/{tile.rows}x{tile.columns}", partial(build, tile)) for tile in tiles]
    leads = _useful(roles) >= (_WORTH_TILES if has_unit_pixels(x, y) else _WORTH_TRANSPOSING)
    return [*own, *rivals] if leads else [*rivals, *own]


def beats_patches(problem: AnyPass, gpu: Gpu) -> bool:
    """Whether it should come even before `depthwise`, which has kernels of its own for 7×7 filters."""
    roles = _as_planes(Roles.of(problem))
    fits = _is_wide(roles) and has_unit_pixels(roles.x, roles.y) and not _refuse(roles, gpu)
    return fits and _useful(roles) >= _WORTH_A_PATCH


def _is_wide(roles: Roles) -> bool:
    return roles.weight.shape[1:3] == (1, 1) and roles.window.size[2] >= _NARROWEST


def _useful(roles: Roles) -> float:
    y = roles.y
    return roles.window.taps * y.size / (y.shape[1] * min(tile.cost(y) for tile in _TILES))


def _refuse(roles: Roles, gpu: Gpu) -> str:
    x, _, y, window = roles
    if not gpu.target.has_mma or x.dtype not in ("float16", "bfloat16"):
        return "needs sm_80 or later, and float16 or bfloat16"
    if not _is_flat(roles, 0) or max(*window.stride, *window.dilation) > 1 or max(window.size) > _LARGEST:
        return f"needs 1 or 2 spatial axes, stride 1, no dilation, and at most {_LARGEST} taps on a side"
    return "" if x.size and y.size else "needs an image that is not empty"


def _is_flat(roles: Roles, axis: int) -> bool:
    x, _, y, window = roles
    return x.shape[2 + axis] == y.shape[2 + axis] == window.size[axis] == 1 and not window.before[axis]


def _as_planes(roles: Roles) -> Roles:
    """A batch of lines becomes the rows of one image."""
    if not _is_flat(roles, 1):
        return roles
    return roles._replace(x=roles.x.permute(3, 1, 2, 0, 4), y=roles.y.permute(3, 1, 2, 0, 4))


def _copies(**tensors: Tensor) -> dict[str, Order]:
    return {name: CHANNELS_FIRST for name, tensor in tensors.items() if not has_unit_pixels(tensor)}


def _shift(roles: Roles, lanes: int) -> int:
    """The columns that a tile takes before its first window, so that its loads are aligned."""
    return -roles.window.before[2] % lanes


def _parts(roles: Roles, tile: _Tile, chunks: int, gpu: Gpu) -> int:
    count = tile.count(roles.y)
    each = ceil_div(count * roles.y.shape[1] * chunks, _BLOCKS * gpu.multiprocessors)
    return ceil_div(count, min(each, _MOST_TILES))


def _geometry(roles: Roles, tile: _Tile, lanes: int, parts: int) -> Tiles:
    x, weight, y, window = roles
    check_positions(x, window)
    check_counts(tile.count(y) + parts)
    across, down, shift = ceil_div(y.shape[4], tile.columns), ceil_div(y.shape[3], tile.rows), _shift(roles, lanes)
    source, target = (Plane.of(t)._replace(row=Long(t.strides[3])) for t in (x, y))
    taps = Taps(window.size[1], window.size[2], *(Long(weight.strides[axis]) for axis in (0, 4, 5)))
    divisors = Divisor.of(parts), Divisor.of(across), Divisor.of(down)
    return Tiles(tile.count(y), *divisors, window.before[1], window.before[2] + shift, shift, source, target, taps)


def _kernel(factory: str, dtype: str, tiling: Forward | Gradient, *options: str) -> Kernel:
    warps = _FEWER_WARPS if tiling.lanes < RUN else _WARPS + _MORE_WARPS * (factory == "convolve" and tiling.tall < RUN)
    resident = warps * WARP // tiling.threads
    return Kernel(f"conv.toeplitz.{factory}", (dtype, tiling, *options), tiling.threads, resident, tiling.shared_bytes)


def _convolve(problem: Conv, tile: _Tile, plan: Planner) -> None:
    with (
        plan.staged(problem, **_copies(x=problem.x, y=problem.y)) as staged,
        with_ending(plan, staged) as (p, formula, epilogue),
    ):
        roles, (_, height, width) = _as_planes(Roles.of(p)), p.window.size
        lanes, parts = lanes_along(4, p.x, p.y, p.residual), _parts(roles, tile, 1, gpu_of(plan))
        steps = steps_for(BLOCK, width, _shift(roles, lanes))
        tiling = Forward(tile.rows // STRIPES, tile.columns, height, steps, lanes)
        arguments = (p.x, p.weight, p.y, _geometry(roles, tile, lanes, parts), Definition.of(*roles), epilogue)
        launch(plan, _kernel("convolve", p.x.dtype, tiling, formula), p.y.shape[1] * parts, *arguments)


def _correlate(problem: ConvBackwardWeight, tile: _Tile, plan: Planner) -> None:
    with plan.staged(problem, **_copies(x=problem.x, dy=problem.dy)) as p:
        roles, (_, height, width) = _as_planes(Roles.of(p)), p.window.size
        lanes, chunks = lanes_along(4, p.x, p.dy), ceil_div(height, _MOST_ROWS)
        steps, count = steps_for(RUN, width, _shift(roles, lanes)), _parts(roles, tile, chunks, gpu_of(plan))
        tiling = Gradient(tile.rows // STRIPES, tile.columns, ceil_div(height, chunks), steps, lanes)

        def write(parts: Tensor) -> None:
            geometry = _geometry(roles._replace(weight=parts), tile, lanes, count)
            arguments = (p.x, p.dy, parts, geometry, Divisor.of(chunks), Long(parts.size))
            launch(plan, _kernel("correlate", p.x.dtype, tiling), p.x.shape[1] * count * chunks, *arguments)
            mend, sums = Kernel("conv.toeplitz.mend", (*tiling[:2], THREADS), THREADS), count * parts.size
            divisors = Divisor.of(p.window.taps), Divisor.of(p.x.shape[1])
            launch(plan, mend, ceil_div(sums, THREADS), p.x, p.dy, parts, geometry, *divisors, sums)

        sum_over_parts(plan, p, None, count, write)
