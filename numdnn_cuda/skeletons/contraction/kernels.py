"""What the portable and `mma.sync` tiers share: finding elements, and writing a finished tile.

A block computes one tile of `result = left @ right.T`, for one group and one split of the depth.
The operands are gathered through their walks, so one kernel serves convolution and its gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int32, int64

from ...language import Pointer, Registers, Vector, load, registers, scalar, store, unroll, vector, within, zeros
from ...language.memory import advanced
from ..epilogue.geometry import Epilogue
from ..epilogue.kernels import Factors, hook
from ..epilogue.quantized_geometry import Requantization, Scaling, sum_dtype
from ..epilogue.quantized_kernels import Terms, requantizer, terms_reader
from .definition_geometry import Definition
from .definition_kernels import Output, mender, output_at
from .geometry import MAX_COORDINATE, RESULT_PADDING, Grid, Matrix, Tile, Walk

Group = tuple[int, int, int]  # Its digits.


class Place(NamedTuple):
    offset: int
    w: int
    h: int
    d: int


class Job(NamedTuple):
    """A block's tile and its range of the depth."""

    row: int
    column: int
    group: Group
    split: int
    start: int
    end: int


class Rows(NamedTuple):
    """The places of the rows that a thread loads, which stay the same at every depth."""

    offsets: Registers
    positions: Registers


class RowKeeper(NamedTuple):
    Offsets: Any
    Positions: Any
    remember: Callable[..., None]
    element: Callable[..., tuple[Pointer, bool]]


@cuda.jit(device=True)
def place_of(walk: Walk, index: int, end: int) -> Place:
    """An index from `end` on is given a position far outside the image."""
    rest, channel = divmod(index, walk.radices[0])
    rest, w = divmod(rest, walk.radices[1])
    rest, h = divmod(rest, walk.radices[2])
    image, d = divmod(rest, walk.radices[3])
    by_channel, by_w, by_h, by_d, by_image = walk.strides
    offset = advanced(advanced(walk.start, image, by_image), channel, by_channel)
    offset = advanced(advanced(advanced(offset, w, by_w), h, by_h), d, by_d)
    depth = walk.origin[2] + d * walk.moves[2] if index < end else -MAX_COORDINATE
    return Place(offset, walk.origin[0] + w * walk.moves[0], walk.origin[1] + h * walk.moves[1], depth)


@cuda.jit(device=True)
def straight_place_of(walk: Walk, index: int, end: int) -> Place:
    """For a straightened walk, in a tenth of the instructions."""
    depth = walk.origin[2] if index < end else -MAX_COORDINATE
    return Place(advanced(walk.start, index, walk.strides[0]), walk.origin[0], walk.origin[1], depth)


@cuda.jit(device=True)
def job_of(grid: Grid, rows: int, columns: int, depth: int) -> Job:
    rest, across = divmod(cuda.blockIdx.x, grid.across)
    rest, down = divmod(rest, grid.down)
    rest, first = divmod(rest, grid.groups[0])
    rest, second = divmod(rest, grid.groups[1])
    split, third = divmod(rest, grid.groups[2])
    start, group = split * grid.span, (first, second, third)
    return Job(down * rows, across * columns, group, split, start, start + min(grid.span, depth - start))


@cuda.jit(device=True)
def offset_of(matrix: Matrix, group: Group) -> int:
    return group[0] * matrix.group_steps[0] + group[1] * matrix.group_steps[1] + group[2] * matrix.group_steps[2]


def row_keeper(count: int, windowed: bool) -> RowKeeper:
    """Makes functions for a thread's `count` rows of an operand. Only a `windowed` one has padding."""

    @cuda.jit(device=True)
    def remember(rows: Rows, matrix: Matrix, group: Group, first: int, step: int) -> None:
        offsets, positions = rows
        for k in unroll(count):
            place = place_of(matrix.rows, first + k * step, matrix.rows.length)
            offsets[k] = place.offset + offset_of(matrix, group)
            positions[k, 0], positions[k, 1], positions[k, 2] = place.w, place.h, place.d

    @cuda.jit(device=True)
    def element(rows: Rows, matrix: Matrix, k: int, depth: Place) -> tuple[Pointer, bool]:
        """The address of row k at a depth, and whether there is an element there."""
        offsets, positions = rows
        inside = within(positions[k, 2] + depth.d, matrix.extent[2])
        if windowed:
            inside &= within(positions[k, 0] + depth.w, matrix.extent[0])
            inside &= within(positions[k, 1] + depth.h, matrix.extent[1])
        return matrix.data + offsets[k] + depth.offset, inside

    return RowKeeper(registers(int64, count), registers(int32, count, 3), remember, element)


