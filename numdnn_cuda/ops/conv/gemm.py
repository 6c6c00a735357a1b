"""Convolution and its weight gradient as an implicit matrix product, on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_LAST, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...gpu import Gpu, gpu_of
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.geometry import FEW_CHANNELS, Matrix, Tile
from ...skeletons.contraction.tiers import (
    BiasPlace,
    KernelMaker,
    Ranking,
    contract,
    gathering_tiles,
    lanes_for,
    mma_kernel,
    mma_tiles,
    portable_kernel,
    portable_tiles,
    ranked,
    refuse_mma,
    shared_span,
    span_of,
)
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.orders import order_of
from ...target import WIDEST
from . import matrices, terms
from .endings import with_ending
from .roles import FILTERS_LAST, DirectPass, Roles, refuse_gathering, sum_over_parts

_FEW_FLOPS, _FEW_RESULTS = 3e8, 1 << 21  # Below both, a layer's time is that of its launches.
_MOST_FLOPS = 4e9  # Beyond that, copies cost less than narrow loads.


def _pixel_runs(tensor: Tensor) -> bool:
    planes = tensor.try_reshape((*tensor.shape[:2], tensor.size // (tensor.shape[0] * tensor.shape[1])))
    return planes is not None and planes.has_vectors(2, WIDEST // tensor.itemsize)


def runs_along_pixels(roles: Roles) -> bool:
    """Whether the input, being channels-first, can be read in vectors of pixels."""
    return roles.is_pointwise and roles.x.itemsize > 1 and _pixel_runs(roles.x)  # ldmatrix transposes no bytes.


def _sides(problem: DirectPass) -> tuple[int, int]:
    """The rows and columns of the product. Its columns are what is adjacent in the result."""
    _, weight, y, _ = Roles.of(problem)
    filters, pixels = weight.shape[1], y.size // y.shape[1]
    if isinstance(problem, ConvBackwardWeight):
        return filters, weight.size // y.shape[1]
    return (pixels, filters) if y.channels_last else (filters, pixels)


def _ranking(problem: DirectPass, gpu: Gpu) -> Ranking:
    _, weight, y, _ = Roles.of(problem)
    depth = y.size // y.shape[1] if isinstance(problem, ConvBackwardWeight) else 0
    return partial(ranked, weight.shape[0], *_sides(problem), depth, gpu)


def propose_portable(problem: DirectPass, gpu: Gpu) -> Proposals:
    for tile in portable_tiles(_ranking(problem, gpu), gpu):
        yield Candidate(
            f"gemm/portable/{tile}", partial(_build, problem, tile, 1, partial(portable_kernel, tile), False)
        )


def propose_mma(problem: DirectPass, gpu: Gpu, members: int = 1) -> Proposals:
    roles = Roles.of(problem)
    filters, channels = roles.weight.shape[1:3]
    reason = refuse_mma(roles.x.dtype, problem.precision, channels, gpu)
    if isinstance(problem, ConvBackwardWeight):
        reason = reason or refuse_mma(roles.x.dtype, problem.precision, filters, gpu)
    if reason:
        yield Refusal("gemm/mma", reason)
        return
    for tile in mma_tiles(_ranking(problem, gpu), gpu):
        yield Candidate(f"gemm/mma/{tile}", partial(_build_mma, problem, tile, members))


def _build_mma(problem: DirectPass, tile: Tile, members: int, plan: Planner) -> None:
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
    _build(replace(problem, **copies), tile, members, partial(mma_kernel, tile, members > 1, gpu_of(plan)), False, plan)


def _runs_along_filters(weight: Tensor, run: int) -> bool:
    """Whether it is best read transposed. With several taps, finding its elements would cost more than a copy."""
    return weight.itemsize > 1 and math.prod(weight.shape[3:]) == 1 and weight.has_vectors(1, run)


def propose_gathering(problem: DirectPass, gpu: Gpu, rivals: Proposals) -> Proposals:
    """On `mma.sync` too, but with no copy: it reads each operand where it lies, in the widest pieces that it has.

    It comes before the `rivals` where their copies would cost more than the product, and otherwise after them.
    """
    offers = list(rivals)
    if reason := refuse_gathering(problem, gpu):
        return [*offers, Refusal("gather", reason)]
    roles, operands = Roles.of(problem), _operands(problem, True)
    names = [offer.name for offer in offers if isinstance(offer, Candidate)]
    is_whole = min(operand.grain for operand in operands) == WIDEST
    is_short = roles.window.taps == 1 or roles.weight.shape[2] <= FEW_CHANNELS
    if any(name.startswith("gemm/mma") for name in names) and (is_whole or not is_short or problem.flops > _MOST_FLOPS):
        return offers
    own = [
        Candidate(f"gather/{tile}", partial(_build, problem, tile, 1, partial(mma_kernel, tile, False, gpu), True))
        for tile in gathering_tiles(_ranking(problem, gpu), *operands, gpu)
    ]
    is_small = problem.flops < _FEW_FLOPS and roles.y.size < _FEW_RESULTS and not roles.weight.constant
    leads = is_short and is_small and not getattr(problem, "moments", None)
    return [*own, *offers] if leads else [*offers, *own]


def _takes_taps_first(roles: Roles) -> bool:
    return roles.window.taps > 1 and not roles.x.channels_last


def _operands(problem: DirectPass, gathers: bool) -> tuple[Matrix, Matrix]:
    """For a weight gradient the depth is the pixels."""
    roles = Roles.of(problem)
    taps_first = gathers and _takes_taps_first(roles)
    windows = matrices.windows(roles, taps_first)
    if isinstance(problem, Conv):
        left, right = windows, matrices.filters(roles.weight, taps_first)
    else:
        left, right = matrices.outputs(roles.y, roles.weight.shape[0]).transposed(), windows.transposed()
    return (left.grained(), right.grained()) if gathers else (left, right)


def _tiles(left: Matrix, right: Matrix, tile: Tile, groups: int) -> int:
    return groups * ceil_div(left.rows.length, tile.rows) * ceil_div(right.rows.length, tile.columns)


def _build(problem: DirectPass, tile: Tile, members: int, make: KernelMaker, gathers: bool, plan: Planner) -> None:
    """A product of floats on tensor cores whose tiles are few is made in parts."""
    if isinstance(problem, ConvBackwardWeight):
        _correlate(problem, tile, make, gathers, plan)
        return
    with with_ending(plan, problem) as (p, formula, epilogue):
        (left, right), (groups, filters) = _operands(p, gathers), p.weight.shape[:2]
        written = [matrices.outputs(tensor, groups) for tensor in (p.y, p.residual or p.y)]
        if by_row := not p.y.channels_last and isinstance(epilogue, Epilogue):
            left, right, written = right, left, [matrix.transposed() for matrix in written]
        depth, bias = left.columns.length, BiasPlace(filters, by_row)
        span = shared_span(left, right, _tiles(left, right, tile, groups), gpu_of(plan))
        if span == depth or members > 1 or tile.stages == 1 or not isinstance(epilogue, Epilogue):
            kernel = make(left, right, lanes_for(*written), formula)
            definition = Definition.of(*Roles.of(p), members) if members > 1 else ()
            contract(plan, kernel, tile, (left, right, written[0]), [groups], depth, epilogue, bias, definition)
            return
        count, model = ceil_div(depth, span), plan.scratch(p.y.shape, "float32", order_of(p.y))
        first = plan.scratch((count, p.y.size), "float32").view(model.shape, model.strides)
        parts = matrices.outputs(first, groups).transposed() if by_row else matrices.outputs(first, groups)
        kernel = make(left, right, lanes_for(parts), "clamp")
        contract(plan, kernel, tile, (left, right, parts), [groups], span, Epilogue.of(p.x.dtype))
        terms.collect(plan, first, terms.of_parts(first, count), p)


def _correlate(problem: ConvBackwardWeight, tile: Tile, make: KernelMaker, gathers: bool, plan: Planner) -> None:
    """The depth is split among blocks until the GPU is full."""
    (left, right), groups, dtype = _operands(problem, gathers), problem.dweight.shape[0], problem.x.dtype
    span = span_of(left, right, _tiles(left, right, tile, groups), tile.resident * gpu_of(plan).multiprocessors)
    taps_first = gathers and _takes_taps_first(Roles.of(problem))

    def write(parts: Tensor) -> None:
        result = matrices.filters(parts, taps_first)
        kernel = make(left, right, 1 if result.lanes() % 4 else 4, "clamp")
        contract(plan, kernel, tile, (left, right, result), [groups], span, Epilogue.of(dtype))

    sum_over_parts(plan, problem, None if taps_first else FILTERS_LAST, ceil_div(left.columns.length, span), write)
