"""The contraction on plain multiply-adds: any GPU, shape and strides.

A block stages both operands in shared memory, one element at a time, while it multiplies the step
before. A thread keeps a grid of 4 × 4 squares of the tile. Multiply-adds bound the speed.
Every few steps it moves its sums into the result in shared memory, so that none grows long enough to drift.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import Pointer, Registers, load, registers, store, unroll, vector, zeros
from ..epilogue.geometry import Epilogue
from ..epilogue.quantized_geometry import Requantization, sum_dtype
from .geometry import PORTABLE_DEPTH as DEPTH
from .geometry import RESULT_PADDING, SUM_BYTES, Access, Grid, Matrix, Tile
from .kernels import Group, Job, Rows, job_of, place_of, row_keeper, tile_writer

SQUARE = 4
LONGEST_SUM = 8 * DEPTH


def _stager(wide: str, rows: int, threads: int) -> tuple[Any, ...]:
    """Functions that bring an operand's `rows` to shared memory, as `DEPTH` padded lines."""
    One, sharing, pitch = vector(wide), threads // DEPTH, rows + SQUARE
    count = rows // sharing
    keeper = row_keeper(count, Access())

    @cuda.jit(device=True)
    def mine(matrix: Matrix) -> tuple[int, int]:
        """A thread's first row and its depth. Neighbouring threads take what is adjacent in memory."""
        thread = cuda.threadIdx.x
        return (thread % sharing, thread // sharing) if matrix.along_rows else (thread // DEPTH, thread % DEPTH)

    @cuda.jit(device=True)
    def begin(kept: Rows, matrix: Matrix, first: int) -> None:
        keeper.remember(kept, matrix, first + mine(matrix)[0], sharing)

    @cuda.jit(device=True)
    def fetch(held: Registers, kept: Rows, matrix: Matrix, group: Group, depth: int, end: int) -> None:
        place = place_of(matrix.columns, depth + mine(matrix)[1], end)
        for k in unroll(count):
            address, inside = keeper.element(kept, matrix, group, k, place)
            held[k] = load(One, address, inside)

    @cuda.jit(device=True)
    def stage(lines: Pointer, held: Registers, matrix: Matrix) -> None:
        row, depth = mine(matrix)
        for k in unroll(count):
            store(lines + depth * pitch + row + k * sharing, held[k])

    return keeper, registers(One, count), begin, fetch, stage, pitch


def contract(dtype: str, tile: Tile, formula: str | Requantization) -> Callable[..., None]:
    wide = sum_dtype(dtype)
    across = max(min(tile.columns // SQUARE, 16), tile.threads * SQUARE // tile.rows)  # Threads side by side.
    down = tile.threads // across
    tall, broad = tile.rows // (down * SQUARE), tile.columns // (across * SQUARE)  # A thread's squares.
    Line, pitch = vector(wide, SQUARE), tile.columns + RESULT_PADDING
    Totals, write = registers(Line, tall, SQUARE, broad), tile_writer(dtype, tile, 1, formula)
    result_size = tile.result_bytes // SUM_BYTES
    lefts, Left, begin_left, fetch_left, stage_left, left_pitch = _stager(wide, tile.rows, tile.threads)
    rights, Right, begin_right, fetch_right, stage_right, right_pitch = _stager(wide, tile.columns, tile.threads)

    @cuda.jit(device=True)
    def multiply(totals: Registers, left: Pointer, right: Pointer) -> None:
        for k in unroll(DEPTH):
            for i in unroll(tall):
                rows = load(Line, left + k * left_pitch + i * down * SQUARE)
                for j in unroll(broad):
                    columns = load(Line, right + k * right_pitch + j * across * SQUARE)
                    for lane in unroll(SQUARE):
                        totals[i, lane, j] += rows[lane] * columns

    @cuda.jit(device=True)
    def settle(totals: Registers, corner: Pointer, is_first: bool) -> None:
        for i in unroll(tall):
            for lane in unroll(SQUARE):
                for j in unroll(broad):
                    place = corner + (i * down * SQUARE + lane) * pitch + j * across * SQUARE
                    store(place, totals[i, lane, j] if is_first else totals[i, lane, j] + load(Line, place))
                    totals[i, lane, j] = zeros(Line)

    @cuda.jit
    def kernel(left: Matrix, right: Matrix, result: Matrix, grid: Grid, epilogue: Epilogue) -> None:
        job: Job = job_of(grid, tile.rows, tile.columns, left.columns.length)
        left_rows = Rows(zeros(lefts.Offsets), zeros(lefts.Positions))
        right_rows = Rows(zeros(rights.Offsets), zeros(rights.Positions))
        totals, left_held, right_held = zeros(Totals), zeros(Left), zeros(Right)
        shared = cuda.shared.array(0, wide)
        left_lines = shared + result_size
        right_lines = left_lines + DEPTH * left_pitch
        row, column = cuda.threadIdx.x // across * SQUARE, cuda.threadIdx.x % across * SQUARE

        begin_left(left_rows, left, job.row)
        begin_right(right_rows, right, job.column)
        for depth in range(job.start, job.end + DEPTH, DEPTH):
            fetch_left(left_held, left_rows, left, job.group, depth, job.end)
            fetch_right(right_held, right_rows, right, job.group, depth, job.end)
            if depth > job.start:
                multiply(totals, left_lines + row, right_lines + column)
                if (depth - job.start) % LONGEST_SUM == 0 or depth >= job.end:
                    settle(totals, shared + row * pitch + column, depth - job.start <= LONGEST_SUM)
            cuda.syncthreads()
            stage_left(left_lines, left_held, left)
            stage_right(right_lines, right_held, right)
            cuda.syncthreads()
        write(result, job, grid, epilogue)

    return kernel