class _Ending(NamedTuple):
    """An epilogue, in three steps: for a thread's columns, for each row of them, and into memory."""

    begin: Callable[..., Any]
    adjust: Callable[..., Vector]
    finish: Callable[..., None]


def _float_ending(dtype: str, lanes: int, formula: str) -> _Ending:
    V, columns, rows = (
        vector(sum_dtype(dtype), lanes),
        hook(dtype, lanes, lanes, formula),
        hook(dtype, 1, lanes, formula),
    )

    @cuda.jit(device=True)
    def begin(epilogue: Epilogue, grid: Grid, column: int) -> Factors:
        return Factors(zeros(V), zeros(V)) if grid.bias_by_row else columns.factors(epilogue, column)

    @cuda.jit(device=True)
    def adjust(sums: Vector, mine: Factors, epilogue: Epilogue, grid: Grid, row: int) -> Vector:
        return rows.affine(sums, rows.factors(epilogue, row)) if grid.bias_by_row else columns.affine(sums, mine)

    @cuda.jit(device=True)
    def finish(y: Pointer, offset: int, value: Vector, epilogue: Epilogue) -> None:
        if bool(epilogue.residual) | epilogue.accumulate:
            columns.finish(y, offset, value, epilogue, True)
        else:  # A third of the instructions, which are what bounds a shallow product.
            store(y + offset, columns.activate(value, epilogue))

    return _Ending(begin, adjust, finish)


def _integer_ending(lanes: int, kind: Requantization) -> _Ending:
    """The columns are always the channels."""
    read, requantize = terms_reader(lanes), requantizer(kind)

    @cuda.jit(device=True)
    def adjust(sums: Vector, terms: Terms, scaling: Scaling, grid: Grid, row: int) -> Vector:
        return requantize(sums, terms, scaling)

    @cuda.jit(device=True)
    def finish(y: Pointer, offset: int, value: Vector, scaling: Scaling) -> None:
        store(y + offset, value)

    return _Ending(cuda.jit(lambda scaling, grid, column: read(scaling, column), device=True), adjust, finish)


@cuda.jit(device=True)
def _output(g: Definition, state: tuple[Grid, int, int, int], lane: int) -> Output:
    grid, group, row, column = state
    pixel, filter = (column + lane, row) if grid.bias_by_row else (row, column + lane)
    return output_at(g, pixel, group * g.in_block.value + filter)


def tile_writer(
    dtype: str, tile: Tile, lanes: int, formula: str | Requantization, bundled: bool = False
) -> Callable[..., None]:
    """Makes `write(result, job, grid, epilogue)`, for a tile that lies at the start of shared memory.

    Each thread takes `lanes` columns of every few rows. The rows' offsets are worked out once.
    A `bundled` weight is padded with zeros, so its sums are mended.
    """
    wide, pitch = sum_dtype(dtype), tile.columns + RESULT_PADDING
    V, Offset, across = vector(wide, lanes), vector("int64"), tile.columns // lanes
    begin, adjust, finish = (
        _integer_ending(lanes, formula) if isinstance(formula, Requantization) else _float_ending(dtype, lanes, formula)
    )
    table = tile.rows * pitch // 2
    mended = mender(lanes, _output if bundled else None)

    @cuda.jit(device=True)
    def write(result: Matrix, job: Job, grid: Grid, epilogue: Epilogue) -> None:
        offsets, rows, columns = cuda.shared.array(0, "int64") + table, result.rows.length, result.columns.length
        if cuda.threadIdx.x < tile.rows:
            place = place_of(result.rows, job.row + cuda.threadIdx.x, rows)
            store(offsets + cuda.threadIdx.x, zeros(Offset) + place.offset)
        cuda.syncthreads()
        column = cuda.threadIdx.x % across * lanes
        if job.column + column >= columns:
            return
        start = place_of(result.columns, job.column + column, columns).offset
        start += offset_of(result, job.group) + job.split * grid.split_step
        channel = job.group[0] * grid.bias_step
        terms = begin(epilogue, grid, channel + job.column + column)
        for row in range(cuda.threadIdx.x // across, min(tile.rows, rows - job.row), tile.threads // across):
            sums = load(V, cuda.shared.array(0, wide) + row * pitch + column)
            sums = mended(sums, grid.definition, (grid, job.group[0], job.row + row, job.column + column), True)
            value = adjust(sums, terms, epilogue, grid, channel + job.row + row)
            finish(result.data, start + scalar(load(Offset, offsets + row)), value, epilogue)

    return write
