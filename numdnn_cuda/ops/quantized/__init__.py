"""The 8-bit problems: which families of kernels to offer, and in what order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from numdnn.backend import CHANNELS_LAST, FLOAT8, Candidate, Order, Planner, Problem, Proposals, Refusal, Tensor
from numdnn.backend.problems.elementwise import Transform, Zero
from numdnn.backend.problems.quantized import QuantizedConv

from ...arguments import INT32_MAX
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import FEW_CHANNELS
from ...skeletons.epilogue.quantized_geometry import Requantization, Scaling
from ...skeletons.window import THREADS, patches_of, square_of
from ...skeletons.window.geometry import Patch
from ...target import WARP, WIDEST
from .. import elementwise
from ..conv import gemm, strip
from ..conv.roles import FILTERS_LAST, build_named
from . import wgmma

_LANES = 4  # Channels in a word.
# (rows, columns, resident blocks), best first, by filter size and stride.
_PATCHES = {
    (3, 1): ((7, 2, 4), (7, 4, 3), (4, 2, 6)),
    (3, 2): ((7, 1, 4), (7, 2, 3), (4, 1, 6)),
    (5, 1): ((4, 2, 3),),
    (5, 2): ((2, 2, 3),),
    (7, 1): ((4, 2, 2),),
    (7, 2): ((2, 2, 2),),
}
_WAVES = 2  # Of blocks. Each block pays for loading its filters, and the last wave for idling.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    if not isinstance(problem, QuantizedConv):
        yield from elementwise.propose(problem, gpu)
        return
    if problem.x.dtype == FLOAT8:
        yield from wgmma.propose(problem, gpu)
        yield Candidate("floats", partial(problem.plan_in_floats, precision="tf32"))
        return
    groups, filters, channels = problem.weight.shape[:3]
    if filters == channels == 1:
        yield from _propose_depthwise(problem)
    if groups > 1 and min(filters, channels) < FEW_CHANNELS:
        yield from strip.propose(problem)
        return
    if groups == 1 and channels % WIDEST:
        for offer in _on_tensor_cores(_with_whole_runs(problem), gpu):
            yield offer if isinstance(offer, Refusal) else Candidate(offer.name, partial(_widened, problem, offer.name))
    else:
        yield from _on_tensor_cores(problem, gpu)
    yield from gemm.propose_portable(problem, gpu)


def _on_tensor_cores(problem: QuantizedConv, gpu: Gpu) -> Proposals:
    yield from wgmma.propose(problem, gpu)
    yield from gemm.propose_mma(problem, gpu)


def _with_whole_runs(problem: QuantizedConv) -> QuantizedConv:
    """The problem on scratch operands, with the input channels rounded up to what tensor cores read at once."""
    (batch, channels, *extent), (_, filters, _, *size) = problem.x.shape, problem.weight.shape
    channels += -channels % WIDEST
    x = Planner.scratch((batch, channels, *extent), problem.x.dtype, CHANNELS_LAST)
    return replace(problem, x=x, weight=Planner.scratch((1, filters, channels, *size), "int8", FILTERS_LAST))


def _widened(problem: QuantizedConv, name: str, plan: Planner) -> None:
    """The added weights are zeros. Bytes have no NaN, so the added channels of `x` may hold anything."""
    wide, channels = _with_whole_runs(problem), problem.x.shape[1]

    def fill(weight: Tensor) -> None:
        plan.run(Zero(y=weight))
        plan.run(Transform(x=problem.weight, y=weight.slice(2, 0, channels)))

    plan.run(Transform(x=problem.x, y=wide.x.slice(1, 0, channels)))
    wide = replace(wide, weight=plan.pack(problem.weight, "whole runs", wide.weight, fill))
    build_named(_on_tensor_cores(wide, gpu_of(plan)), name, plan)


def _propose_depthwise(problem: QuantizedConv) -> Proposals:
    x, y = (Planner.scratch(tensor.shape, tensor.dtype, CHANNELS_LAST) for tensor in (problem.x, problem.y))
    square, (low, high) = square_of(problem.window, x, y, problem.x, problem.y), problem.weight.span
    if square not in _PATCHES or x.shape[1] % _LANES or high - low > INT32_MAX:
        yield Refusal("depthwise", "needs a 3×3, 5×5 or 7×7 filter, stride 1 or 2, no dilation, and channels in fours")
        return
    for rows, columns, resident in _PATCHES[square]:
        patch = Patch(*square, _LANES, rows, columns)
        yield Candidate(f"depthwise/nhwc/{rows}x{columns}x{_LANES}", partial(_depthwise, problem, patch, resident))


def _depthwise(problem: QuantizedConv, patch: Patch, resident: int, plan: Planner) -> None:
    tensors = problem.tensors
    copies: dict[str, Order | None] = {
        name: CHANNELS_LAST for name in ("x", "y") if not tensors[name].has_vectors(1, _LANES)
    }
    with plan.staged(problem, **copies) as staged, plan.dense(staged, bias=None, scales=None) as p:
        geometry = patches_of(patch, p.window, p.x, p.y, _WAVES * resident * gpu_of(plan).multiprocessors)
        shared = 4 * _LANES * WARP * (3 + patch.size * ceil_div(patch.size, 4))
        options = (p.x.dtype, patch, THREADS, Requantization.of(p))
        kernel = Kernel("quantized.depthwise.convolve", options, THREADS, resident, shared)
        steps = (p.weight.strides[0], *p.weight.strides[4:])
        launch(plan, kernel, geometry.sweep.blocks, p.x, p.weight, steps, p.y, geometry, p.x_zero_point, Scaling.of(p))
