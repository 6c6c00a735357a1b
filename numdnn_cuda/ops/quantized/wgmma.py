"""2-D convolution of bytes, on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

from functools import partial

from numdnn.backend import CHANNELS_LAST, FLOAT8, Candidate, Order, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.quantized import QuantizedConv

from ...arguments import Divisor, Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import Outputs
from ...skeletons.contraction.pipeline_geometry import ByteLayout
from ...target import WIDEST
from ...tensor_map import PANEL
from ..conv.endings import with_ending
from ..conv.roles import FILTERS_LAST, Roles
from ..conv.wgmma_maps import TAP_AXES, filters_of, is_mappable, pixels_of, refuse_window, sliding_of
from ..conv.wgmma_tilings import Tiling, forward_time

_MIXED_SIGNS = 12040  # The first driver that assembles a wgmma of unsigned and signed bytes.
# By the channels in a panel. The times are those of halves, for as many bytes.
_TILINGS = {
    128: (
        Tiling(128, 128, 6, 0.37),
        Tiling(128, 256, 3, 0.70),
        Tiling(256, 128, 3, 0.77),
        Tiling(256, 64, 5, 0.48),
        Tiling(128, 64, 4, 0.28, resident=2),
        Tiling(64, 64, 6, 0.17, resident=2),
    ),
    64: (
        Tiling(256, 64, 9, 0.24),
        Tiling(128, 128, 9, 0.19),
        Tiling(128, 64, 8, 0.14, resident=2),
        Tiling(64, 64, 9, 0.09, resident=2),
    ),
}
# A result of float8 takes two registers, so the largest tile borrows some from a whole warpgroup of producers.
_BORROWING = Tiling(192, 128, 4, 0.5)
_FLOAT8_TILINGS = {depth: [t for t in each if t.rows * t.columns <= 128 * 128] for depth, each in _TILINGS.items()}
_FLOAT8_TILINGS[128] += [_BORROWING]


def propose(problem: QuantizedConv, gpu: Gpu) -> Proposals:
    groups, filters, channels = problem.weight.shape[:3]
    if not gpu.target.has_wgmma:
        reason = "needs sm_90a"
    elif problem.x.dtype == "uint8" and (gpu.driver_version or _MIXED_SIGNS) < _MIXED_SIGNS:
        reason = "for uint8, needs a driver for CUDA 12.4 or later"
    elif groups > 1 or channels % WIDEST or filters % WIDEST or channels < PANEL:
        reason = f"needs one group, channels in multiples of {WIDEST}, and {PANEL} input channels or more"
    else:
        reason = refuse_window(Roles.of(problem))
    if reason:
        yield Refusal("gemm/wgmma", reason)
        return
    depth = min(_TILINGS, key=lambda depth: -channels % depth)  # A box that hangs out of the array is slow.
    tilings = (_FLOAT8_TILINGS if problem.x.dtype == FLOAT8 else _TILINGS)[depth]
    for tiling in sorted(tilings, key=lambda tiling: forward_time(problem, gpu, tiling, depth)):
        yield Candidate(str(tiling), partial(_convolve, problem, tiling, depth))


def _as_matrix(y: Tensor) -> Tensor | None:
    """A row for each pixel, if `y` has such a view and a thread can store a run of it at once."""
    matrix = y.permute(*CHANNELS_LAST).try_reshape((y.size // y.shape[1], y.shape[1]))
    return matrix if matrix is not None and matrix.has_vectors(1, WIDEST // y.itemsize) else None


def _convolve(problem: QuantizedConv, tiling: Tiling, depth: int, plan: Planner) -> None:
    with with_ending(plan, problem) as (unpadded, ending, scaling):
        copies: dict[str, Order | None] = {} if is_mappable(unpadded.x, 1) else {"x": CHANNELS_LAST}
        copies.update({} if is_mappable(unpadded.weight, 2, TAP_AXES) else {"weight": FILTERS_LAST})
        copies.update({} if _as_matrix(unpadded.y) else {"y": CHANNELS_LAST})
        with plan.staged(unpadded, **copies) as p:
            roles, y = Roles.of(p), _as_matrix(p.y)
            assert y is not None
            (pixels, filters), (rows, columns) = y.shape, tiling[:2]
            across = ceil_div(filters, columns)
            tiles = ceil_div(pixels, rows) * across
            shared = ByteLayout.of(tiling.tile, depth).nbytes
            tile = tiling.tile._replace(threads=2 * (rows + PANEL)) if tiling is _BORROWING else tiling.tile
            options = (p.x.dtype, tile, depth, ending)
            launch(
                plan,
                Kernel("quantized.wgmma.convolve", options, tile.threads, tiling.resident, shared),
                min(tiles, tiling.resident * gpu_of(plan).multiprocessors),
                pixels_of(p.x, rows, roles, depth),
                *filters_of(p.weight, 2, columns, depth),
                Outputs(y, Long(y.strides[0]), pixels, filters),
                sliding_of(roles, depth),
                tiles,
                Divisor.of(across),
                scaling,
            )
