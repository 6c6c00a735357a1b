"""2-D convolution in TF32, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

from functools import partial

from numdnn.backend import CHANNELS_LAST, Candidate, Order, Planner, Proposals, Refusal
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight

from ...arguments import Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.contraction.geometry import TF32_DEPTH
from ...skeletons.orders import order_of
from ...skeletons.sweep.geometry import ceil_div
from . import matrices
from .endings import with_ending
from .roles import FILTERS_LAST, Roles
from .wgmma import FORWARD, Tiling, filters_of, forward_time, is_mappable, pixels_of, refuse_window, sliding_of

_RUN = 4  # The copy engine wants strides in multiples of 16 bytes.
_TILINGS = [tiling for tiling in FORWARD if tiling.rows * tiling.columns <= 128 * 128]  # Larger ones would spill.


def propose(problem: Conv | ConvBackwardWeight, gpu: Gpu, members: int) -> Proposals:
    roles = Roles.of(problem)
    groups, filters, channels = roles.weight.shape[:3]
    if not gpu.target.has_wgmma:
        yield Refusal("gemm/wgmma", "needs sm_90a")
    elif problem.precision != "tf32" or not isinstance(problem, Conv):  # wgmma transposes only halves.
        yield Refusal("gemm/wgmma", 'in float32, needs precision="tf32" and computes no weight gradient')
    elif groups * members > 1 or channels % _RUN or filters % 2:
        yield Refusal("gemm/wgmma", f"needs one group, input channels in multiples of {_RUN}, and filters in pairs")
    elif reason := refuse_window(roles):
        yield Refusal("gemm/wgmma", reason)
    else:
        for tiling in sorted(_TILINGS, key=lambda tiling: forward_time(problem, gpu, tiling, TF32_DEPTH)):
            yield Candidate(str(tiling), partial(_convolve, problem, tiling))


def _convolve(problem: Conv, tiling: Tiling, plan: Planner) -> None:
    copies: dict[str, Order | None] = {} if is_mappable(problem.x, 1) else {"x": CHANNELS_LAST}
    copies.update({} if is_mappable(problem.weight, 2, (4, 5)) else {"weight": FILTERS_LAST})
    if problem.accumulate:
        copies["y"] = order_of(problem.y)
    with plan.staged(problem, **copies) as staged, with_ending(plan, staged) as (p, formula, epilogue):
        roles, filters = Roles.of(p), p.y.shape[1]
        across = ceil_div(filters, tiling.columns)
        tiles = ceil_div(p.y.size // filters, tiling.rows) * across
        options = (tiling.tile, p.y.has_vectors(1, 2), formula)
        kernel = Kernel("conv.tf32.convolve", options, tiling.tile.threads, tiling.resident, tiling.ring_bytes)
        launch(
            plan,
            kernel._replace(divides_loosely=not p.activation.function),
            min(tiles, tiling.resident * gpu_of(plan).multiprocessors),
            pixels_of(p.x, tiling.rows, roles, TF32_DEPTH),
            *filters_of(p.weight, 2, tiling.columns, TF32_DEPTH),
            matrices.outputs(p.y, 1),
            sliding_of(roles, TF32_DEPTH),
            tiles,
            Divisor.of(across),
            epilogue,
        )
