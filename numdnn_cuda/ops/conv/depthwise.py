"""Depthwise convolution with a 3×3, 5×5 or 7×7 filter, and both its gradients."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import IDENTITY, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight

from ...arguments import INT32_MAX
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.epilogue import formula_of
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.moments import in_parts
from ...skeletons.window import THREADS, fit, has_unit_pixels, patches_of, square_of, waste
from ...skeletons.window.geometry import Patch
from ...target import WARP
from .roles import AnyPass, Roles, sum_over_parts, with_plain_epilogue

# (lanes, rows, columns, resident blocks), best first, by filter size and stride.
_CHANNELS_LAST = {
    (3, 1): ((4, 7, 2, 3), (2, 7, 2, 4)),
    (3, 2): ((2, 7, 2, 4),),
    (5, 1): ((2, 7, 4, 3), (2, 7, 2, 4)),
    (5, 2): ((2, 7, 2, 3),),
    (7, 1): ((2, 7, 4, 2), (2, 7, 2, 3)),
    (7, 2): ((2, 2, 2, 3),),
}
_CHANNELS_FIRST = {
    (3, 1): ((1, 14, 2, 4), (1, 7, 2, 6), (1, 7, 1, 8)),
    (3, 2): ((1, 7, 1, 6),),
    (5, 1): ((1, 14, 2, 4), (1, 7, 2, 4)),
    (5, 2): ((1, 7, 1, 4),),
    (7, 1): ((1, 14, 2, 3), (1, 7, 2, 4)),
    (7, 2): ((1, 4, 1, 4),),
}
# A strided input gradient's patch covers whole strides. By whether pixels are adjacent, and filter size.
_STRIDED_GRADIENT = {
    (False, 3): ((4, 4, 4, 3), (2, 4, 2, 6)),
    (False, 5): ((2, 4, 4, 4),),
    (False, 7): ((2, 4, 4, 3),),
    (True, 3): ((1, 8, 2, 8),),
    (True, 5): ((1, 14, 2, 4),),
    (True, 7): ((1, 14, 2, 4),),
}
_WAVES = 4  # Of blocks in a forward pass. Each block pays for loading its filters, and the last wave for idling.
_WAVES_WITH_MOMENTS = 2  # Each block then pays for its part of the moments too.
_TOLERATED_WASTE = 1.15
_UNPAIRED = 1.5  # How much slower a patch of two columns is where rows of an odd length keep it from moving pairs.
_FEW_PIXELS = 256  # In a channel. With fewer, a block of the weight gradient is better spread over several.
_BUSY_THREADS = 512  # For each multiprocessor. With fewer patches than that, smaller ones finish sooner.


def propose(problem: AnyPass, gpu: Gpu) -> Proposals:
    x, weight, y, window = Roles.of(problem)
    if weight.shape[1:3] != (1, 1):
        return
    square = square_of(window, x, y)
    if square not in _CHANNELS_LAST or weight.span[1] - weight.span[0] > INT32_MAX:
        yield Refusal("depthwise", "needs a 3×3, 5×5 or 7×7 filter, stride 1 or 2, and no dilation")
        return
    unit_pixels = has_unit_pixels(x, y) and not (x.channels_last and y.channels_last)
    choices = _patches(problem, square, unit_pixels, gpu)
    is_odd = not choices and x.channels_last and y.channels_last and not getattr(problem, "moments", None)
    is_short = unit_pixels and isinstance(problem, ConvBackwardWeight) and y.size < _FEW_PIXELS * y.shape[1]
    if is_odd or is_short:
        choices[:0] = _patches(problem, square, False, gpu, singly=True)
    if not choices:
        yield Refusal("depthwise", "needs adjacent pixels or adjacent channels, on both sides")
    for patch, resident in choices:
        name = f"depthwise/{'nchw' if patch.unit_pixels else 'nhwc'}/{patch.rows}x{patch.columns}x{patch.lanes}"
        build: Any = {Conv: _forward, ConvBackwardInput: _convolve, ConvBackwardWeight: _correlate}[type(problem)]
        yield Candidate(name, partial(build, problem, patch, resident))


def _patches(
    problem: AnyPass, square: tuple[int, int], unit_pixels: bool, gpu: Gpu, singly: bool = False
) -> list[tuple[Patch, int]]:
    """Those that fit, best first, with their resident blocks. Threads that take channels `singly` suit any strides."""
    x, _, y, window = Roles.of(problem)
    transposed, residual = isinstance(problem, ConvBackwardInput), getattr(problem, "residual", None)
    table, target = (_CHANNELS_FIRST if unit_pixels else _CHANNELS_LAST)[square], x if transposed else y
    if getattr(problem, "scales", None):  # Wider patches have no registers for them.
        table = tuple(row for row in table if row[2] <= 2)
    if transposed and square[1] > 1:
        table = _STRIDED_GRADIENT[unit_pixels, square[0]]
    choices = []
    for lanes, rows, columns, resident in [(1, *table[-1][1:])] if singly else table:
        if all(tensor is None or tensor.has_vectors(1, lanes) for tensor in (x, y, residual)):
            patch = Patch(*square, lanes, rows, columns, unit_pixels, transposed=transposed)
            choices.append(
                (patch if isinstance(problem, ConvBackwardWeight) else fit(patch, window, target, residual), resident)
            )
    if isinstance(problem, ConvBackwardWeight):  # Fewer lanes leave each block less to add up at its end.
        choices.sort(key=lambda choice: choice[0].lanes)
    return sorted(choices, key=lambda choice: _penalty(choice[0], target, gpu))


def _penalty(patch: Patch, target: Tensor, gpu: Gpu) -> float:
    """The same for all patches that fit the image and fill the GPU, so that those keep the table's order."""
    threads = target.size / (patch.lanes * patch.rows * patch.columns)
    unpaired = _UNPAIRED if patch.unit_pixels and target.shape[4] % patch.columns else 1
    return (
        unpaired
        * max(waste(patch, target), _TOLERATED_WASTE)
        * max(_BUSY_THREADS * gpu.multiprocessors / threads, 1) ** 0.25
    )


