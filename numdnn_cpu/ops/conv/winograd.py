"""3×3 convolution by Winograd's F(2, 3) and F(4, 3), which need 2.25 and 4 times fewer products."""

from __future__ import annotations

import math

from numdnn.backend import ITEMSIZES, Planner, Tensor, Tensors, accumulator_dtype, expr
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Reduce, Transform

from ...encoding import CACHE_LINE
from ...launch import Absent, Private, Work, launch, threads_of, variant_of
from ...skeletons.blocking import ceil_div, channels_adjacent, cut, cut_into, round_up
from ...skeletons.epilogue import epilogue, operands
from ...skeletons.reduction import split_weights
from ...skeletons.window import sliding
from ...variants import Shape
from .gemm import TAPS_THEN_INPUTS, filters_of, is_tiny
from .geometry import LONGEST_RUN, Winograd, WinogradFilters, WinogradGradient

SIZES, GRADIENT_SIZE = (4, 2), 4

_FILTER_INPUTS = 64  # In an item of the filters' transform.
_FEWEST_TILES = 4  # Each pass over the weights should serve so many, unless the weights stay in cache.
_TRANSFORM_CYCLES = 4  # For each vector of a transformed patch.
_FEW_PATCHES = 56  # The products of so many stay in the cache beside a slab of filters.
_LAZY_CYCLES = 6  # For each vector of a transformed filter.
_PASSES_TO_TRANSFORM = 3  # Weights that are not constant are packed, and then written to fresh memory.
_WEIGHT_BYTES_PER_CYCLE = 8  # From main memory, where a network's weights are.
_NARROW_SLOWDOWN = 2  # Of that, for a constant, on processors without AVX-512. A Zen 3 reads 3 to 4 bytes a cycle.

_GRADIENT_INPUTS, _GRADIENT_OUTPUTS = 64, 256  # Of an item. Each pays for transforming the other's patches.
_GRADIENT_ITEMS = 32  # Sought whatever the thread count, since a split changes the rounding.
_SPLIT_PATCHES = (128, 8192)  # Fewer would not pay for adding up the splits, and more would let a sum drift.
_SHORTEST_SUM = 256  # Pixels.
_GRADIENT_MARGIN = 1.25  # A smaller saving is within the estimate's error.


def refuse(conv: Conv | ConvBackwardWeight, weight: Tensor, y: Tensor) -> str:
    window = conv.window
    if conv.precision == "strict":
        return 'precision is "strict"'
    if window.size != (1, 3, 3) or window.stride[1:] != (1, 1) or window.dilation[1:] != (1, 1):
        return "needs a 3×3 filter with no stride or dilation"
    if weight.shape[0] > 1 or conv.x.shape[2] > 1 or y.shape[2] > 1 or window.before[0]:
        return "needs one group and two spatial axes"
    if max(*window.before, *window.after) > 2:
        return "an output of padding alone would get its neighbours' rounding errors"
    return ""


def _patches(y: Tensor, size: int) -> int:
    return y.shape[0] * ceil_div(y.shape[3], size) * ceil_div(y.shape[4], size)


def _is_lazy(conv: Conv, size: int) -> bool:
    """Whether each filter would be read so seldom that it is best transformed as it is needed."""
    return not conv.weight.constant and _patches(conv.y, size) <= _FEW_PATCHES


def cycles(conv: Conv, shape: Shape, size: int | None) -> float:
    """An estimate of the time on one core of F(size, 3), or with None of the direct product."""
    outputs, inputs = round_up(conv.weight.shape[1], shape.columns), conv.weight.shape[2]
    rows, products = (_patches(conv.y, size), (size + 2) ** 2) if size else (_patches(conv.y, 1), conv.window.taps)
    arithmetic = round_up(rows, shape.rows) * products * inputs * outputs / (2 * shape.lanes)
    transforms = rows * products * (ceil_div(inputs, shape.lanes) + outputs / shape.lanes) * _TRANSFORM_CYCLES
    weights = products * inputs * outputs * max(conv.x.itemsize, 4) / _WEIGHT_BYTES_PER_CYCLE
    if size and _is_lazy(conv, size):
        return arithmetic + transforms + products * inputs * outputs / shape.lanes * _LAZY_CYCLES
    packing = 0 if conv.weight.constant else weights * (_PASSES_TO_TRANSFORM if size else 1)
    if conv.weight.constant and shape.lanes * max(conv.x.itemsize, 4) < CACHE_LINE:
        weights *= _NARROW_SLOWDOWN
    return max(arithmetic, weights) + (transforms if size else 0) + packing


