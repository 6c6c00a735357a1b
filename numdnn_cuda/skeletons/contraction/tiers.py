"""Planning a product of two Matrix views on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES, Planner

from ...arguments import Divisor, Long
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...target import WIDEST
from ..blocking import ceil_div, round_up
from ..epilogue.geometry import Epilogue
from ..epilogue.quantized_geometry import Scaling
from .definition_geometry import Definition
from .geometry import PORTABLE_DEPTH, STAGE_BYTES, SUM_BYTES, WORD_BYTES, Grid, Matrix, Operand, Tile

# Makes the kernel for (left, right, the result's widest vector, formula).
KernelMaker = Callable[[Matrix, Matrix, int, Any], Kernel]
Ranking = Callable[[Sequence[Tile]], list[Tile]]

LONGEST_RUN = 8  # Results that a thread stores at once. Each needs registers for its channel's terms.

_PORTABLE_TILES = (Tile(128, 128, 256), Tile(64, 64, 256, 1, 2), Tile(128, 16, 128, 1, 4), Tile(16, 128, 128, 1, 4))
_SMALL = Tile(64, 64, 128, 3, 4)
_MMA_TILES = (
    Tile(128, 128, 128, 3, 2),
    _SMALL,
    Tile(128, 32, 128, 3, 3),
    Tile(32, 128, 128, 3, 3),
    Tile(128, 256, 256, 2),
)
_MMA_HALVES = (Tile(128, 64, 128, 3, 3), Tile(64, 128, 128, 3, 3))  # Too alike for both to be worth timing.
_SHORTEST_SPLIT, _LONGEST_SPLIT = 256, 1 << 16  # Of the depth. A longer sum would drift.
_FEWEST_SHARES, _MOST_SHARES = 4, 16  # Of a forward pass's depth. Fewer do not pay for the launch that adds them.
_ALONE = 1.12  # How much slower a block is whose start and end no other one hides.
_WORTH_A_LARGE_TILE = 1 << 29  # Multiply-adds.


class BiasPlace(NamedTuple):
    step: int = 0  # From one group's channels to the next's.
    by_row: bool = False


_SHARED = BiasPlace()


def refuse_mma(dtype: str, precision: str, channels: int, gpu: Gpu) -> str:
    """Why tensor cores cannot contract over `channels`, or nothing if they can."""
    if not gpu.target.has_mma:
        return "needs sm_80 or later"
    if dtype == "float32" and precision != "tf32":
        return 'needs float16, bfloat16, or float32 with precision="tf32"'
    run = WIDEST // ITEMSIZES[dtype]
    return f"needs the channels of a group in multiples of {run}" if channels % run else ""


def ranked(groups: int, rows: int, columns: int, depth: int, gpu: Gpu, tiles: Sequence[Tile]) -> list[Tile]:
    """By the busiest multiprocessor's products, padding included, and its loads. An unsplit `depth` is 0."""
    splits = max(min(depth // _SHORTEST_SPLIT, depth * (rows + columns) // max(SUM_BYTES * rows * columns, 1)), 1)

    def cost(tile: Tile) -> float:
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        area, edge = tile.rows * tile.columns, tile.rows + tile.columns
        alone = _ALONE if tile.resident == 1 < tile.stages else 1
        if depth:  # Splits fill the GPU if there are enough of them, and each load has more to work out.
            return max(blocks, gpu.multiprocessors / splits) * (area + 64 * edge) * alone
        return ceil_div(blocks, gpu.multiprocessors) * (area + 24 * edge) * alone

    return sorted(tiles, key=cost)


def portable_tiles(rank: Ranking, gpu: Gpu) -> list[Tile]:
    return rank([tile for tile in _PORTABLE_TILES if _portable_bytes(tile) <= gpu.target.shared_bytes])[:2]


def mma_tiles(rank: Ranking, gpu: Gpu) -> list[Tile]:
    tiles, halves = ([_fitted(tile, gpu) for tile in some] for some in (_MMA_TILES, _MMA_HALVES))
    return rank([*rank(tiles)[:2], rank(halves)[0]])


def _fitted(tile: Tile, gpu: Gpu) -> Tile:
    """A further block on a multiprocessor is worth more than a third stage."""

    def with_stages(stages: int) -> Tile:
        nbytes = max(stages * (tile.rows + tile.columns) * STAGE_BYTES, tile.shelf.result_bytes)
        return tile._replace(stages=stages, resident=min(tile.resident, gpu.target.shared_bytes // nbytes))

    return max(with_stages(tile.stages), with_stages(2), key=lambda fitted: fitted.resident)


def gathering_tiles(rank: Ranking, left: Matrix, right: Matrix, gpu: Gpu) -> list[Tile]:
    """For operands that are `grained`. Single halves pass through registers, which leaves room for one small tile."""
    if held := sum(matrix.grain < WORD_BYTES for matrix in (left, right)):
        return [_SMALL._replace(stages=2, resident=_SMALL.resident - held)]
    is_large = left.rows.length * right.rows.length * left.columns.length >= _WORTH_A_LARGE_TILE
    return list(dict.fromkeys([*mma_tiles(rank, gpu)[:is_large], _fitted(_SMALL, gpu)]))


def _portable_bytes(tile: Tile) -> int:
    return tile.result_bytes + PORTABLE_DEPTH * (tile.rows + tile.columns + 8) * SUM_BYTES


def portable_kernel(tile: Tile, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    return Kernel(
        "contraction.portable.contract", (left.data.dtype, tile, formula), tile.threads, 1, _portable_bytes(tile)
    )


def mma_kernel(tile: Tile, bundled: bool, gpu: Gpu, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    dtype, itemsize = left.data.dtype, left.data.itemsize
    operands = _operand(left, tile.rows), _operand(right, tile.columns)
    stage = itemsize * sum(operand.size for operand in operands)
    tile = tile._replace(stages=min(tile.stages, gpu.target.shared_bytes // stage))
    shared = max(stage * tile.stages, tile.shelf.result_bytes)
    options = dtype, tile, operands, lanes, formula, bundled
    return Kernel("contraction.mma.contract", options, tile.threads, tile.resident, shared)


def _operand(matrix: Matrix, rows: int) -> Operand:
    along_rows = matrix.along_rows if matrix.grain else _runs_along_rows(matrix)
    return Operand(rows, matrix.data.itemsize, along_rows, matrix.grain or WIDEST, matrix.access())


def _runs_along_rows(matrix: Matrix) -> bool:
    """Whether the first digit that moves in the rows is the adjacent one."""
    return matrix.rows.length > 1 and matrix.rows.digits()[0][1] == 1


def lanes_for(*results: Matrix) -> int:
    """Of a thread's stores: a full vector, a pair or a single element. Each choice is another kernel to compile."""
    full, most = min(WIDEST // results[0].data.itemsize, LONGEST_RUN), min(result.lanes() for result in results)
    return next(lanes for lanes in (full, min(results[0].data.itemsize, 2), 1) if lanes <= most)


def span_of(left: Matrix, right: Matrix, tiles: int, room: int) -> int:
    """The depth of a split, so that the blocks fill one, two or three waves. Each wave has a cost of its own.

    The splits' sums take at most half the memory that the operands would as matrices.
    """
    depth, rows, columns, data = left.columns.length, left.rows.length, right.rows.length, left.data
    most = depth * (rows + columns) * data.itemsize // (2 * rows * columns * SUM_BYTES)

    def span_for(waves: int) -> int:
        splits = max(min(waves * room // tiles, most), 1)
        span = min(max(ceil_div(depth, splits), _SHORTEST_SPLIT), _LONGEST_SPLIT)
        return round_up(span, STAGE_BYTES)

    def cost(span: int) -> int:
        return ceil_div(tiles * ceil_div(depth, span), room) * (span + 2 * _SHORTEST_SPLIT)

    return min(map(span_for, (1, 2, 3)), key=cost)


def shared_span(left: Matrix, right: Matrix, tiles: int, gpu: Gpu) -> int:
    """The depth of a split in a forward pass on tensor cores. It is all of it, unless most of the GPU would idle."""
    depth, is_held = left.columns.length, any(0 < matrix.grain < WORD_BYTES for matrix in (left, right))
    count = min(2 * gpu.multiprocessors // tiles, depth * (1 + is_held) // _SHORTEST_SPLIT, _MOST_SHARES)
    span = ceil_div(depth, count) if count >= _FEWEST_SHARES else depth
    return min(round_up(span, STAGE_BYTES), depth)


def contract(
    plan: Planner,
    kernel: Kernel,
    tile: Tile,
    product: tuple[Matrix, Matrix, Matrix],
    groups: Sequence[int],
    span: int,
    epilogue: Epilogue | Scaling,
    bias: BiasPlace = _SHARED,
    definition: Definition | tuple[()] = (),
) -> None:
    """Launch a tier's kernel. `groups` are up to three counts, fastest first, and `span` is the depth of a split."""
    left, right = (matrix.straightened() for matrix in product[:2])
    result, digits = product[2], tuple(map(Divisor.of, (*groups, 1, 1, 1)[:3]))
    counts = ceil_div(right.rows.length, tile.columns), ceil_div(left.rows.length, tile.rows)
    grid = Grid._make((*map(Divisor.of, counts), digits, span, Long(result.data.size), *bias, definition))
    blocks = math.prod((*counts, *groups)) * ceil_div(left.columns.length, span)
    launch(plan, kernel, blocks, left, right, result, grid, epilogue)
