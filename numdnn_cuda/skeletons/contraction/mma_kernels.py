"""The contraction on `mma.sync` tensor cores (from sm_80), in float16, bfloat16, TF32 or 8-bit integers.

Threads copy 16-byte runs of both operands to shared memory asynchronously, several stages ahead.
Each warp keeps a rectangle of 16 × 16 accumulators. The tensor cores bound a deep product, and
memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import WARP, Pointer, Registers, Vector, join, load, recast, registers, store, unroll, vector, zeros
from ...language.memory import await_copies, commit_copies, copy_async
from ...language.tensor_cores import FRAGMENT, load_fragment, load_fragment_transposed, multiply_add, to_tf32
from ..epilogue.geometry import Epilogue
from ..epilogue.quantized_geometry import Requantization, sum_dtype
from .fragments import BLOCK
from .geometry import RESULT_PADDING, STAGE_BYTES, Grid, Matrix, Operand, Tile
from .kernels import Group, RowKeeper, Rows, job_of, place_of, row_keeper, straight_place_of, tile_writer

STEPS = STAGE_BYTES // 32  # Fragments in a stage's depth.
RUNS = STAGE_BYTES // 16  # In a line of shared memory.


class _Loader(NamedTuple):
    keeper: RowKeeper
    begin: Callable[..., None]
    copy: Callable[..., None]
    fragment: Callable[[Pointer, int, int], Vector]


def _loader(operand: Operand, threads: int, is_right: bool) -> _Loader:
    """Neighbouring threads copy the runs of one line, so that a warp asks for few cache lines at a time."""
    run, depth, Word = 16 // operand.itemsize, operand.depth, vector("int32")
    along_rows, is_tf32 = operand.along_rows, operand.itemsize == 4
    sharing = min(RUNS, operand.rows // run) if along_rows else RUNS
    apart = threads // sharing  # A thread's lines.
    depths, count = (depth // apart, operand.size // depth**2) if along_rows else (1, operand.rows // apart)
    keeper, row_step = row_keeper(count, operand.windowed), depth if along_rows else apart
    locate = straight_place_of if operand.straight else place_of
    skew = 2 if along_rows and is_tf32 else 1  # A warp reads two runs from each of four lines there.

    @cuda.jit(device=True)
    def at(stage: Pointer, row: int, k: int) -> Pointer:
        """The runs of a line are shuffled, so that those that a warp reads together lie in different banks."""
        line, element = (row // depth * depth + k, row % depth) if along_rows else (row, k)
        return stage + line * depth + (element ^ line * skew % RUNS * run)

    @cuda.jit(device=True)
    def mine() -> tuple[int, int]:
        """A thread's first row and depth."""
        line, element = cuda.threadIdx.x // sharing, cuda.threadIdx.x % sharing * run
        return (element, line) if along_rows else (line, element)

    @cuda.jit(device=True)
    def begin(rows: Rows, matrix: Matrix, group: Group, first: int) -> None:
        keeper.remember(rows, matrix, group, first + mine()[0], row_step)

    @cuda.jit(device=True)
    def copy(stage: Pointer, rows: Rows, matrix: Matrix, start: int, end: int) -> None:
        row, k = mine()
        for deeper in unroll(depths):
            place = locate(matrix.columns, start + k + deeper * apart, end)
            for index in unroll(count):
                source, inside = keeper.element(rows, matrix, index, place)
                copy_async(at(stage, row, k) + (index * row_step + deeper * apart) * depth, source, inside)

    @cuda.jit(device=True)
    def fragment(stage: Pointer, row: int, step: int) -> Vector:
        """Of four quarters. A right one is read with the middle two swapped, as `mma.sync` pairs its registers."""
        lane, k = cuda.threadIdx.x % WARP, step * 2 * run
        if along_rows and is_tf32:  # ldmatrix transposes only 16-bit elements.
            near, far = (
                recast("int32", at(stage, row + lane // 4, k + lane % 4)),
                recast("int32", at(stage, row + 8 + lane // 4, k + lane % 4)),
            )
            words = join(load(Word, near), load(Word, far), load(Word, near + 4 * depth), load(Word, far + 4 * depth))
        else:
            lower, deeper = (lane // 16, lane // 8 % 2) if is_right else (lane // 8 % 2, lane // 16)
            if along_rows:
                words = load_fragment_transposed(at(stage, row + lower * 8, k + deeper * run + lane % 8))
            else:
                words = load_fragment(at(stage, row + lower * 8 + lane % 8, k + deeper * run))
            if is_right:
                words = join(words[0], words[2], words[1], words[3])
        return to_tf32(words) if is_tf32 else words

    return _Loader(keeper, begin, copy, fragment)


def contract(
    dtype: str, tile: Tile, operands: tuple[Operand, Operand], lanes: int, formula: str | Requantization, bundled: bool
) -> Any:
    """The result is stored `lanes` columns at a time."""
    blocks = tile.rows * tile.columns * WARP // (tile.threads * BLOCK**2)  # A warp's accumulators.
    broad = 4 if blocks == 16 else 2
    tall, across, wide = blocks // broad, tile.columns // (broad * BLOCK), sum_dtype(dtype)
    Totals, Fragments = registers(vector(wide, 8), tall, broad), registers(FRAGMENT, broad)
    lefts, rights = _loader(operands[0], tile.threads, False), _loader(operands[1], tile.threads, True)
    left_size, stage_size = operands[0].size, operands[0].size + operands[1].size
    depth, pitch, ahead = operands[0].depth, tile.columns + RESULT_PADDING, tile.stages - 1
    await_stage, await_all = await_copies(ahead - 1), await_copies(0)
    write = tile_writer(dtype, tile, lanes, formula, bundled)

    @cuda.jit(device=True)
    def multiply(totals: Registers, stage: Pointer, row: int, column: int, step: int) -> None:
        columns = zeros(Fragments)
        for j in unroll(broad):
            columns[j] = rights.fragment(stage + left_size, column + j * BLOCK, step)
        for i in unroll(tall):
            rows = lefts.fragment(stage, row + i * BLOCK, step)
            for j in unroll(broad):
                totals[i, j] = multiply_add(dtype, totals[i, j], rows, columns[j])

    @cuda.jit
    def kernel(left: Matrix, right: Matrix, result: Matrix, grid: Grid, epilogue: Epilogue) -> None:
        job, totals = job_of(grid, tile.rows, tile.columns, left.columns.length), zeros(Totals)
        left_rows = Rows(zeros(lefts.keeper.Offsets), zeros(lefts.keeper.Positions))
        right_rows = Rows(zeros(rights.keeper.Offsets), zeros(rights.keeper.Positions))
        warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
        row, column = warp // across * tall * BLOCK, warp % across * broad * BLOCK

        lefts.begin(left_rows, left, job.group, job.row)
        rights.begin(right_rows, right, job.group, job.column)
        shared = cuda.shared.array(0, dtype)
        for first in range(ahead):
            if job.start + first * depth < job.end:
                stage, start = shared + first * stage_size, job.start + first * depth
                lefts.copy(stage, left_rows, left, start, job.end)
                rights.copy(stage + left_size, right_rows, right, start, job.end)
            commit_copies()

        # The body has no branch, so that the next addresses are worked out between the products.
        full, empty = 0, ahead * stage_size
        for start in range(job.start + ahead * depth, job.end + ahead * depth, depth):
            await_stage()
            cuda.syncthreads()
            for step in unroll(STEPS):
                multiply(totals, shared + full, row, column, step)
                if step == 0:
                    lefts.copy(shared + empty, left_rows, left, start, job.end)
                if step == 1:
                    rights.copy(shared + empty + left_size, right_rows, right, start, job.end)
            commit_copies()
            full, empty = full + stage_size if full < ahead * stage_size else 0, full
        await_all()
        cuda.syncthreads()

        corner = cuda.shared.array(0, wide) + (row + lane // 4) * pitch + column + lane % 4 * 2
        for i in unroll(tall):
            for j in unroll(broad):
                for pair in unroll(4):
                    place = corner + (i * BLOCK + pair % 2 * 8) * pitch + j * BLOCK + pair // 2 * 8
                    store(place, join(totals[i, j][2 * pair], totals[i, j][2 * pair + 1]))
        write(result, job, grid, epilogue)

    return kernel