def _in_runs(plan: Planner, weight: Tensor) -> Tensor:
    """With its inputs or its outputs contiguous."""
    if 1 in weight.strides[1:3]:
        return weight
    copy = plan.scratch(weight.shape, weight.dtype, TAPS_THEN_INPUTS)
    plan.run(Transform(x=weight, y=copy))
    return copy


def _transformed_weights(plan: Planner, weight: Tensor, shape: Shape, size: int) -> Tensor:
    (_, outputs, inputs), dtype = weight.shape[:3], accumulator_dtype(weight.dtype)

    def fill(target: Tensor) -> None:
        source = _in_runs(plan, weight)
        g = WinogradFilters(filters_of(source), cut(inputs, _FILTER_INPUTS, shape.lanes), outputs)
        work = Work(target.shape[0] * g.inputs.blocks, source.nbytes + target.nbytes)
        launch(plan, "conv.winograd_filter.panels", (shape, dtype, size), work, g, [source, target])

    plane = inputs * shape.columns + shape.lanes
    packed = plan.scratch((ceil_div(outputs, shape.columns), (size + 2) ** 2, plane), dtype)
    return plan.pack(weight, "cpu winograd", packed, fill)


def _filter_sizes(plan: Planner, weight: Tensor) -> Tensor:
    """For the guard: each filter's sum of magnitudes, and then of squares."""
    outputs, source, term = weight.shape[1], weight, expr.operand(0, weight.dtype)
    for axis, (size, stride) in enumerate(zip(weight.shape, weight.strides, strict=True)):
        if stride < 0 and axis != 1:  # An input gradient's taps are mirrored, which would cost the sum a copy.
            source = source.slice(axis, size - 1, size, -1)

    def add_up(sizes: Tensor) -> None:
        results = Tensors(sizes.slice(0, row, 1) for row in range(2))
        plan.run(Reduce(inputs=Tensors([source]), results=results, expr=expr.together(abs(term), term * term)))

    sizes = plan.scratch((2, outputs, 1, 1, 1, 1), accumulator_dtype(weight.dtype))
    return plan.pack(weight, "cpu filter sizes", sizes, add_up)


