"""Dense and grouped convolution as channels-last matrix products."""

from __future__ import annotations

import math
from dataclasses import replace

from numdnn.backend import CHANNELS_LAST, ITEMSIZES, Planner, Tensor, Tensors, Window, accumulator_dtype, expr
from numdnn.backend.problems.conv import Conv, ConvBackwardWeight
from numdnn.backend.problems.elementwise import Reduce, Transform, Zero

from ...encoding import CACHE_LINE, ZERO_ELEMENTS
from ...launch import Absent, Private, Work, launch, threads_of, variant_of
from ...skeletons.blocking import ceil_div, channels_adjacent, cut, cut_into, round_up, tap_offsets
from ...skeletons.epilogue import ending, epilogue, operands
from ...skeletons.geometry import Cut
from ...skeletons.reduction import split_weights
from ...skeletons.window import sliding
from ...variants import Shape, Variant
from ..elementwise import copy
from .geometry import LONGEST_RUN, Filters, Gemm, Stream, WeightGradient
from .rows import C, with_long_rows

TAPS_THEN_INPUTS = (0, 1, 3, 4, 5, 2)  # The order in which weight gradients are summed.

_PIXEL_AXES = (0, 2, 3, 4)
_TINY_FLOPS = 1 << 20
_FEW_CHANNELS = 16  # With fewer, one tap is too short a loop, and too narrow a panel.
_WIDENING_OUTPUTS = 64  # Each panel would convert a half-precision input again, which takes as long as its products.
_TABLE_ENTRIES = 8192  # Of the offsets of one item.
_BLOCK_TILES = 40  # Beyond this, more reuse of a slab of weights gains nothing.
_FEWEST_TILES = 4  # With fewer, the next slab cannot be fetched in the time that one is in use.
_ITEMS_PER_THREAD = 16
_FEW_PANELS = 4  # For each thread.
_PIXELS_PER_THREAD = 64  # With fewer, a thread uses weights faster than memory supplies them.
# In pixels for each column of a tile, since wider panels read `x` fewer times and so need less of it in the cache.
_LONG_BLOCK, _FEW_PIXELS = 7, 32
_SHALLOW = 48  # Steps of a tile.

_PACKED_PIXELS = 128  # A packed panel of so many pixels stays in the level 1 cache.
_GRADIENT_OUTPUTS = 384  # Enough to pay for packing a panel.
_GRADIENT_ITEMS = 64  # Sought whatever the thread count, since a split changes the rounding.
_SPLIT_BLOCKS = (8, 256)  # Fewer would not pay for adding up the splits, and more would let a sum drift.


def tile_for(variant: Variant, columns: int, dtype: str) -> Shape:
    """The tile that takes the fewest cycles over a matrix of so many columns. Narrow ones need more loads."""
    shapes = [variant.shape(rows, vectors, dtype) for rows, vectors in variant.tiles]

    def cycles(shape: Shape) -> float:
        products = shape.rows * shape.vectors
        return round_up(columns, shape.columns) * (1 + (shape.rows + shape.vectors) / (2 * products))

    return min(shapes, key=cycles)


