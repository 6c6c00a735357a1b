"""Planning a product of two Matrix views on the portable and `mma.sync` tiers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES, Planner

from ...arguments import Divisor, Long
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ..epilogue.geometry import Epilogue
from ..epilogue.quantized_geometry import Scaling
from ..sweep.geometry import ceil_div
from ..vectors import WIDEST
from .definition_geometry import Definition
from .geometry import PORTABLE_DEPTH, STAGE_BYTES, SUM_BYTES, Grid, Matrix, Operand, Tile

# Makes the kernel for (left, right, the result's widest vector, formula).
KernelMaker = Callable[[Matrix, Matrix, int, Any], Kernel]
Ranking = Callable[[Sequence[Tile]], list[Tile]]

LONGEST_RUN = 8  # Results that a thread stores at once. Each needs registers for its channel's terms.

_PORTABLE_TILES = (Tile(128, 128, 256), Tile(64, 64, 256, 1, 2), Tile(128, 16, 128, 1, 4), Tile(16, 128, 128, 1, 4))
_MMA_TILES = (Tile(128, 128, 128, 3, 2), Tile(64, 64, 128, 3, 4), Tile(128, 32, 128, 3, 3))
_MMA_HALVES = (Tile(128, 64, 128, 3, 3), Tile(64, 128, 128, 3, 3))  # Too alike for both to be worth timing.
_SHORTEST_SPLIT, _LONGEST_SPLIT = 256, 1 << 16  # Of the depth. A longer sum would drift.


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


def ranked(groups: int, rows: int, columns: int, is_split: bool, gpu: Gpu, tiles: Sequence[Tile]) -> list[Tile]:
    """By the busiest multiprocessor's products, padding included, and its loads."""

    def cost(tile: Tile) -> float:
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if is_split:  # Splits fill the GPU, and each load has more to work out.
            return blocks * (tile.rows * tile.columns + 64 * (tile.rows + tile.columns))
        return ceil_div(blocks, gpu.multiprocessors) * (tile.rows * tile.columns + 24 * (tile.rows + tile.columns))

    return sorted(tiles, key=cost)


def portable_tiles(rank: Ranking, gpu: Gpu) -> list[Tile]:
    return rank([tile for tile in _PORTABLE_TILES if _portable_bytes(tile) <= gpu.target.shared_bytes])[:2]


def mma_tiles(rank: Ranking) -> list[Tile]:
    return rank([*rank(_MMA_TILES)[:2], rank(_MMA_HALVES)[0]])


def _portable_bytes(tile: Tile) -> int:
    return tile.result_bytes + PORTABLE_DEPTH * (tile.rows + tile.columns + 8) * SUM_BYTES


def portable_kernel(tile: Tile, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    return Kernel(
        "contraction.portable.contract", (left.data.dtype, tile, formula), tile.threads, 1, _portable_bytes(tile)
    )


def mma_kernel(tile: Tile, bundled: bool, gpu: Gpu, left: Matrix, right: Matrix, lanes: int, formula: Any) -> Kernel:
    dtype, itemsize = left.data.dtype, left.data.itemsize
    operands = tuple(
        Operand(rows, itemsize, _runs_along_rows(matrix), any(matrix.rows.moves), bool(matrix.columns.straightened()))
        for rows, matrix in ((tile.rows, left), (tile.columns, right))
    )
    stage = itemsize * sum(operand.size for operand in operands)
    tile = tile._replace(stages=min(tile.stages, gpu.target.shared_bytes // stage))
    shared = max(stage * tile.stages, tile.result_bytes)
    return Kernel(
        "contraction.mma.contract",
        (dtype, tile, operands, lanes, formula, bundled),
        tile.threads,
        tile.resident,
        shared,
    )


def _runs_along_rows(matrix: Matrix) -> bool:
    """Whether the first digit that moves in the rows is the adjacent one."""
    sizes = [*(radix.value for radix in matrix.rows.radices), 2]
    return matrix.rows.length > 1 and next(s for n, s in zip(sizes, matrix.rows.strides, strict=True) if n > 1) == 1


def span_of(left: Matrix, right: Matrix, tiles: int, room: int) -> int:
    """The depth of a split, so that the blocks fill one, two or three waves. Each wave has a cost of its own.

    The splits' sums take at most half the memory that the operands would as matrices.
    """
    depth, rows, columns, data = left.columns.length, left.rows.length, right.rows.length, left.data
    most = depth * (rows + columns) * data.itemsize // (2 * rows * columns * SUM_BYTES)

    def span_for(waves: int) -> int:
        splits = max(min(waves * room // tiles, most), 1)
        span = min(max(ceil_div(depth, splits), _SHORTEST_SPLIT), _LONGEST_SPLIT)
        return span + -span % STAGE_BYTES

    def cost(span: int) -> int:
        return ceil_div(tiles * ceil_div(depth, span), room) * (span + 2 * _SHORTEST_SPLIT)

    return min(map(span_for, (1, 2, 3)), key=cost)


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
    left, right = (matrix._replace(columns=matrix.columns.straightened() or matrix.columns) for matrix in product[:2])
    result, digits = product[2], tuple(map(Divisor.of, (*groups, 1, 1, 1)[:3]))
    counts = ceil_div(right.rows.length, tile.columns), ceil_div(left.rows.length, tile.rows)
    grid = Grid._make((*map(Divisor.of, counts), digits, span, Long(result.data.size), *bias, definition))
    blocks = math.prod((*counts, *groups)) * ceil_div(left.columns.length, span)
    launch(plan, kernel, blocks, left, right, result, grid, epilogue)
