"""Which algorithms fit a convolution or its gradients, and which is likely to be fastest.

An algorithm for the other memory order still fits: it works on transposed copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal, Tensor, accumulator_dtype
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight

from ...device import CpuDevice
from ...skeletons.blocking import channels_adjacent, round_up
from ...variants import Shape, Variant
from . import depthwise, gemm, planar, winograd

_NARROW_GROUP = 8  # Channels. Fewer leave most of a GEMM tile empty.
_SPARSE_OUTPUTS = 256  # With fewer, looking for zeros in the input costs too much of what it may save.
_SMALL_PLANE = 256  # Pixels. Staging so few costs more than two transpositions do.
_PLANAR_WASTE = 1.2  # Of the lanes, which costs about as much as two transpositions.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, Conv):
        yield from _forward(problem, device.variant)
    elif isinstance(problem, ConvBackwardInput):
        yield from _backward_input(problem, device.variant)
    elif isinstance(problem, ConvBackwardWeight):
        yield from _backward_weight(problem, device.variant)


def _is_narrow(weight: Tensor) -> bool:
    """Whether vectors are better filled from many groups than from one."""
    groups, outputs, inputs = weight.shape[:3]
    return outputs == inputs == 1 or (groups > 1 and max(outputs, inputs) < _NARROW_GROUP)


def _forward(conv: Conv, variant: Variant) -> Proposals:
    narrow, dense = list(_depthwise(conv, variant)), _dense(conv, variant)
    if conv.weight.shape[1:3] == (1, 1):
        return narrow
    return [*narrow, *dense] if _is_narrow(conv.weight) else [*dense, *narrow]


def _depthwise(conv: Conv, variant: Variant) -> Iterator[Candidate | Refusal]:
    if reason := depthwise.refuse(conv.weight, conv.x, conv.y, conv.window):
        yield Refusal("depthwise", reason)
        return
    shape = depthwise.tile(variant, accumulator_dtype(conv.x.dtype))
    offers = [_patches(conv, conv.x, conv.y, (2, variant.run if conv.window.stride[2] == 1 else 2), shape.lanes)]
    if conv.weight.shape[2] == 1 and not conv.y.channels_last:
        tile, small = planar.depthwise_tile(variant, conv), math.prod(conv.y.shape[2:]) <= _SMALL_PLANE
        native = Candidate(f"depthwise/nchw/{tile}", partial(planar.depthwise, conv, tile))
        offers.insert(1 if small and not gemm.is_tiny(conv) else 0, native)
    yield from offers
    if compiled := depthwise.compiled_filter(conv.window):
        name = "depthwise/nhwc/{}/w{}s{}".format(shape, *compiled)
        yield Candidate(name, partial(depthwise.forward, conv, shape, compiled))
    yield Candidate(f"depthwise/nhwc/{shape}/any", partial(depthwise.forward, conv, shape, (1, 1)))


def _patches(
    problem: Conv | ConvBackwardInput | ConvBackwardWeight, x: Tensor, y: Tensor, size: tuple[int, int], lanes: int
) -> Candidate | Refusal:
    if isinstance(problem, ConvBackwardWeight):
        weight, build = problem.dweight, partial(depthwise.patch_gradient, problem, size)
    else:
        weight, build = problem.weight, partial(depthwise.patches, problem, size)
    if reason := depthwise.refuse_patches(weight, x, y, problem.window, lanes):
        return Refusal("depthwise/nhwc/patch", reason)
    return Candidate("depthwise/nhwc/patch/{}x{}".format(*size), build)


def _dense(conv: Conv, variant: Variant) -> list[Candidate | Refusal]:
    dtype = accumulator_dtype(conv.x.dtype)
    offers = _channels_last(conv, gemm.tile_for(variant, conv.weight.shape[1], dtype))
    if conv.y.channels_last:
        return [*offers, Refusal("gemm/nchw", "needs a channels-first result")]
    shape, plane = variant.shape(*variant.tiles[0], dtype), math.prod(conv.y.shape[2:])
    if math.prod(conv.weight.shape[2:]) * shape.vectors * variant.vector_bytes > variant.cache_bytes:
        return [*offers, Refusal("gemm/nchw", "the pixels under one filter would not fit the cache")]
    native = Candidate(f"gemm/nchw/{shape}", partial(planar.gemm, conv, shape))
    fills_tiles = round_up(plane, shape.columns) <= _PLANAR_WASTE * plane
    if gemm.is_tiny(conv) or (fills_tiles and not offers[0].name.startswith("winograd")):
        return [native, *offers]
    return [*offers, native]


def _channels_last(conv: Conv, tile: Shape) -> list[Candidate | Refusal]:
    direct = Candidate(f"gemm/nhwc/{tile}", partial(gemm.forward, conv, tile))
    if conv.window.taps == conv.weight.shape[0] == 1:
        sparse = Candidate(f"sparse/nhwc/{tile}", partial(gemm.forward, conv, tile, skips=True))
        return [sparse, direct] if _pays_to_skip(conv) else [direct, sparse]
    if reason := winograd.refuse(conv, conv.weight, conv.y):
        return [direct, Refusal("winograd", reason)]
    sizes: list[int | None] = [None, *winograd.SIZES]
    if not gemm.is_tiny(conv):
        sizes.sort(key=partial(winograd.cycles, conv, tile))
    return [
        Candidate(f"winograd/nhwc/{tile}/f{size}", partial(winograd.forward, conv, tile, size)) if size else direct
        for size in sizes
    ]


def _pays_to_skip(conv: Conv) -> bool:
    """In a trained network, a quarter or so of a ReLU's channels are zero over a whole tile.

    A layer with a smooth activation most likely follows another, which leaves no zeros.
    """
    outputs, is_likely = conv.y.shape[1], conv.weight.constant and conv.activation.formula == "clamp"
    return is_likely and outputs >= _SPARSE_OUTPUTS and conv.y.size > outputs and not gemm.is_tiny(conv)


def _backward_input(problem: ConvBackwardInput, variant: Variant) -> Proposals:
    compiled = depthwise.compiled_filter(problem.window)
    if problem.weight.shape[1:3] == (1, 1) and compiled and compiled[1] > 1:
        shape = depthwise.tile(variant, accumulator_dtype(problem.dy.dtype), multiple=compiled[1])
        yield _patches(problem, problem.dx, problem.dy, (2, shape.rows), shape.lanes)
        name = "depthwise/nhwc/{}/w{}s{}".format(shape, *compiled)
        yield Candidate(name, partial(depthwise.backward_input, problem, shape))
    else:
        yield Refusal("depthwise", "needs one channel per group, a stride of 2 and a width of 3, 5 or 7")
    yield Candidate("phases", partial(_phases, problem))


def _phases(problem: ConvBackwardInput, plan: Planner) -> None:
    """Several phases interleave in `dx`, which only the channels-last kernels can write, so they share its copy."""
    with channels_adjacent(plan, problem, *(("dy", "dx") if max(problem.window.stride) > 1 else ())) as staged:
        for phase in staged.phases():
            plan.run(phase)


def _runs(problem: ConvBackwardWeight, shape: Shape, variant: Variant) -> Iterator[Candidate]:
    """For a filter that is wider than the general kernel's tile."""
    width, stride = depthwise.compiled_filter(problem.window) or (0, 0)
    if width > shape.rows:
        shape = shape._replace(rows=width)
        name = f"depthwise/nhwc/{shape}/w{width}s{stride}"
        yield Candidate(name, partial(depthwise.backward_weight, problem, shape, (variant.run, stride)))