def prefetch_step(shape: Shape, tiles: int, itemsize: int) -> int:
    """The elements to fetch per step, so that the next weights arrive while `tiles` tiles use these."""
    return min(ceil_div(shape.columns, tiles), CACHE_LINE // itemsize)


def _summed_in(operand: Tensor) -> str:
    """An int32 operand holds pairs of 16-bit integers."""
    return "int32" if operand.dtype == "int32" else accumulator_dtype(operand.dtype)


def panels_like(plan: Planner, weight: Tensor, columns: int) -> Tensor:
    """Room for weights as `(group, panel, depth, height, width, input, column)`."""
    groups, outputs, inputs, *size = weight.shape
    return plan.scratch((groups, ceil_div(outputs, columns), *size, inputs, columns), _summed_in(weight))


def fill_panels(plan: Planner, weight: Tensor, panels: Tensor) -> None:
    columns, (group, output, channel, *taps) = panels.shape[-1], weight.strides
    whole, rest = divmod(weight.shape[1], columns)
    for first, count, width in ((0, whole, columns), (whole, 1, rest)):
        if count and width:
            target = panels.slice(1, first, count)
            strides = (group, output * columns, *taps, channel, output)
            copy(plan, weight.view((*target.shape[:-1], width), strides, first * columns * output), target)


def packed_panels(plan: Planner, weight: Tensor, columns: int) -> Tensor:
    room = panels_like(plan, weight, columns)
    return plan.pack(weight, "cpu panels", room, lambda target: fill_panels(plan, weight, target))


def _folds(groups: int, inputs: int, window: Window) -> bool:
    return groups == 1 and inputs < _FEW_CHANNELS and window.size[2] > 1 and window.dilation[2] == 1


def _with_folded_taps(plan: Planner, problem: C, groups: int, width: int) -> C:
    """Where there are few channels, the same problem with each row of the filter as one tap of more channels.

    The pixels under that row are adjacent in a channels-last copy of `x` that includes its padding.
    """
    x, window = problem.x, problem.window
    if not _folds(groups, x.shape[1], window):
        return problem
    channels, stride, before = x.shape[1], window.stride[2], window.before[2]
    padded = plan.scratch((*x.shape[:4], (width - 1) * stride + window.size[2]), x.dtype, CHANNELS_LAST)
    begin = min(max(before, 0), padded.shape[4])
    end = max(min(before + x.shape[4], padded.shape[4]), begin)
    for first, count in ((0, begin), (end, padded.shape[4] - end)):
        if count:
            plan.run(Zero(y=padded.slice(4, first, count)))
    if end > begin:
        source, target = x.slice(4, begin - before, end - begin), padded.slice(4, begin, end - begin)
        plan.run(Transform(x=source, y=target))
    shape = (x.shape[0], window.size[2] * channels, *x.shape[2:4], width)
    folded = padded.view(shape, (padded.strides[0], 1, *padded.strides[2:4], stride * channels))
    one_tap = Window(*((*axes[:2], default[2]) for axes, default in zip(window, Window(), strict=True)))
    return replace(problem, x=folded, window=one_tap)


def is_tiny(conv: Conv | ConvBackwardWeight) -> bool:
    """Whether another launch would cost more than a better algorithm saves."""
    return conv.flops <= _TINY_FLOPS


def forward(problem: Conv, shape: Shape, plan: Planner, skips: bool = False) -> None:
    """With `skips`, a launch before the product lists the input channels that each tile needs."""
    weight, dtype, threads = problem.weight, _summed_in(problem.x), threads_of(plan)
    if problem.x.dtype in ("float16", "bfloat16") and weight.shape[1] >= _WIDENING_OUTPUTS and not is_tiny(problem):
        problem = replace(problem, x=plan.copy(problem.x, CHANNELS_LAST, dtype))
    folded = problem if is_tiny(problem) else _with_folded_taps(plan, problem, weight.shape[0], problem.y.shape[4])
    with channels_adjacent(plan, folded, "x", "residual", "y") as conv:
        conv = with_long_rows(conv, _PIXEL_AXES)
        # Where each slab would be read only about once, packing it as it is needed spares a trip through memory.
        may_pack = not weight.constant and 1 in weight.strides[1:3] and folded is problem
        long_blocks = _long_blocks(conv, shape, threads) if may_pack else None
        g = _blocked(conv, shape, variant_of(plan).cache_bytes, threads, may_pack, long_blocks)
        if long_blocks or (may_pack and g.pixels.blocks <= threads) or (is_tiny(problem) and not weight.constant):
            g = g._replace(filters=filters_of(weight), row_step=weight.strides[2] * weight.itemsize // ITEMSIZES[dtype])
            packed = Private((g.slab_taps.block * g.slab_inputs.block + shape.lanes) * shape.columns, dtype)
            pointers = [*operands(plan, conv, Absent(dtype)), weight]
        else:
            panels = packed_panels(plan, weight, shape.columns)
            packed, pointers = Private(0, dtype), [*operands(plan, conv, panels), Absent(weight.dtype)]
        lists = _live_channels(plan, conv, shape, g) if skips else Absent("int32")
        table = Private((g.window.taps + 2) * g.pitch, "int64")
        launch(
            plan,
            "conv.gemm.forward",
            (shape, dtype, skips, *ending(conv)),
            Work(g.pixels.blocks * g.panels.blocks, conv.bytes_moved, conv.flops),
            g,
            [*pointers, lists, table, Private(g.pitch * shape.columns, dtype), packed],
        )


def _live_channels(plan: Planner, conv: Conv, shape: Shape, g: Gemm) -> Tensor:
    weight, dtype = conv.weight, accumulator_dtype(conv.x.dtype)

    def add_up(total: Tensor) -> None:
        sums = Tensors([total.reshape(*(1,) * weight.ndim)])
        plan.run(Reduce(inputs=Tensors([weight]), results=sums, expr=expr.operand(0, weight.dtype)))

    total = plan.pack(weight, "cpu total", plan.scratch((1, 1), dtype), add_up)
    lists = plan.scratch((g.pixels.blocks, g.pitch // shape.rows, g.slab_inputs.blocks, g.list_pitch), "int32")
    work = Work(g.pixels.blocks, conv.x.nbytes, conv.x.size * shape.lanes)
    launch(plan, "conv.gemm.list_channels", (shape, dtype), work, g, [conv.x, total, lists, Private(g.pitch, "int64")])
    return lists


def filters_of(weight: Tensor) -> Filters:
    group, output, channel = weight.strides[:3]
    return Filters(group, output, channel, tap_offsets(weight.shape[3:], weight.strides[3:]))


def _long_blocks(conv: Conv, shape: Shape, threads: int) -> Cut | None:
    """Blocks of pixels that each pay for packing the weights, if they are few and still share out evenly."""
    (groups, outputs), pixels = conv.weight.shape[:2], conv.y.size // conv.y.shape[1]
    longest = max(_BLOCK_TILES * shape.rows, _LONG_BLOCK * shape.columns)
    blocks = cut(pixels, min(longest, _TABLE_ENTRIES // conv.window.taps), shape.rows)
    items = blocks.blocks * groups * ceil_div(outputs, shape.columns)
    even = items % threads == 0 or 2 * items >= threads * _ITEMS_PER_THREAD
    return blocks if even and pixels <= _FEW_PIXELS * shape.columns else None


def _stream(x: Tensor, pixels: Cut, steps: int, weights_stay: bool) -> Stream:
    """For an item of so many steps. The processor does not foresee that a tile's rows lead on to the next tile's."""
    if not x.is_dense(CHANNELS_LAST) or pixels.blocks == 1:
        return Stream()
    block, itemsize = x.size * pixels.block // pixels.size, max(x.itemsize, 4)
    wanted, line = block * x.itemsize // itemsize, CACHE_LINE // itemsize
    period = max(steps * (line // 4) // max(wanted, 1), 1 if weights_stay else 2)
    return Stream(period, min(ceil_div(wanted * period, steps), line), block)


def _blocked(conv: Conv, shape: Shape, cache_bytes: int, threads: int, may_pack: bool, long_blocks: Cut | None) -> Gemm:
    (groups, outputs), taps = conv.weight.shape[:2], conv.window.taps
    inputs, pixels = conv.x.shape[1] // groups, conv.y.size // conv.y.shape[1]
    group_panels, itemsize = ceil_div(outputs, shape.columns), max(conv.x.itemsize, 4)
    limit = min(_BLOCK_TILES * shape.rows, _TABLE_ENTRIES // taps, cache_bytes // 2 // (inputs * conv.x.itemsize))
    slab_depth = ZERO_ELEMENTS if conv.x.dtype == "int32" else min(LONGEST_RUN, ZERO_ELEMENTS)  # Integers do not drift.
    block, slab_inputs = cut(pixels, limit, shape.rows), cut(inputs, slab_depth)
    # Threads keep to their own pixels, as in the layers around, unless reading all the weights would then bound them.
    panels_outermost, wanted = pixels < min(outputs, threads * _PIXELS_PER_THREAD), threads * _ITEMS_PER_THREAD
    weights_stay = conv.weight.size * itemsize <= cache_bytes // 2
    is_uneven = groups * group_panels % threads and groups * group_panels < _FEW_PANELS * threads
    if may_pack and pixels <= min(outputs, _BLOCK_TILES * shape.rows, _TABLE_ENTRIES // taps):
        block, panels_outermost = cut_into(pixels, 1), True  # Each slab is then packed only once.
    elif long_blocks:
        block, panels_outermost = long_blocks, False
    elif not panels_outermost:
        most = pixels // (shape.rows * _FEWEST_TILES) if weights_stay else threads
        blocks = round_up(max(block.blocks, min(wanted, most)), threads)
        # With a block each, threads cannot even out their shares, which then matters more than whole tiles do.
        block = cut_into(pixels, blocks, 1 if blocks == threads else shape.rows)
    elif is_uneven and pixels >= threads * _FEWEST_TILES * shape.rows:
        block = cut_into(pixels, round_up(block.blocks, threads), 2)  # Or a thread would idle for a whole panel.
    panels = cut_into(groups * group_panels, ceil_div(wanted, block.blocks) if threads > 1 else 1)
    tiles, is_far = max(block.block // shape.rows, 1), conv.x.nbytes > 2 * cache_bytes and not panels_outermost
    stream = _stream(conv.x, block, tiles * panels.block * taps * inputs, weights_stay) if is_far else Stream()
    return Gemm(
        sliding(conv.x, conv.y, conv.window),
        epilogue(conv),
        Filters(0, 0, 0, ()),
        inputs,
        outputs,
        group_panels,
        pixels=block,
        pitch=round_up(block.block, shape.rows),
        panels=panels,
        panels_outermost=panels_outermost,
        slab_taps=cut(taps, slab_depth // inputs),
        slab_inputs=slab_inputs,
        list_pitch=1 + round_up(slab_inputs.block, shape.lanes),
        prefetch_step=prefetch_step(shape, max(tiles - (stream.period and tiles // stream.period), 1), itemsize),
        row_step=0,
        fetches_y=taps * inputs <= (LONGEST_RUN if conv.y.nbytes > 2 * cache_bytes else _SHALLOW),
        stream=stream,
    )


def gradient_tiles(problem: ConvBackwardWeight, variant: Variant) -> list[Shape]:
    """The tile that suits a whole filter, and the one that suits a tap, whose panels are simpler to pack."""
    (groups, _, inputs, _, _, width), dtype = problem.dweight.shape, accumulator_dtype(problem.x.dtype)
    widths = inputs * problem.window.taps, inputs * width if _folds(groups, inputs, problem.window) else inputs
    return list(dict.fromkeys(tile_for(variant, columns, dtype) for columns in widths))


def backward_weight(problem: ConvBackwardWeight, shape: Shape, plan: Planner) -> None:
    groups, outputs = problem.dweight.shape[:2]
    problem = _with_folded_taps(plan, problem, groups, problem.dy.shape[4])
    with plan.dense(problem, dy=CHANNELS_LAST) as dense, channels_adjacent(plan, dense, "x") as conv:
        conv, dtype = with_long_rows(conv, _PIXEL_AXES), accumulator_dtype(conv.x.dtype)
        inputs, taps, pixels = conv.x.shape[1] // groups, conv.window.taps, conv.dy.size // conv.dy.shape[1]
        block = cut(pixels, min(_PACKED_PIXELS, _TABLE_ENTRIES // taps)).block
        output_blocks = cut(outputs, _GRADIENT_OUTPUTS, shape.rows)
        panel_bytes = output_blocks.block * shape.columns * max(conv.x.itemsize, 4)
        panels = cut(ceil_div(taps * inputs, shape.columns), variant_of(plan).cache_bytes // 4 // panel_bytes)
        per_split = groups * output_blocks.blocks * panels.blocks
        fewest, most = _SPLIT_BLOCKS
        splits = cut(pixels, min(max(pixels * per_split // _GRADIENT_ITEMS, fewest * block), most * block), block)
        wanted = ceil_div(threads_of(plan) * _ITEMS_PER_THREAD // 2, splits.blocks * groups * output_blocks.blocks)
        panels = cut_into(panels.size, max(panels.blocks, wanted))
        window, next_block = sliding(conv.x, conv.dy, conv.window), block * conv.x.size // pixels
        line = CACHE_LINE // conv.x.itemsize
        spare_tiles = output_blocks.block // shape.rows - ceil_div(output_blocks.block, line)  # The others fetch `dy`.
        streams = taps == 1 and conv.x.shape[4] == pixels and spare_tiles * line >= shape.columns
        g = WeightGradient(window, groups, inputs, output_blocks, panels, splits, block, next_block, streams, line)
        with split_weights(plan, conv, TAPS_THEN_INPUTS, splits.blocks) as parts:
            items = math.prod([splits.blocks, groups, output_blocks.blocks, panels.blocks])
            scratch = [Private(taps * block, "int64"), Private((block + 1) * shape.columns, dtype)]
            work = Work(items, conv.bytes_moved, conv.flops)
            launch(
                plan, "conv.gemm_gradient.backward_weight", (shape, dtype), work, g, [conv.dy, conv.x, parts, *scratch]
            )