def forward(problem: Conv, shape: Shape, size: int, plan: Planner) -> None:
    weight, dtype, threads = problem.weight, accumulator_dtype(problem.weight.dtype), threads_of(plan)
    (_, outputs, inputs), coefficients, is_lazy = weight.shape[:3], (size + 2) ** 2, _is_lazy(problem, size)
    panels, itemsize = ceil_div(outputs, shape.columns), ITEMSIZES[dtype]
    room = variant_of(plan).cache_bytes // 3 // (coefficients * itemsize)  # Elements for each coefficient.
    transformed: Tensor | Absent
    if is_lazy:
        transformed, weight = Absent(dtype), _in_runs(plan, weight)
        slabs, limit = cut(inputs, room // shape.columns, shape.lanes), _FEW_PATCHES
    else:
        transformed, slabs = _transformed_weights(plan, weight, shape, size), cut_into(inputs, 1, shape.lanes)
        limit = max(room // (slabs.block + shape.columns), _FEWEST_TILES * shape.rows)
    with channels_adjacent(plan, problem, "x", "residual", "y") as conv:
        patches = cut(_patches(conv.y, size), limit, 2)
        if patches.blocks >= threads or panels < threads:
            patches = cut_into(patches.size, round_up(patches.blocks, threads), 2)
        tiles = ceil_div(patches.block, shape.rows)
        g = Winograd(
            sliding(conv.x, conv.y, conv.window),
            epilogue(conv),
            filters_of(weight),
            inputs,
            outputs,
            patch_rows=ceil_div(conv.y.shape[3], size),
            patch_columns=ceil_div(conv.y.shape[4], size),
            patches=patches,
            panels=cut_into(panels, ceil_div(threads, patches.blocks)),  # Each such block transforms the inputs again.
            slabs=slabs,
            plane=patches.block * slabs.block + shape.lanes,  # The odd vector spreads the planes over the cache's sets.
            filter_plane=min(slabs.block, inputs) * shape.columns + shape.lanes,
            product_plane=tiles * shape.rows * shape.columns + shape.lanes,
            prefetch_step=shape.rows if is_lazy else ceil_div(shape.columns, tiles),
        )
        lists = [Private(count, "int64") for count in (patches.block, patches.block, tiles * shape.rows * size**2)]
        packed = Private((min(inputs, LONGEST_RUN) + shape.lanes) * shape.columns, dtype)
        planes = (slabs.blocks * g.plane, g.product_plane, g.filter_plane * is_lazy)
        scratch = [*lists, packed, *(Private(coefficients * plane, dtype) for plane in planes)]
        launch(
            plan,
            "conv.winograd.forward",
            (shape, dtype, size, conv.activation.formula),
            Work(patches.blocks * g.panels.blocks, conv.bytes_moved, conv.flops // size),
            g,
            [*operands(plan, conv, transformed), weight, _filter_sizes(plan, weight), *scratch],
        )


def fits_gradient(problem: ConvBackwardWeight) -> bool:
    """In a small image or a short sum, a tap may see little but zeros, and would get the others' rounding errors."""
    sides, pixels = (*problem.x.shape[3:], *problem.dy.shape[3:]), _patches(problem.dy, 1)
    return not refuse(problem, problem.dweight, problem.dy) and min(sides) >= max(SIZES) and pixels >= _SHORTEST_SUM


def gradient_pays(problem: ConvBackwardWeight, shape: Shape) -> bool:
    """Whether it takes fewer cycles than the direct product, with the transforms of both operands and the result."""
    (outputs, inputs), patches = problem.dweight.shape[1:3], _patches(problem.dy, GRADIENT_SIZE)
    vectors = outputs * round_up(inputs, shape.columns) / shape.lanes
    transformed = ceil_div(inputs, shape.lanes) * ceil_div(outputs, _GRADIENT_OUTPUTS)
    transformed += ceil_div(outputs, shape.lanes) * ceil_div(inputs, _GRADIENT_INPUTS)
    cycles = (GRADIENT_SIZE + 2) ** 2 * (patches * vectors / 2 + (patches * transformed + vectors) * _TRANSFORM_CYCLES)
    return not is_tiny(problem) and _GRADIENT_MARGIN * cycles < problem.flops / (4 * shape.lanes)


def backward_weight(problem: ConvBackwardWeight, shape: Shape, plan: Planner) -> None:
    size = GRADIENT_SIZE
    with channels_adjacent(plan, problem, "x", "dy") as conv:
        dtype, coefficients, patches = accumulator_dtype(conv.x.dtype), (size + 2) ** 2, _patches(conv.dy, size)
        inputs, chunk = cut(conv.x.shape[1], _GRADIENT_INPUTS, shape.columns), math.lcm(shape.rows, shape.lanes)
        outputs = cut(conv.dy.shape[1], _GRADIENT_OUTPUTS, chunk)
        fewest, most = _SPLIT_PATCHES
        per_split = min(max(patches * inputs.blocks * outputs.blocks // _GRADIENT_ITEMS, fewest), most)
        splits = cut(patches, per_split)
        patch_bytes = coefficients * (inputs.block + chunk) * max(conv.x.itemsize, 4)
        block = cut(splits.block, variant_of(plan).cache_bytes * 3 // 4 // patch_bytes).block
        g = WinogradGradient(
            sliding(conv.x, conv.dy, conv.window),
            ceil_div(conv.dy.shape[3], size),
            ceil_div(conv.dy.shape[4], size),
            inputs,
            outputs,
            splits,
            block,
            chunk,
            x_plane=block * inputs.block + shape.lanes,
            dy_plane=block * chunk + shape.lanes,
            product_plane=shape.rows * shape.columns + shape.lanes,
        )
        scratch = [Private(coefficients * plane, dtype) for plane in (g.x_plane, g.dy_plane, g.product_plane)]
        taps = conv.window.taps * (inputs.block + shape.rows)
        scratch += [Private(2 * inputs.block, dtype), Private(2 * outputs.block, dtype)]
        scratch += [Private(taps, "int64"), Private(taps * shape.columns, dtype)]
        work = Work(splits.blocks * inputs.blocks * outputs.blocks, conv.bytes_moved, conv.flops // size)
        with split_weights(plan, conv, TAPS_THEN_INPUTS, splits.blocks) as parts:
            launch(
                plan, "conv.winograd.backward_weight", (shape, dtype, size), work, g, [conv.dy, conv.x, parts, *scratch]
            )
