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
from ...language.memory import await_copies, commit_copies, copy_async, piece_copier
from ...language.tensor_cores import FRAGMENT, load_fragment, load_fragment_transposed, multiply_add, to_tf32
from ...target import WIDEST
from ..epilogue.geometry import Epilogue
from ..epilogue.quantized_geometry import Requantization, sum_dtype
from .fragments import BLOCK
from .geometry import RESULT_PADDING, STAGE_BYTES, WORD_BYTES, Grid, Matrix, Operand, Tile
from .kernels import Job, RowKeeper, Rows, job_of, placer, row_keeper, tile_writer

STEPS = STAGE_BYTES // 32  # Fragments in a stage's depth.
RUNS = STAGE_BYTES // WIDEST  # In a line of shared memory.


class _Source(NamedTuple):
    """An operand, and what a thread keeps of it."""

    matrix: Matrix
    rows: Rows
    held: Registers


class _Loader(NamedTuple):
    keeper: RowKeeper
    Held: Any
    begin: Callable[..., None]
    copy: Callable[..., None]
    land: Callable[..., None]
    fragment: Callable[[Pointer, int, int], Vector]


def _loader(operand: Operand, threads: int, is_right: bool) -> _Loader:
    """Neighbouring threads copy the runs of one line, so that a warp asks for few cache lines at a time.

    With a finer grain, each takes as many bytes in several pieces. Single halves are `held` until they land.
    """
    run, depth, Word, Half = WIDEST // operand.itemsize, operand.depth, vector("int32"), vector("bfloat16")
    along_rows, is_tf32, is_held = operand.along_rows, operand.itemsize == 4, operand.grain < WORD_BYTES
    sharing = min(RUNS, operand.rows // run) if along_rows else RUNS
    apart = threads // sharing  # A thread's lines.
    pieces, grain = WIDEST // operand.grain, operand.grain // operand.itemsize
    if along_rows:
        depths, count = depth // apart, operand.size // depth**2 * pieces
        depth_step, row_step = apart, sharing * grain
    else:
        depths, count = pieces, operand.rows // apart
        depth_step, row_step = sharing * grain, apart
    keeper = row_keeper(count, operand.access)
    locate = placer(operand.access.columns)
    start_copy = copy_async if pieces == 1 else piece_copier(operand.grain)
    skew = 2 if along_rows and is_tf32 else 1  # A warp reads two runs from each of four lines there.

    @cuda.jit(device=True)
    def at(stage: Pointer, row: int, k: int) -> Pointer:
        """The runs of a line are shuffled, so that those that a warp reads together lie in different banks."""
        line, element = (row // depth * depth + k, row % depth) if along_rows else (row, k)
        return stage + line * depth + (element ^ line * skew % RUNS * run)

    @cuda.jit(device=True)
    def mine() -> tuple[int, int]:
        """A thread's first row and depth."""
        line, element = cuda.threadIdx.x // sharing, cuda.threadIdx.x % sharing * grain
        return (element, line) if along_rows else (line, element)

    @cuda.jit(device=True)
    def target(stage: Pointer, index: int, deeper: int) -> Pointer:
        """A thread's lines are all shuffled alike."""
        row, k = mine()
        if along_rows:
            return at(stage, row + index % pieces * row_step, k) + (index // pieces * depth + deeper * apart) * depth
        return at(stage, row, k + deeper * depth_step) + index * apart * depth

    @cuda.jit(device=True)
    def begin(source: _Source, first: int) -> None:
        keeper.remember(source.rows, source.matrix, first + mine()[0], row_step)

    @cuda.jit(device=True)
    def copy(stage: Pointer, source: _Source, job: Job, start: int, part: int, parts: int) -> None:
        """One of so many equal `parts` of a thread's share."""
        matrix, rows, held = source
        for deeper in unroll(depths):
            place = locate(matrix.columns, start + mine()[1] + deeper * depth_step, job.end)
            for index in unroll(count):
                if (deeper * count + index) * parts // (depths * count) == part:
                    address, inside = keeper.element(rows, matrix, job.group, index, place)
                    if is_held:
                        held[deeper, index] = load(Half, recast("bfloat16", address), inside)
                    else:
                        start_copy(target(stage, index, deeper), address, inside)

    @cuda.jit(device=True)
    def land(stage: Pointer, held: Registers) -> None:
        if is_held:
            for deeper in unroll(depths):
                for index in unroll(count):
                    store(recast("bfloat16", target(stage, index, deeper)), held[deeper, index])

    @cuda.jit(device=True)
    def fragment(stage: Pointer, row: int, step: int) -> Vector:
        """Of four quarters. A right one is read with the middle two swapped, as `mma.sync` pairs its registers."""
        lane, k = cuda.threadIdx.x % WARP, step * 2 * run
        if along_rows and is_tf32:  # ldmatrix transposes only 16-bit elements.
            near = recast("int32", at(stage, row + lane // 4, k + lane % 4))
            far = recast("int32", at(stage, row + 8 + lane // 4, k + lane % 4))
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

    return _Loader(keeper, registers(Half, depths, count), begin, copy, land, fragment)


def contract(
    dtype: str, tile: Tile, operands: tuple[Operand, Operand], lanes: int, formula: str | Requantization, bundled: bool
) -> Any:
    """The result is stored `lanes` columns at a time.

    Where registers allow, a step's products `lag` behind the next step's fragments, and so bridge the barrier.
    """
    blocks = tile.rows * tile.columns * WARP // (tile.threads * BLOCK**2)  # A warp's accumulators.
    broad = 4 if blocks == 16 else 2
    tall, across, wide = blocks // broad, tile.columns // (broad * BLOCK), sum_dtype(dtype)
    Totals, Fragments = registers(vector(wide, 8), tall, broad), registers(FRAGMENT, 2, tall + broad)
    lefts, rights = _loader(operands[0], tile.threads, False), _loader(operands[1], tile.threads, True)
    left_size, stage_size = operands[0].size, operands[0].size + operands[1].size
    depth, pitch, ahead, shelf = operands[0].depth, tile.columns + RESULT_PADDING, tile.stages - 1, tile.shelf.rows
    gathers = min(operand.grain for operand in operands) < WIDEST
    has_room = tile.threads > 4 * WARP or all(operand.along_rows for operand in operands)
    is_light = all(operand.itemsize == 2 and operand.access.padded < 3 for operand in operands)
    lag = blocks == 16 and has_room and is_light and not gathers
    await_stage, await_all = await_copies(ahead - 1), await_copies(0)
    write, shelves = tile_writer(dtype, tile.shelf, lanes, formula, bundled), tile.rows // shelf

    @cuda.jit(device=True)
    def copy(stage: Pointer, left: _Source, right: _Source, job: Job, start: int, part: int, parts: int) -> None:
        lefts.copy(stage, left, job, start, part, parts)
        rights.copy(stage + left_size, right, job, start, part, parts)

    @cuda.jit(device=True)
    def read(fragments: Registers, stage: Pointer, row: int, column: int, step: int) -> None:
        for j in unroll(broad):
            fragments[step % 2, tall + j] = rights.fragment(stage + left_size, column + j * BLOCK, step)
        for i in unroll(tall):
            fragments[step % 2, i] = lefts.fragment(stage, row + i * BLOCK, step)

    @cuda.jit(device=True)
    def multiply(totals: Registers, fragments: Registers, step: int) -> None:
        for i in unroll(tall):
            for j in unroll(broad):
                totals[i, j] = multiply_add(dtype, totals[i, j], fragments[step % 2, i], fragments[step % 2, tall + j])

    @cuda.jit(device=True)
    def shelve(totals: Registers, row: int, column: int) -> None:
        lane = cuda.threadIdx.x % WARP
        corner = cuda.shared.array(0, wide) + (row + lane // 4) * pitch + column + lane % 4 * 2
        for i in unroll(tall):
            for j in unroll(broad):
                for pair in unroll(4):
                    place = corner + (i * BLOCK + pair % 2 * 8) * pitch + j * BLOCK + pair // 2 * 8
                    store(place, join(totals[i, j][2 * pair], totals[i, j][2 * pair + 1]))

    @cuda.jit
    def kernel(a: Matrix, b: Matrix, result: Matrix, grid: Grid, epilogue: Epilogue) -> None:
        job, totals = job_of(grid, tile.rows, tile.columns, a.columns.length), zeros(Totals)
        left = _Source(a, Rows(zeros(lefts.keeper.Offsets), zeros(lefts.keeper.Positions)), zeros(lefts.Held))
        right = _Source(b, Rows(zeros(rights.keeper.Offsets), zeros(rights.keeper.Positions)), zeros(rights.Held))
        warp, shared, fragments = cuda.threadIdx.x // WARP, cuda.shared.array(0, dtype), zeros(Fragments)
        row, column = warp // across * tall * BLOCK, warp % across * broad * BLOCK

        lefts.begin(left, job.row)
        rights.begin(right, job.column)
        for first in range(ahead):
            if job.start + first * depth < job.end:
                copy(shared + first * stage_size, left, right, job, job.start + first * depth, 0, 1)
            commit_copies()

        # With whole runs the body has no branch, so that the next addresses are worked out between the products.
        full, empty = 0, ahead * stage_size
        for start in range(job.start + ahead * depth, job.end + ahead * depth, depth):
            lefts.land(shared + full, left.held)
            rights.land(shared + full + left_size, right.held)
            await_stage()
            cuda.syncthreads()
            if gathers and start < job.end:
                copy(shared + empty, left, right, job, start, 0, 1)
            for step in unroll(STEPS):
                read(fragments, shared + full, row, column, step)
                if not lag:
                    multiply(totals, fragments, step)
                if step < ahead and not gathers:
                    copy(shared + empty, left, right, job, start, step, ahead)
                if lag:
                    multiply(totals, fragments, step + 1)
            commit_copies()
            full, empty = full + stage_size if full < ahead * stage_size else 0, full
        if lag:
            multiply(totals, fragments, STEPS - 1)
        await_all()

        for part in unroll(shelves):
            cuda.syncthreads()
            if shelves == 1 or row // shelf == part:
                shelve(totals, row % shelf, column)
            write(result, Job(job.row + part * shelf, job.column, job.group, job.split, 0, 0), grid, epilogue)

    return kernel