def _backward_weight(problem: ConvBackwardWeight, variant: Variant) -> Proposals:
    dtype = accumulator_dtype(problem.x.dtype)
    tiles = gemm.gradient_tiles(problem, variant)
    dense = [Candidate(f"gemm/nhwc/{tile}", partial(gemm.backward_weight, problem, tile)) for tile in tiles]
    if winograd.fits_gradient(problem):
        tile = gemm.tile_for(variant, problem.x.shape[1], dtype)
        name = f"winograd/nhwc/{tile}/f{winograd.GRADIENT_SIZE}"
        fast = Candidate(name, partial(winograd.backward_weight, problem, tile))
        dense.insert(0 if winograd.gradient_pays(problem, tile) else len(dense), fast)
    if reason := depthwise.refuse(problem.dweight, problem.x, problem.dy, problem.window):
        return [*dense, Refusal("depthwise", reason)]
    shape = depthwise.gradient_tile(variant, dtype)
    narrow = Candidate(f"depthwise/nhwc/{shape}", partial(depthwise.backward_weight, problem, shape, (1, 1)))
    if problem.dweight.shape[1:3] == (1, 1):
        patches = _patches(problem, problem.x, problem.dy, (2, variant.run), shape.lanes)
        return [patches, *_runs(problem, shape, variant), narrow]
    many_groups = problem.dweight.shape[0] > 1 and problem.dweight.shape[2] < _NARROW_GROUP
    return [narrow, *dense] if many_groups else [*dense, narrow]
