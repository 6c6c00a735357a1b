"""The weight gradient of a convolution of halves, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

from functools import partial

from numdnn.backend import CHANNELS_LAST, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import ConvBackwardWeight

from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...target import WARP
from ...tensor_map import PANEL
from .roles import FILTERS_LAST, Roles, sum_over_parts
from .wgmma_geometry import REACH, SIZE, patch_stages
from .wgmma_maps import (
    has_whole_patches,
    is_mappable,
    patches_of,
    patchwise,
    pixels_of,
    slides_over_patches,
    sliding_of,
)
from .wgmma_tilings import BACKWARD, FITTED_BACKWARD, Split, Tiling, shortlist

_LONGEST_SPLIT = 1024  # Steps. A longer sum would drift.
_PATCH_THREADS = SIZE * 2 * PANEL + WARP
_STORED = 4  # Adjacent channels that a thread writes at once.


def propose(problem: ConvBackwardWeight, gpu: Gpu) -> Proposals:
    roles = Roles.of(problem)
    if roles.weight.shape[2] % _STORED:
        return [Refusal("gemm/wgmma", f"needs input channels in multiples of {_STORED}")]
    suited = filter(partial(_suits, roles), (*BACKWARD, *FITTED_BACKWARD))
    tilings = shortlist(sorted(suited, key=lambda tiling: _split(roles, gpu, tiling).time))
    return [Candidate(str(tiling), partial(_correlate, problem, tiling)) for tiling in tilings]


def _suits(roles: Roles, tiling: Tiling) -> bool:
    (groups, filters, channels), window = roles.weight.shape[:3], roles.window
    if not tiling.patched:
        saves = tiling.run == PANEL or tiling.columns % PANEL > 0 or -channels % PANEL >= tiling.run
        return saves and (groups == 1 or filters % tiling.rows == 0)  # A tile reads the input channels of one group.
    has_layers = roles.y.shape[2] % 2 == 0 and window.stride[0] == window.dilation[0] == 1
    # The zeros beyond a ragged patch of `dy` would meet inputs, and spread a NaN among those.
    return slides_over_patches(roles) and has_whole_patches(roles.y) and (_layers(tiling) == 1 or has_layers)


def _layers(tiling: Tiling) -> int:
    """The planes of `dy` in a stage."""
    return ceil_div(PANEL, tiling.rows)


def _split(roles: Roles, gpu: Gpu, tiling: Tiling) -> Split:
    """The cheapest way to share the pixels among blocks: one part, or enough to fill a few waves."""
    filters, channels, layers = roles.y.shape[1], roles.weight.shape[2], _layers(tiling)
    panels, taken = ceil_div(channels, tiling.run), tiling.columns // tiling.run
    across = (
        (roles.window.size[0] + layers - 1) * panels if tiling.patched else ceil_div(roles.window.taps * panels, taken)
    )
    down, steps = ceil_div(filters, tiling.rows), ceil_div(roles.y.size // filters, layers * PANEL)
    own, under = (layers * PANEL, REACH * REACH) if tiling.patched else (tiling.rows, taken * PANEL)  # Rows to copy.
    cut = layers * ceil_div(-filters % tiling.rows, PANEL) * PANEL / down + under / panels * (channels % tiling.run > 0)
    room = gpu.multiprocessors * tiling.resident

    def split(wanted: int) -> Split:
        span = min(ceil_div(steps, max(wanted, 1)), _LONGEST_SPLIT)
        parts = ceil_div(steps, span)
        waves = ceil_div(parts * across * down, gpu.multiprocessors)
        sharing, leaving = min(waves, tiling.resident), 0.75 + layers * tiling.rows * tiling.columns / 12000
        block = span * tiling.stage_time(sharing, own + under, cut) + leaving / sharing**0.5
        adding = 1.2 + layers * parts * roles.weight.size / 480_000 if layers * parts > 1 else 0
        return Split(waves * block + adding, across, down, span * PANEL, parts)

    fewest = ceil_div(ceil_div(steps, _LONGEST_SPLIT) * across * down, room)  # Waves.
    return min(split(int(waves * room) // (across * down)) for waves in (0, 0.5, 1, 2, 3, fewest))


def _correlate(problem: ConvBackwardWeight, tiling: Tiling, plan: Planner) -> None:
    copies = {name: CHANNELS_LAST for name in ("dy", "x") if not is_mappable(problem.tensors[name], 1)}
    with plan.staged(problem, **copies) as p:
        roles, dtype, run = Roles.of(p), p.x.dtype, tiling.run
        split, layers = _split(roles, gpu_of(plan), tiling), _layers(tiling)
        if tiling.patched:
            shared, window = patch_stages(run, tiling.stages).end, p.window
            kernel = Kernel("conv.patch.correlate", (dtype, tiling.rows, run, tiling.stages), _PATCH_THREADS, 1, shared)
            operands = patches_of(p.dy, tiling.rows, None, layers), patches_of(p.x, run, window, layers)
            g = patchwise(roles, run, layers)
        else:
            options, threads = (dtype, tiling.tile, run), tiling.tile.threads
            kernel = Kernel("conv.wgmma_weight.correlate", options, threads, tiling.resident, tiling.ring_bytes)
            operands, g = (pixels_of(p.dy, PANEL), pixels_of(p.x, PANEL, roles, run)), sliding_of(roles, run)

        def write(sums: Tensor) -> None:
            launch(plan, kernel, split.blocks, *operands, sums, g, split.correlation(roles, layers))

        sum_over_parts(plan, p, FILTERS_LAST, layers * split.parts, write)
