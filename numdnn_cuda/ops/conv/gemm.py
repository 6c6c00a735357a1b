"""Convolution and its weight gradient as an implicit matrix product, on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_LAST, ITEMSIZES, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import Divisor, Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.geometry import PORTABLE_DEPTH, STAGE_BYTES, SUM_BYTES, Grid, Matrix, Operand, Tile
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.quantized_geometry import Scaling
from ...skeletons.sweep.geometry import ceil_div
from ...skeletons.vectors import WIDEST
from . import matrices
from .endings import with_ending
from .roles import FILTERS_LAST, Roles, sum_over_parts

Problem = Conv | ConvBackwardWeight
# Makes the kernel for (left, right, the result's widest vector, formula).
KernelMaker = Callable[[Matrix, Matrix, int, Any], Kernel]

_PORTABLE_TILES = (Tile(128, 128, 256), Tile(64, 64, 256, 1, 2), Tile(128, 16, 128, 1, 4), Tile(16, 128, 128, 1, 4))
_MMA_TILES = (Tile(128, 128, 128, 3, 2), Tile(64, 64, 128, 3, 4), Tile(128, 32, 128, 3, 3))
_MMA_HALVES = (Tile(128, 64, 128, 3, 3), Tile(64, 128, 128, 3, 3))  # Too alike for both to be worth timing.
_LONGEST_RUN = 8  # Results that a thread stores at once. Each needs registers for its channel's terms.
_SHORTEST_SPLIT, _LONGEST_SPLIT = 256, 1 << 16  # Of the depth. A longer sum would drift.


def refuse_mma(dtype: str, precision: str, channels: int, gpu: Gpu) -> str:
    """Why tensor cores cannot contract over `channels`, or nothing if they can."""
    if not gpu.target.has_mma:
        return "needs sm_80 or later"
    if dtype == "float32" and precision != "tf32":
        return 'needs float16, bfloat16, or float32 with precision="tf32"'
    run = WIDEST // ITEMSIZES[dtype]
    return f"needs the channels of a group in multiples of {run}" if channels % run else ""


def _pixel_runs(tensor: Tensor) -> bool:
    planes = tensor.try_reshape((*tensor.shape[:2], tensor.size // (tensor.shape[0] * tensor.shape[1])))
    return planes is not None and planes.has_vectors(2, WIDEST // tensor.itemsize)


def runs_along_pixels(roles: Roles) -> bool:
    """Whether the input, being channels-first, can be read in vectors of pixels."""
    return roles.is_pointwise and roles.x.itemsize > 1 and _pixel_runs(roles.x)  # ldmatrix transposes no bytes.


def _sides(problem: Problem) -> tuple[int, int]:
    """The rows and columns of the product. Its columns are what is adjacent in the result."""
    _, weight, y, _ = Roles.of(problem)
    filters, pixels = weight.shape[1], y.size // y.shape[1]
    if isinstance(problem, ConvBackwardWeight):
        return filters, weight.size // y.shape[1]
    return (pixels, filters) if y.channels_last else (filters, pixels)


def _ranked(tiles: Sequence[Tile], problem: Problem, gpu: Gpu) -> list[Tile]:
    """By the busiest multiprocessor's products, padding included, and its loads."""
    (rows, columns), groups = _sides(problem), Roles.of(problem).weight.shape[0]

    def cost(tile: Tile) -> float:
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if isinstance(problem, ConvBackwardWeight):  # Splits fill the GPU, and each load has more to work out.
            return blocks * (tile.rows * tile.columns + 64 * (tile.rows + tile.columns))
        return ceil_div(blocks, gpu.multiprocessors) * (tile.rows * tile.columns + 24 * (tile.rows + tile.columns))

    return sorted(tiles, key=cost)


def _portable_bytes(tile: Tile) -> int:
    return tile.result_bytes + PORTABLE_DEPTH * (tile.rows + tile.columns + 8) * SUM_BYTES


