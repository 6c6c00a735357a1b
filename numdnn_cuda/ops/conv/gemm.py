"""Convolution and its weight gradient as an implicit matrix product, on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_LAST, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...gpu import Gpu, gpu_of
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.geometry import Tile
from ...skeletons.contraction.tiers import (
    LONGEST_RUN,
    BiasPlace,
    KernelMaker,
    Ranking,
    contract,
    mma_kernel,
    mma_tiles,
    portable_kernel,
    portable_tiles,
    ranked,
    refuse_mma,
    span_of,
)
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.sweep.geometry import ceil_div
from ...skeletons.vectors import WIDEST
from . import matrices
from .endings import with_ending
from .roles import FILTERS_LAST, Roles, sum_over_parts

Problem = Conv | ConvBackwardWeight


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


def _ranking(problem: Problem, gpu: Gpu) -> Ranking:
    groups = Roles.of(problem).weight.shape[0]
    return partial(ranked, groups, *_sides(problem), isinstance(problem, ConvBackwardWeight), gpu)


def propose_portable(problem: Problem, gpu: Gpu) -> Proposals:
    for tile in portable_tiles(_ranking(problem, gpu), gpu):
        yield Candidate(f"gemm/portable/{tile}", partial(_build, problem, tile, 1, partial(portable_kernel, tile)))


def propose_mma(problem: Problem, gpu: Gpu, members: int = 1) -> Proposals:
    roles = Roles.of(problem)
    filters, channels = roles.weight.shape[1:3]
    reason = refuse_mma(roles.x.dtype, problem.precision, channels, gpu)
    if isinstance(problem, ConvBackwardWeight):
        reason = reason or refuse_mma(roles.x.dtype, problem.precision, filters, gpu)
    if reason:
        yield Refusal("gemm/mma", reason)
        return
    for tile in mma_tiles(_ranking(problem, gpu)):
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
    _build(replace(problem, **copies), tile, members, partial(mma_kernel, tile, members > 1, gpu_of(plan)), plan)


def _runs_along_filters(weight: Tensor, run: int) -> bool:
    """Whether it is best read transposed. With several taps, finding its elements would cost more than a copy."""
    return weight.itemsize > 1 and math.prod(weight.shape[3:]) == 1 and weight.has_vectors(1, run)


def _build(problem: Problem, tile: Tile, members: int, make: KernelMaker, plan: Planner) -> None:
    if isinstance(problem, ConvBackwardWeight):
        _correlate(problem, tile, make, plan)
        return
    with with_ending(plan, problem) as (p, formula, epilogue):
        groups, filters, run = *p.weight.shape[:2], min(WIDEST // p.y.itemsize, LONGEST_RUN)
        left, right, result = matrices.windows(Roles.of(p)), matrices.filters(p.weight), matrices.outputs(p.y, groups)
        written = [p.y] if p.residual is None else [p.y, p.residual]
        if by_row := not p.y.channels_last and isinstance(epilogue, Epilogue):
            left, right, result = right, left, matrices.transposed(result)
            in_runs = all(map(_pixel_runs, written))
        else:
            in_runs = filters % run == 0 and all(tensor.has_vectors(1, run) for tensor in written)
        kernel = make(left, right, run if in_runs else 1, formula)
        bias = BiasPlace(filters, by_row)
        definition = Definition.of(*Roles.of(p), members) if members > 1 else ()
        contract(plan, kernel, tile, (left, right, result), [groups], left.columns.length, epilogue, bias, definition)


def _correlate(problem: ConvBackwardWeight, tile: Tile, make: KernelMaker, plan: Planner) -> None:
    """The depth is the pixels. It is split among blocks until the GPU is full."""
    groups, dtype = problem.dweight.shape[0], problem.x.dtype
    left = matrices.transposed(matrices.outputs(problem.dy, groups))
    right, depth = matrices.transposed(matrices.windows(Roles.of(problem))), left.columns.length
    tiles = groups * ceil_div(left.rows.length, tile.rows) * ceil_div(right.rows.length, tile.columns)
    span = span_of(left, right, tiles, tile.resident * gpu_of(plan).multiprocessors)

    def write(parts: Tensor) -> None:
        kernel = make(left, right, 4 if parts.shape[2] % 4 == 0 else 1, "clamp")
        contract(plan, kernel, tile, (left, right, matrices.filters(parts)), [groups], span, Epilogue.of(dtype))

    sum_over_parts(plan, problem, FILTERS_LAST, ceil_div(depth, span), write)
