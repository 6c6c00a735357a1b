"""Convolution of float32 and its weight gradient, on Hopper's copy engine and `wgmma`.

Under `precision="tf32"` the operands are rounded. By default they are split, and a product is three of TF32.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numdnn.backend import CHANNELS_LAST, Candidate, Order, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div, round_up
from ...skeletons.contraction.geometry import TF32_DEPTH as DEPTH
from ...skeletons.contraction.geometry import Pixels
from ...skeletons.epilogue import as_own_residual
from ...skeletons.orders import order_of
from ...tensor_map import PANEL
from . import matrices
from .endings import with_ending
from .roles import FILTERS_LAST, DirectPass, Roles, sum_over_parts
from .tf32_geometry import HELPERS, WARP_ROWS, Block, Factors, Result
from .wgmma_maps import TAP_AXES, filters_of, is_mappable, pixels_of, refuse_window, sliding_of
from .wgmma_tilings import Split

_RUN = 4  # The copy engine wants strides in multiples of 16 bytes.
_LONGEST_SPLIT, _LONGEST_EXACT_SPLIT = 2048, 256  # Steps. A longer sum would drift.


class _Tiling(NamedTuple):
    block: Block
    step: float  # Microseconds that a multiprocessor of a busy H200 takes for a stage.
    resident: int = 1

    def kernel(self, name: str, *options: object) -> Kernel:
        block = self.block
        return Kernel(f"conv.tf32.{name}", (block, *options), block.tile.threads, self.resident, block.nbytes)

    def __str__(self) -> str:
        return "gemm/wgmma/{}x{}x{}".format(*self.block)


_turning, _splitting = partial(Block, helpers=HELPERS), partial(Block, splits=True, helpers=HELPERS)
_EXACT = (
    _Tiling(_splitting(128, 128, 4, held=2), 1.15),
    _Tiling(_splitting(192, 64, 5, held=1), 0.88),
    _Tiling(_splitting(128, 64, 6, held=2), 0.69),
    _Tiling(_splitting(64, 64, 4, held=1), 0.39, resident=2),
)
# By precision.
_FORWARD = {
    "default": (*_EXACT, _Tiling(_splitting(192, 16, 8), 0.52)),
    "tf32": (
        _Tiling(Block(128, 128, 6, held=2, in_turns=True), 0.325),
        _Tiling(Block(192, 128, 4, held=2), 0.48),
        _Tiling(Block(256, 64, 4, held=2, in_turns=True), 0.44),
        _Tiling(Block(64, 64, 6, held=1), 0.17, resident=2),
        _Tiling(Block(128, 16, 6), 0.2, resident=2),
    ),
}
_BACKWARD = {
    "default": _EXACT,
    "tf32": (
        _Tiling(_turning(128, 128, 7), 0.56),
        _Tiling(_turning(192, 128, 5), 0.7),
        _Tiling(_turning(192, 64, 7), 0.62),
        _Tiling(_turning(64, 64, 6), 0.22, resident=2),
    ),
}


def takes(dtype: str, precision: str, gpu: Gpu) -> bool:
    return dtype == "float32" and precision in _FORWARD and gpu.target.has_wgmma


def propose(problem: DirectPass, gpu: Gpu, members: int) -> Proposals:
    roles = Roles.of(problem)
    groups, filters, channels = roles.weight.shape[:3]
    if not takes(roles.x.dtype, problem.precision, gpu):
        yield Refusal("gemm/wgmma", 'needs sm_90a, and a precision other than "strict"')
    elif groups * members > 1 or channels % _RUN or (isinstance(problem, ConvBackwardWeight) and filters % _RUN):
        yield Refusal("gemm/wgmma", f"needs one group, and channels in multiples of {_RUN}")
    elif reason := refuse_window(roles):
        yield Refusal("gemm/wgmma", reason)
    elif isinstance(problem, Conv):
        for tiling in sorted(_fitting(_FORWARD[problem.precision], filters), key=partial(_forward_time, problem, gpu)):
            yield Candidate(str(tiling), partial(_convolve, problem, tiling))
    else:
        tilings = _fitting(_BACKWARD[problem.precision], max(filters, PANEL))
        for tiling in sorted(tilings, key=lambda tiling: _split(roles, gpu, tiling).time):
            yield Candidate(str(tiling), partial(_correlate, problem, tiling))


def _fitting(tilings: Iterable[_Tiling], filters: int) -> list[_Tiling]:
    """Narrow ones for few filters, and wide ones for many. Every phase of an input gradient gets the same."""
    widths = (16, 64) if filters <= 32 else (64,) if filters <= 64 else (64, 128)
    return [tiling for tiling in tilings if tiling.block.columns in widths]


def _operand(tensor: Tensor, rows: int, roles: Roles | None, block: Block) -> Pixels:
    pixels = pixels_of(tensor, rows, roles, DEPTH)
    return pixels._replace(layout=replace(pixels.layout, rounds=not block.splits))


def _forward_time(problem: Conv, gpu: Gpu, tiling: _Tiling) -> float:
    (filters, channels), block = problem.weight.shape[1:3], tiling.block
    tiles = ceil_div(problem.y.size // filters, block.rows) * ceil_div(filters, block.columns)
    rounds, epilogue = ceil_div(tiles, gpu.multiprocessors), 0.25 + block.rows * block.columns / 16000
    exposed = 1 + (rounds - 1) / 4 if block.in_turns or tiling.resident > 1 else rounds
    return rounds * problem.window.taps * ceil_div(channels, DEPTH) * tiling.step + exposed * epilogue


def _convolve(problem: Conv, tiling: _Tiling, plan: Planner) -> None:
    problem = as_own_residual(problem)
    copies: dict[str, Order | None] = {} if is_mappable(problem.x, 1) else {"x": CHANNELS_LAST}
    copies.update({} if is_mappable(problem.weight, 2, TAP_AXES) else {"weight": FILTERS_LAST})
    copies.update({"y": order_of(problem.y)} if problem.accumulate else {})
    with plan.staged(problem, **copies) as staged, with_ending(plan, staged) as (p, formula, epilogue):
        roles, filters = Roles.of(p), p.y.shape[1]
        is_sent = filters % _RUN == 0 and all(is_mappable(tensor, 1) for tensor in (p.y, p.residual or p.y))
        block = tiling.block._replace(held=tiling.block.held * is_sent)
        kernel = tiling._replace(block=block).kernel("convolve_split" if block.splits else "convolve", formula)
        across = ceil_div(filters, block.columns)
        tiles = ceil_div(p.y.size // filters, block.rows) * across
        weight, taps = filters_of(p.weight, 2, block.columns, DEPTH)
        launch(
            plan,
            kernel._replace(divides_loosely=not p.activation.function),
            min(tiles, tiling.resident * gpu_of(plan).multiprocessors),
            _operand(p.x, block.rows, roles, block),
            replace(weight, rounds=not block.splits),
            taps,
            Result(matrices.outputs(p.y, 1), pixels_of(p.y, WARP_ROWS, None, DEPTH) if block.held else ()),
            sliding_of(roles, DEPTH),
            tiles,
            Divisor.of(across),
            epilogue,
            *([Factors(matrices.windows(roles), matrices.filters(p.weight))] if block.splits else []),
        )


def _split(roles: Roles, gpu: Gpu, tiling: _Tiling) -> Split:
    """The cheapest way to share the pixels among blocks: one part, or enough to fill a few waves."""
    (filters, channels), (rows, columns) = roles.weight.shape[1:3], tiling.block[:2]
    down = ceil_div(roles.window.taps * round_up(channels, DEPTH), rows)
    across, steps = ceil_div(filters, columns), ceil_div(roles.y.size // filters, DEPTH)
    longest = _LONGEST_EXACT_SPLIT if tiling.block.splits else _LONGEST_SPLIT

    def split(blocks: int) -> Split:
        span = min(ceil_div(steps, max(blocks // (across * down), 1)), longest)
        parts = ceil_div(steps, span)
        each = span * tiling.step + 1.5 + rows * columns / 8000
        adding = 1.8 + parts * roles.weight.size / 700_000 if parts > 1 else 0
        waves = max(ceil_div(parts * across * down, gpu.multiprocessors), tiling.resident)
        return Split(waves * each + adding, across, down, span * DEPTH, parts)

    return min(split(halves * gpu.multiprocessors * tiling.resident // 2) for halves in (0, 1, 2, 4, 6, 8))


def _correlate(problem: ConvBackwardWeight, tiling: _Tiling, plan: Planner) -> None:
    copies = {name: CHANNELS_LAST for name in ("dy", "x") if not is_mappable(problem.tensors[name], 1)}
    with plan.staged(problem, **copies) as p:
        roles, block = Roles.of(p), tiling.block._replace(held=0)
        kernel, split = tiling._replace(block=block).kernel("correlate"), _split(roles, gpu_of(plan), tiling)
        dy, x = _operand(p.dy, DEPTH, None, block), _operand(p.x, DEPTH, roles, block)
        factors = Factors(matrices.windows(roles).transposed(), matrices.outputs(p.dy, 1).transposed())
        rest = sliding_of(roles, DEPTH), split.correlation(roles), factors if block.splits else ()

        def write(sums: Tensor) -> None:
            launch(plan, kernel, split.blocks, dy, x, sums, *rest)

        sum_over_parts(plan, p, FILTERS_LAST, split.parts, write)
