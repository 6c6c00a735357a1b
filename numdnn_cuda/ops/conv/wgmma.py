"""Convolution of halves, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_LAST, IDENTITY, Candidate, Order, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight
from numdnn.backend.problems.norm import Moments

from ...arguments import Divisor, Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.fragments import RUN
from ...skeletons.contraction.geometry import Tally
from ...skeletons.contraction.pipeline_geometry import HalfLayout, run_across
from ...skeletons.epilogue import as_own_residual
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.moments import in_parts
from ...tensor_map import PANEL, TensorMap
from . import wgmma_weight
from .roles import FILTERS_LAST, OUTPUTS_LAST, DirectPass, Roles, with_plain_epilogue
from .wgmma_geometry import ADDED_EACH, ADDING_THREADS, MOST_PARTS, Addition, Phase, Shares
from .wgmma_maps import (
    filters_of,
    has_a_map,
    has_whole_patches,
    is_mappable,
    patches_of,
    patchwise,
    pixels_of,
    refuse_window,
    slides_over_patches,
    sliding_of,
)
from .wgmma_tilings import FITTED, FORWARD, IN_PARTS, Tiling, count_tiles, keeps_filters, shortlist, steps_of, tile_time

_TOLERATED_ROUNDS = 1.04  # Of those that all multiprocessors would take, for blocks that keep to their columns.
_TALLY_TIME = 1.7  # Microseconds for a tile to leave moments of its own.
_TOGETHER = 4  # Phases in a launch. The maps of eight would not fit among a kernel's parameters.


def propose(problem: DirectPass, gpu: Gpu, members: int) -> Proposals:
    if reason := _refuse(Roles.of(problem), gpu):
        return [Refusal("gemm/wgmma", reason)]
    if isinstance(problem, ConvBackwardWeight):
        return wgmma_weight.propose(problem, gpu)
    times = {tiling: _time(problem, gpu, tiling) for tiling in _tilings(problem, members)}
    timed = [
        (times[tiling], Candidate(str(tiling), partial(_convolve, problem, tiling, members)))
        for tiling in shortlist(sorted(times, key=times.__getitem__))
    ]
    if problem.weight.shape[0] == members == 1:
        shared = [(*_shares(problem, gpu, tiling), tiling) for tiling in IN_PARTS]
        for time, _, tiling in sorted(one for one in shared if one[1].span * PANEL < problem.x.shape[1])[:1]:
            timed.append((time, Candidate(tiling.name("parts"), partial(_convolve_in_parts, problem, tiling))))
    return [candidate for _, candidate in sorted(timed, key=lambda pair: pair[0])]


def merge_phases(problem: ConvBackwardInput, gpu: Gpu, apart: Proposals) -> Proposals:
    """Adds to the candidates that take the phases `apart` some that take them side by side."""
    apart = list(apart)
    if not any(isinstance(offer, Candidate) and offer.name.startswith("gemm/wgmma") for offer in apart):
        return apart
    phases = [phase for phase in problem.phases() if isinstance(phase, Conv)]
    if len(phases) < 2 or any(_refuse(Roles.of(phase), gpu) for phase in phases):
        return apart
    tilings = sorted(
        (tiling for tiling in _tilings(phases[0], 1) if not tiling.patched),
        key=lambda tiling: sum(_allot(some, gpu, tiling)[0] for some in _launches(phases)),
    )
    own = [Candidate(tiling.name("phases"), partial(_run_phases, problem, tiling)) for tiling in tilings[:2]]
    first = next(offer.name for offer in apart if isinstance(offer, Candidate))
    return [*own, *apart] if first.startswith("gemm/") else [*apart, *own]


def _refuse(roles: Roles, gpu: Gpu) -> str:
    x, weight, y, window = roles
    if not gpu.target.has_wgmma:
        return "needs sm_90a"
    if x.itemsize != 2:
        return "needs float16 or bfloat16"
    if weight.shape[0] > 1 and (weight.shape[1] % PANEL or weight.shape[2] % PANEL):
        return f"needs one group, or the channels of each in multiples of {PANEL}"
    if y.shape[1] % RUN or (
        x.shape[1] % RUN
        and not (is_mappable(x, 1) and x.shape[1] % 2 == 0 and window.taps == 1 and is_mappable(weight, 2))
    ):
        return f"needs channels in multiples of {RUN}"
    return refuse_window(roles)


def _tilings(problem: Conv, members: int) -> list[Tiling]:
    groups, filters, channels = problem.weight.shape[:3]
    if max(groups, members) > 1:  # A tile reads the input channels of one group.
        return [tiling for tiling in FORWARD if groups == 1 or filters % tiling.columns == 0]

    def fits(tiling: Tiling) -> bool:
        """An odd width or a narrow stage must save some padding."""
        if tiling.columns % PANEL and (
            -filters % tiling.columns >= -filters % 128 or tiling.columns < min(filters, PANEL)
        ):
            return False
        return slides_over_patches(Roles.of(problem)) if tiling.patched else -channels % PANEL >= tiling.run % PANEL

    return [*FORWARD, *filter(fits, FITTED)]


def _tallies(problem: Conv, tiling: Tiling) -> bool:
    """Whether its kernel can give moments."""
    return tiling.columns.bit_count() == 1 and (has_whole_patches(problem.y) or not tiling.patched)


def _moments_time(problem: Conv) -> float:
    """Of a pass that finds them afterwards."""
    return 2 + problem.y.size / 1.5e6 if problem.moments else 0


def _time(problem: Conv, gpu: Gpu, tiling: Tiling) -> float:
    later = 0 if _tallies(problem, tiling) else _moments_time(problem)
    return _grid(problem, gpu, tiling)[0] + later


def _staged(plan: Planner, problem: Any, *images: str, **more: Order | None) -> AbstractContextManager[Any]:
    """The problem with copies of the `images` and of the weight that have no map."""
    tensors = problem.tensors
    copies: dict[str, Order | None] = {
        name: CHANNELS_LAST for name in images if name in tensors and not is_mappable(tensors[name], 1)
    }
    if not any(has_a_map(problem.weight, inner) for inner in (1, 2)):
        is_turned = problem.weight.is_dense() and not (problem.weight.constant or "moments" in tensors)
        copies["weight"] = OUTPUTS_LAST if is_turned else FILTERS_LAST  # The first is the quicker copy.
    copies.update({} if problem.bias is None or problem.bias.is_dense() else {"bias": None})
    return plan.staged(problem, **copies, **more)


def _with_residual(problem: Conv) -> Conv:
    return as_own_residual(problem) if is_mappable(problem.y, 1) else problem


def _filters(weight: Tensor, tiling: Tiling, transposed: bool) -> tuple[TensorMap, tuple[int, ...]]:
    if transposed:
        return filters_of(weight, 1, tiling.run, run_across(tiling.columns))
    return filters_of(weight, 2, tiling.columns, tiling.run)


def _phase(p: Conv, tiling: Tiling, transposed: bool, first: int, blocks: int) -> Phase:
    roles, run = Roles.of(p), run_across(tiling.columns)
    if tiling.patched:
        x, g = patches_of(p.x, tiling.run, p.window), patchwise(roles, tiling.run)
        y, residual = (patches_of(tensor, run) for tensor in (p.y, p.residual or p.y))
    else:
        x, g = pixels_of(p.x, tiling.rows, roles, tiling.run), sliding_of(roles, tiling.run)
        y, residual = (pixels_of(tensor, PANEL, run=run) for tensor in (p.y, p.residual or p.y))
    (down, across), (laps, rest) = count_tiles(p, tiling), divmod(tiling.stages, steps_of(p, tiling))
    settled = laps * blocks if rest == blocks % across == 0 else down * across
    return Phase(x, *_filters(p.weight, tiling, transposed), y, residual, g, down * across, settled, first, blocks)


def _launch(
    plan: Planner, problems: Sequence[Conv], blocks: Sequence[int], tiling: Tiling, members: int, period: int
) -> None:
    """The `problems` have the same channels and epilogue, and so many `blocks` each."""
    p, transposed = problems[0], not all(has_a_map(problem.weight, 2) for problem in problems)
    phases = [_phase(one, tiling, transposed, sum(blocks[:k]), blocks[k]) for k, one in enumerate(problems)]
    if len(phases) > 1:  # Idle ones fill up the tuple, so that there is one kernel for any number.
        phases += [phases[0]._replace(first=sum(blocks))] * (_TOGETHER - len(phases))
    (down, across), dtype, filters = count_tiles(p, tiling), p.x.dtype, p.y.shape[1]
    formula, pixels = "identity" if p.moments else p.activation.formula, p.y.size // filters
    options = dtype, tiling.form, transposed, formula, members > 1, bool(p.moments), len(phases)
    shared = HalfLayout.of(tiling.tile, tiling.form.stages).nbytes
    kernel = Kernel("conv.wgmma.convolve", options, tiling.tile.threads, tiling.resident, shared)
    with in_parts(plan, p.y, p.moments, ceil_div(min(period * tiling.rows, pixels), PANEL)) as parts:
        launch(
            plan,
            kernel._replace(divides_loosely=not p.activation.function),
            sum(blocks),
            tuple(phases),
            Divisor.of(across),
            filters,
            Definition.of(*Roles.of(p), members) if members > 1 else (),
            Epilogue.of(dtype, p),
            not (p.scales or p.bias or p.residual) and p.activation == IDENTITY,
            Tally(parts if p.moments else (), Divisor.of(period), down, pixels),
        )


def _convolve(problem: Conv, tiling: Tiling, members: int, plan: Planner) -> None:
    if problem.moments and not _tallies(problem, tiling):
        _convolve(replace(problem, moments=None), tiling, members, plan)
        plan.run(Moments(x=problem.y, moments=problem.moments))
        return
    problem = _with_residual(problem)
    images, more = (("x", "residual"), {"y": CHANNELS_LAST}) if problem.accumulate else (("x", "residual", "y"), {})
    with _staged(plan, problem, *images, **more) as p:
        _, blocks, period = _grid(p, gpu_of(plan), tiling)
        _launch(plan, [p], [blocks], tiling, members, period)


def _grid(problem: Conv, gpu: Gpu, tiling: Tiling) -> tuple[float, int, int]:
    """The time, the blocks, and the period of a Tally.

    A block that keeps to one column may keep its filters, and makes one part of a Tally. Otherwise each tile makes one.
    """
    (down, across), room = count_tiles(problem, tiling), tiling.resident * gpu.multiprocessors
    waves, period = ceil_div(down * across, gpu.multiprocessors), min(max(room // across, 1), down)
    each = tile_time(problem, tiling, min(waves, tiling.resident))
    tallies = bool(problem.moments) and _tallies(problem, tiling)
    steady = waves * each * ceil_div(down, period) / ceil_div(down * across, room)
    free = waves * (each + _TALLY_TIME * tallies)
    if (tallies or keeps_filters(problem, tiling)) and across <= room and steady <= _TOLERATED_ROUNDS * free:
        return steady, period * across, period
    return free, min(down * across, room), down


def _launches(phases: list[Conv]) -> list[list[Conv]]:
    return [phases[first : first + _TOGETHER] for first in range(0, len(phases), _TOGETHER)]


def _allot(phases: list[Conv], gpu: Gpu, tiling: Tiling) -> tuple[float, list[int]]:
    """The least time in which all can end, and the blocks that each then needs."""
    tiles = [math.prod(count_tiles(phase, tiling)) for phase in phases]
    sharing = tiling.resident if sum(tiles) > gpu.multiprocessors else 1
    room = max(sharing * gpu.multiprocessors, len(phases))
    work = [(count, sharing * tile_time(phase, tiling, sharing)) for count, phase in zip(tiles, phases, strict=True)]
    time = max(sum(count * each for count, each in work) / room, *(each for _, each in work))
    while sum(blocks := [ceil_div(count, int(time / each)) for count, each in work]) > room:
        time *= 1.01
    return time, blocks


def _run_phases(problem: ConvBackwardInput, tiling: Tiling, plan: Planner) -> None:
    with _staged(plan, problem, "dy", "dx") as p:
        phases = []
        for phase in p.phases():
            if isinstance(phase, Conv):
                phases.append(_with_residual(phase))
            else:
                plan.run(phase)
        for some in _launches(phases):
            _launch(plan, some, _allot(some, gpu_of(plan), tiling)[1], tiling, 1, 1)


def _shares(problem: Conv, gpu: Gpu, tiling: Tiling) -> tuple[float, Shares]:
    """The time, with as many parts as fill one wave."""
    (down, across), filters = count_tiles(problem, tiling), problem.y.shape[1]
    panels = ceil_div(problem.x.shape[1], PANEL)
    span = ceil_div(panels, min(max(gpu.multiprocessors // (down * across), 1), MOST_PARTS))
    adding = 0.7 + ceil_div(panels, span) * problem.y.size / 600_000 + _moments_time(problem)
    shares = Shares(Divisor.of(across), Divisor.of(down), span, problem.y.size // filters, filters)
    return tile_time(problem, tiling, 1, span) + adding, shares


def _convolve_in_parts(problem: Conv, tiling: Tiling, plan: Planner) -> None:
    with _staged(plan, problem, "x", "residual", "y") as staged, with_plain_epilogue(plan, staged) as p:
        roles, dtype, transposed = Roles.of(p), p.x.dtype, not has_a_map(p.weight, 2)
        s, g = _shares(p, gpu_of(plan), tiling)[1], sliding_of(roles)
        count = ceil_div(g.panels, s.span)
        parts, options = plan.scratch((count, p.y.size), "float32"), (dtype, tiling.form, transposed)
        kernel = Kernel("conv.wgmma.convolve_part", options, tiling.tile.threads, tiling.resident, tiling.ring_bytes)
        operands = pixels_of(p.x, tiling.rows, roles), *_filters(p.weight, tiling, transposed)
        launch(plan, kernel, count * s.down.value * s.across.value, *operands, parts, g, s)

        radices = Divisor.of(s.filters // ADDED_EACH), g.width, g.height, g.depth
        strides = tuple(map(Long, (ADDED_EACH, *p.y.strides[:1:-1], p.y.strides[0])))
        addition = Addition(p.y.size // ADDED_EACH, radices, strides, count)
        kernel = Kernel("conv.wgmma.add", (dtype, p.activation.formula), ADDING_THREADS)
        launch(plan, kernel, ceil_div(addition.items, ADDING_THREADS), parts, p.y, addition, Epilogue.of(dtype, p))
        if p.moments:
            plan.run(Moments(x=p.y, moments=p.moments))