def _forward(problem: Conv, patch: Patch, resident: int, plan: Planner) -> None:
    with with_plain_epilogue(plan, problem) as plain:
        _convolve(plain, patch, resident, plan)


def _convolve(problem: Conv | ConvBackwardInput, patch: Patch, resident: int, plan: Planner) -> None:
    x, weight, y, window = Roles.of(problem)
    source, target = (y, x) if patch.transposed else (x, y)
    bias = problem.bias if problem.bias is None or problem.bias.is_dense() else plan.copy(problem.bias)
    epilogue = Epilogue.of(x.dtype, replace(problem, bias=bias))
    moments = getattr(problem, "moments", None)
    blocks = (_WAVES_WITH_MOMENTS if moments else _WAVES) * resident * gpu_of(plan).multiprocessors
    geometry = patches_of(patch, window, source, target, blocks)
    formula = formula_of(getattr(problem, "activation", IDENTITY))
    options = x.dtype, patch, THREADS, formula, epilogue.is_scaled, epilogue.adds, bool(moments)
    shared = 4 * patch.lanes * max(window.taps * (WARP + 1), 3 * THREADS if moments else 0)
    kernel = Kernel("conv.depthwise.convolve", options, THREADS, resident, shared)
    steps = weight.strides[:1] + weight.strides[4:]
    with in_parts(plan, target, moments, geometry.sweep.parts) as parts:
        launch(plan, kernel, geometry.sweep.blocks, source, weight, steps, target, geometry, epilogue, parts)


def _correlate(problem: ConvBackwardWeight, patch: Patch, resident: int, plan: Planner) -> None:
    x, dy = problem.x, problem.dy
    geometry = patches_of(
        patch, problem.window, x, dy, resident * gpu_of(plan).multiprocessors * (_WAVES if patch.unit_pixels else 1)
    )
    options = (x.dtype, patch, THREADS, waste(patch, dy) > 1)
    kernel = Kernel(
        "conv.depthwise.correlate", options, THREADS, resident, 4 * problem.window.taps * WARP * patch.lanes
    )
    blocks, parts = geometry.sweep.blocks, geometry.sweep.parts
    sum_over_parts(plan, problem, None, parts, lambda sums: launch(plan, kernel, blocks, x, dy, sums, geometry))