def propose_portable(problem: Problem, gpu: Gpu) -> Proposals:
    dtype = problem.x.dtype
    roomy = [tile for tile in _PORTABLE_TILES if _portable_bytes(tile) <= gpu.target.shared_bytes]
    for tile in _ranked(roomy, problem, gpu)[:2]:
        yield Candidate(
            f"gemm/portable/{tile}", partial(_build, problem, tile, 1, partial(_portable_kernel, dtype, tile))
        )


def _portable_kernel(dtype: str, tile: Tile, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    return Kernel("contraction.portable.contract", (dtype, tile, formula), tile.threads, 1, _portable_bytes(tile))


def propose_mma(problem: Problem, gpu: Gpu, members: int = 1) -> Proposals:
    roles = Roles.of(problem)
    filters, channels = roles.weight.shape[1:3]
    reason = refuse_mma(roles.x.dtype, problem.precision, channels, gpu)
    if isinstance(problem, ConvBackwardWeight):
        reason = reason or refuse_mma(roles.x.dtype, problem.precision, filters, gpu)
    if reason:
        yield Refusal("gemm/mma", reason)
        return
    tiles = [*_ranked(_MMA_TILES, problem, gpu)[:2], _ranked(_MMA_HALVES, problem, gpu)[0]]
    for tile in _ranked(tiles, problem, gpu):
        yield Candidate(f"gemm/mma/{tile}", partial(_build_mma, problem, tile, members))


def _build_mma(problem: Problem, tile: Tile, members: int, plan: Planner) -> None:
    """Copy the operands that have no 16-byte runs, and build."""
    roles, run = Roles.of(problem), WIDEST // problem.x.itemsize
    copies: dict[str, Any] = {}
    if not (roles.x.has_vectors(1, run) or runs_along_pixels(roles)):
        copies["x"] = plan.copy(roles.x, CHANNELS_LAST)
    if isinstance(problem, ConvBackwardWeight):
        if not (problem.dy.has_vectors(1, run) or _pixel_runs(problem.dy)):
            copies["dy"] = plan.copy(problem.dy, CHANNELS_LAST)
    elif not (problem.weight.has_vectors(2, run) or _runs_along_filters(problem.weight, run)):
        copies["weight"] = plan.copy(problem.weight, FILTERS_LAST)
    _build(replace(problem, **copies), tile, members, partial(_mma_kernel, tile, members > 1, gpu_of(plan)), plan)


def _runs_along_filters(weight: Tensor, run: int) -> bool:
    """Whether it is best read transposed. With several taps, finding its elements would cost more than a copy."""
    return weight.itemsize > 1 and math.prod(weight.shape[3:]) == 1 and weight.has_vectors(1, run)


def _mma_kernel(tile: Tile, bundled: bool, gpu: Gpu, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    dtype, itemsize = left.data.dtype, left.data.itemsize
    operands = tuple(
        Operand(rows, itemsize, _runs_along_rows(matrix), any(matrix.rows.moves), bool(matrix.columns.straightened()))
        for rows, matrix in ((tile.rows, left), (tile.columns, right))
    )
    stage = itemsize * sum(operand.size for operand in operands)
    tile = tile._replace(stages=min(tile.stages, gpu.target.shared_bytes // stage))
    shared = max(stage * tile.stages, tile.result_bytes)
    return Kernel(
        "contraction.mma.contract",
        (dtype, tile, operands, lanes, formula, bundled),
        tile.threads,
        tile.resident,
        shared,
    )


def _runs_along_rows(matrix: Matrix) -> bool:
    """Whether the first digit that moves in the rows is the adjacent one."""
    sizes = [*(radix.value for radix in matrix.rows.radices), 2]
    return matrix.rows.length > 1 and next(s for n, s in zip(sizes, matrix.rows.strides, strict=True) if n > 1) == 1


def _build(problem: Problem, tile: Tile, members: int, make: KernelMaker, plan: Planner) -> None:
    if isinstance(problem, ConvBackwardWeight):
        _correlate(problem, tile, make, plan)
        return
    with with_ending(plan, problem) as (p, formula, epilogue):
        groups, filters, run = *p.weight.shape[:2], min(WIDEST // p.y.itemsize, _LONGEST_RUN)
        left, right, result = matrices.windows(Roles.of(p)), matrices.filters(p.weight), matrices.outputs(p.y, groups)
        written = [p.y] if p.residual is None else [p.y, p.residual]
        if by_row := not p.y.channels_last and isinstance(epilogue, Epilogue):
            left, right, result = right, left, matrices.transposed(result)
            in_runs = all(map(_pixel_runs, written))
        else:
            in_runs = filters % run == 0 and all(tensor.has_vectors(1, run) for tensor in written)
        kernel = make(left, right, run if in_runs else 1, formula)
        definition = Definition.of(*Roles.of(p), members) if members > 1 else ()
        _launch(plan, kernel, tile, (left, right, result), groups, left.columns.length, epilogue, by_row, definition)


def _span(left: Matrix, right: Matrix, tiles: int, room: int) -> int:
    """The depth of a split, so that the blocks fill one, two or three waves. Each wave has a cost of its own.

    The splits' sums take at most half the memory that the operands would as matrices.
    """
    depth, rows, columns, data = left.columns.length, left.rows.length, right.rows.length, left.data
    most = depth * (rows + columns) * data.itemsize // (2 * rows * columns * SUM_BYTES)

    def span_for(waves: int) -> int:
        splits = max(min(waves * room // tiles, most), 1)
        span = min(max(ceil_div(depth, splits), _SHORTEST_SPLIT), _LONGEST_SPLIT)
        return span + -span % STAGE_BYTES

    def cost(span: int) -> int:
        return ceil_div(tiles * ceil_div(depth, span), room) * (span + 2 * _SHORTEST_SPLIT)

    return min(map(span_for, (1, 2, 3)), key=cost)


def _correlate(problem: ConvBackwardWeight, tile: Tile, make: KernelMaker, plan: Planner) -> None:
    """The depth is the pixels. It is split among blocks until the GPU is full."""
    groups, dtype = problem.dweight.shape[0], problem.x.dtype
    left = matrices.transposed(matrices.outputs(problem.dy, groups))
    right, depth = matrices.transposed(matrices.windows(Roles.of(problem))), left.columns.length
    tiles = groups * ceil_div(left.rows.length, tile.rows) * ceil_div(right.rows.length, tile.columns)
    span = _span(left, right, tiles, tile.resident * gpu_of(plan).multiprocessors)

    def write(parts: Tensor) -> None:
        kernel = make(left, right, 4 if parts.shape[2] % 4 == 0 else 1, "clamp")
        _launch(plan, kernel, tile, (left, right, matrices.filters(parts)), groups, span, Epilogue.of(dtype))

    sum_over_parts(plan, problem, FILTERS_LAST, ceil_div(depth, span), write)


def _launch(
    plan: Planner,
    kernel: Kernel,
    tile: Tile,
    product: tuple[Matrix, Matrix, Matrix],
    groups: int,
    span: int,
    epilogue: Epilogue | Scaling,
    bias_by_row: bool = False,
    definition: Definition | tuple[()] = (),
) -> None:
    left, right = (matrix._replace(columns=matrix.columns.straightened() or matrix.columns) for matrix in product[:2])
    result = product[2]
    counts = ceil_div(right.rows.length, tile.columns), ceil_div(left.rows.length, tile.rows), groups
    grid = Grid._make((*map(Divisor.of, counts), span, Long(result.data.size), bias_by_row, definition))
    blocks = counts[0] * counts[1] * groups * ceil_div(left.columns.length, span)
    launch(plan, kernel, blocks, left, right, result, grid, epilogue)
