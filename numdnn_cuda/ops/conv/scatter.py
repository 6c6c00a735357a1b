"""An input gradient as one product, which gives what each pixel of `dy` sends to each tap and channel under it.

That reads `dy` once, where the phases read it for every tap and take a launch each. If the windows tile `dx`, the
product writes it. Otherwise it leaves its terms in float32, and a second launch collects those of each element.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import IDENTITY, Candidate, Order, Planner, Proposals, Refusal, Tensor, Window
from numdnn.backend.problems.conv import Conv, ConvBackwardInput

from ...arguments import Divisor, Long
from ...gpu import Gpu, gpu_of
from ...skeletons.blocking import ceil_div, round_up
from ...skeletons.contraction.geometry import SUM_BYTES, Matrix, Tile, Walk, group_steps
from ...skeletons.contraction.tiers import contract, gathering_tiles, lanes_for, mma_kernel, ranked
from ...skeletons.epilogue.geometry import Epilogue
from . import matrices, terms, tf32
from .roles import AnyPass, Roles, refuse_gathering
from .terms_geometry import Reach

_RUN = 4  # Terms in one store.
_MOST_BYTES = 1 << 26  # Of terms at once, unless one image has more.
_FEW_TERMS = 1 << 21  # Collecting so many costs less than the phases' launches.
_NARROW = 8  # Channels, which leave most of a phase's tile empty.
_FEW_CHANNELS = 16  # Neighbouring threads then take pixels, even in channels-last data.


def propose(problem: AnyPass, gpu: Gpu, rivals: Proposals) -> Proposals:
    """Each tile, before or after the `rivals`."""
    if isinstance(problem, Conv) and Roles.of(problem).is_head:
        problem = _as_gradient(problem) or problem
    if not isinstance(problem, ConvBackwardInput):
        return rivals
    offers, (filters, channels) = list(rivals), problem.weight.shape[1:3]
    best = next((offer.name for offer in offers if isinstance(offer, Candidate)), "")
    is_strided, is_narrow = max(problem.window.stride) > 1, channels <= _NARROW
    if is_narrow:
        leads = is_strided or filters >= _NARROW * channels
    elif is_strided and "wgmma" not in best:  # That takes its phases in one launch.
        leads = _is_tiled(problem) or (problem.window.taps > 1 and problem.flops <= 2 * filters * _FEW_TERMS)
    else:
        return offers
    return [*_offers(problem, gpu), *offers] if leads else [*offers, *_offers(problem, gpu)]


def _as_gradient(problem: Conv) -> ConvBackwardInput | None:
    """With a stride of 1, a convolution is the input gradient of its mirror image."""
    if problem.activation != IDENTITY or problem.scales or problem.residual or problem.moments:
        return None
    weight, window = problem.weight.permute(0, 2, 1, 3, 4, 5), problem.window
    for axis, size in enumerate(window.size, 3):
        weight = weight.slice(axis, size - 1, size, -1)
    before, after = (tuple(n - 1 - pad for n, pad in zip(window.reach, side, strict=True)) for side in window[3:])
    window = window._replace(before=before, after=after)
    rest: dict[str, Any] = {name: getattr(problem, name) for name in ("bias", "accumulate", "precision")}
    return ConvBackwardInput(dy=problem.x, weight=weight, dx=problem.y, window=window, **rest)


def _offers(problem: ConvBackwardInput, gpu: Gpu) -> Proposals:
    window = problem.window
    if problem.weight.shape[0] > 1 or max(*window.size, *window.stride) == 1 or not problem.dy.size:
        return
    if min(window.before) < 0 or max(map(min, window.stride, window.dilation)) > 1:
        yield Refusal("scatter", "needs a stride or a dilation of 1 on each axis")
        return
    if not Roles.of(problem).affords(_bytes_of_terms(problem)):
        yield Refusal("scatter", "would need too much workspace for the terms of one image")
        return
    if tf32.takes(problem.dy.dtype, problem.precision, gpu) and problem.dx.shape[1] <= _NARROW:
        yield Candidate("scatter/pointwise", partial(_collect, problem, None))
    if reason := refuse_gathering(problem, gpu):
        yield Refusal("scatter", reason)
    else:
        left, right = _operands(problem if _is_tiled(problem) else _pieces(problem)[0])
        rank = partial(ranked, 1, left.rows.length, right.rows.length, 0, gpu)
        for tile in gathering_tiles(rank, left, right, gpu):
            yield Candidate(f"scatter/{tile}", partial(_write if _is_tiled(problem) else _collect, problem, tile))


def _is_tiled(problem: ConvBackwardInput) -> bool:
    """Whether each element of `dx` is exactly one term."""
    axes = zip(problem.dx.shape[2:], problem.dy.shape[2:], *problem.window, strict=True)
    return problem.bias is None and all(
        inputs == outputs * size and size == stride and dilation == 1 and before == 0
        for inputs, outputs, size, stride, dilation, before, _ in axes
    )


def _bytes_of_terms(problem: ConvBackwardInput) -> int:
    """Of one image."""
    return SUM_BYTES * problem.flops // (2 * problem.dy.shape[0] * problem.dy.shape[1])


def _pieces(problem: ConvBackwardInput) -> list[ConvBackwardInput]:
    """A few images each."""
    dy, dx, batch = problem.dy, problem.dx, problem.dy.shape[0]
    each = ceil_div(batch, ceil_div(batch, max(_MOST_BYTES // _bytes_of_terms(problem), 1)))
    spans = ((0, first, min(each, batch - first)) for first in range(0, batch, each))
    return [replace(problem, dy=dy.slice(*span), dx=dx.slice(*span)) for span in spans]


def _runs_along_channels(problem: ConvBackwardInput) -> bool:
    """Whether a pixel's terms are adjacent, and not a tap's."""
    return _is_tiled(problem) or (problem.dx.channels_last and problem.dx.shape[1] >= _FEW_CHANNELS)


def _takes_taps_first(problem: ConvBackwardInput) -> bool:
    return not problem.dx.channels_last if _runs_along_channels(problem) else problem.weight.strides[2] != 1


def _operands(problem: ConvBackwardInput) -> tuple[Matrix, Matrix]:
    """The depth is the filters."""
    pixels = matrices.outputs(problem.dy, 1).grained()
    taps = matrices.filters(problem.weight, _takes_taps_first(problem)).transposed().grained()
    return (pixels, taps) if _runs_along_channels(problem) else (taps, pixels)


def _multiply(problem: ConvBackwardInput, tile: Tile, result: Matrix, lanes: int, end: Epilogue, plan: Planner) -> None:
    left, right = _operands(problem)
    kernel = mma_kernel(tile, False, gpu_of(plan), left, right, lanes, "clamp")
    contract(plan, kernel, tile, (left, right, result), [1], left.columns.length, end)


def _write(problem: ConvBackwardInput, tile: Tile, plan: Planner) -> None:
    result = matrices.windows(Roles.of(problem), _takes_taps_first(problem))
    _multiply(problem, tile, result, lanes_for(result), Epilogue.of(problem.dx.dtype, problem), plan)


def _steps(shape: tuple[int, ...], order: Order | None, unit: int) -> list[Long]:
    return [Long(step * unit) for step in Planner.scratch(shape, "float32", order).strides]


def _as_pointwise(problem: ConvBackwardInput, plan: Planner) -> Tensor:
    """The weight of a convolution that has a filter for each tap and channel."""
    weight = plan.copy(problem.weight, (0, 2, 3, 4, 5, 1) if _takes_taps_first(problem) else (0, 3, 4, 5, 2, 1))
    depth = weight.shape[1]
    return weight.view((1, weight.size // depth, depth, 1, 1, 1), (0, depth, 1, 0, 0, 0))


def _collect(problem: ConvBackwardInput, tile: Tile | None, plan: Planner) -> None:
    """Without a `tile` the product is a convolution, which can give the terms only of float32."""
    with plan.dense(problem, bias=None) as whole:
        weight = whole.weight if tile else _as_pointwise(whole, plan)
        for p in _pieces(whole):
            rows, columns = (matrix.rows.length for matrix in _operands(p))
            pitch, dtype, window = round_up(columns, _RUN), p.dx.dtype, p.window
            room = plan.scratch((rows, pitch), "float32")
            by_pixel, by_feature = (pitch, 1) if _runs_along_channels(p) else (1, pitch)
            image, *outputs = _steps((p.dy.shape[0], *p.dy.shape[2:]), None, by_pixel)
            if tile:
                result = Matrix(room, Walk.line(rows, pitch), Walk.line(columns, 1), group_steps())
                _multiply(p, tile, result, _RUN, Epilogue.of(dtype), plan)
            else:
                strides = map(int, (image, by_feature, *outputs))
                y = room.view((p.dy.shape[0], weight.shape[1], *p.dy.shape[2:]), tuple(strides))
                plan.run(Conv(x=p.dy, weight=weight, y=y, window=Window(), precision=p.precision))

            order = None if _takes_taps_first(p) else (1, 2, 3, 0)
            channel, *taps = _steps(p.weight.shape[2:], order, by_feature)
            steps = map(Divisor.of, window.stride), window.dilation, window.before
            axes = list(map(Reach, *steps, window.size, p.dy.shape[2:], taps, outputs))
            first = room.view((p.dy.shape[0], p.dx.shape[1], *p.dy.shape[2:]), (image, channel, *outputs))
            terms.collect(plan, first, axes, p)
