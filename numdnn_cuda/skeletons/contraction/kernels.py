"""What the portable and `mma.sync` tiers share: finding elements, and writing a finished tile.

A block computes one tile of `result = left @ right.T`, for one group and one split of the depth.
The operands are gathered through their walks, so one kernel serves convolution and its gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int32, int64

from ...language import (
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    load,
    registers,
    scalar,
    store,
    unroll,
    vector,
    within,
    zeros,
)
from ...language.memory import advanced, ahead
from ..epilogue.geometry import Epilogue
from ..epilogue.kernels import Factors, hook
from ..epilogue.quantized_geometry import Requantization, sum_dtype
from ..epilogue.quantized_kernels import requantizer, terms_reader
from .definition_geometry import Definition
from .definition_kernels import Output, mender, output_at
from .geometry import MAX_COORDINATE, RESULT_PADDING, Access, Form, Grid, Matrix, Tile, Walk

Group = tuple[int, int, int]  # Its digits.

_TOGETHER = 4  # Rows that a thread writes at once, to hide the wait for shared memory.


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


@functools.cache
def placer(form: Form) -> Callable[[Walk, int, int], Place]:
    """Makes `place_of(walk, index, end)`. An index from `end` on is given a position far outside the image."""
    has_channel, has_plane, has_depth, has_image = form

    @cuda.jit(device=True)
    def place_of(walk: Walk, index: int, end: int) -> Place:
        by_channel, by_w, by_h, by_d, by_image = walk.strides
        rest, offset, w, h, d = index, walk.start, 0, 0, 0
        if has_channel:
            rest, channel = divmod(rest, walk.radices[0]) if has_plane else (0, rest)
            offset = advanced(offset, channel, by_channel)
        if has_plane:
            rest, w = divmod(rest, walk.radices[1])
            rest, h = divmod(rest, walk.radices[2]) if has_depth or has_image else (0, rest)
            offset = advanced(advanced(offset, w, by_w), h, by_h)
        if has_depth:
            rest, d = divmod(rest, walk.radices[3])
            offset = advanced(offset, d, by_d)
        if has_image:
            offset = advanced(offset, rest, by_image)
        depth = walk.origin[2] + d * walk.moves[2] if index < end else -MAX_COORDINATE
        return Place(offset, walk.origin[0] + w * walk.moves[0], walk.origin[1] + h * walk.moves[1], depth)

    return place_of


place_of = placer(Form())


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


def row_keeper(count: int, access: Access) -> RowKeeper:
    """Makes functions for a thread's `count` rows of an operand. Without padding, it keeps only how many exist."""
    (form, _, padded, is_near), Offset = access, int32 if access.is_near else int64
    locate = placer(form)

    @cuda.jit(device=True)
    def remember(rows: Rows, matrix: Matrix, first: int, step: int) -> None:
        offsets, positions = rows
        for k in unroll(count):
            place = locate(matrix.rows, first + k * step, matrix.rows.length)
            offsets[k] = Offset(place.offset)
            if padded:
                positions[k, 0], positions[k, 1], positions[k, 2] = place.w, _height(place, padded), place.d
        if not padded:
            positions[0, 0] = max(matrix.rows.length - first + step - 1, 0) // step

    @cuda.jit(device=True)
    def element(rows: Rows, matrix: Matrix, group: Group, k: int, depth: Place) -> tuple[Pointer, bool]:
        """The address of row k at a depth, and whether there is an element there."""
        (offsets, positions), column = rows, matrix.data + offset_of(matrix, group) + depth.offset
        if padded:
            inside = within(positions[k, 0] + depth.w, matrix.extent[0])
            inside &= within(positions[k, 1] + _height(depth, padded), matrix.extent[1])
            if padded == 3:
                inside &= within(positions[k, 2] + depth.d, matrix.extent[2])
        else:
            inside = k < (positions[0, 0] if depth.d >= 0 else 0)
        return ahead(column, int32(offsets[k])) if is_near else column + offsets[k], inside

    return RowKeeper(registers(Offset, count), registers(int32, count, 3), remember, element)


@cuda.jit(device=True)
def _height(place: Place, padded: int) -> int:
    """With padding on two axes the third is not checked, so what is absent lies far above the image."""
    return place.h + place.d if padded == 2 else place.h


class _Ending(NamedTuple):
    """An epilogue's steps: for each row of the tile, for a thread's columns, for each row of them, and into memory."""

    note: Callable[..., None]
    begin: Callable[..., Any]
    adjust: Callable[..., Vector]
    adds: Callable[..., bool]  # Whether it reads a residual or the result.
    finish: Callable[..., None]


def _float_ending(dtype: str, lanes: int, formula: str) -> _Ending:
    """The channels are the rows or the columns. The others get factors that change nothing."""
    V, One, Pair = (vector(sum_dtype(dtype), count) for count in (lanes, 1, 2))
    columns, rows = hook(dtype, lanes, lanes, formula), hook(dtype, 1, lanes, formula)

    @cuda.jit(device=True)
    def note(slot: Pointer, epilogue: Epilogue, grid: Grid, row: int) -> None:
        scale, bias = rows.factors(epilogue, row) if grid.bias_by_row else Factors(fill(One, 1.0), zeros(One))
        store(slot, join(scale, bias))

    @cuda.jit(device=True)
    def begin(epilogue: Epilogue, grid: Grid, column: int) -> Factors:
        return Factors(fill(V, 1.0), zeros(V)) if grid.bias_by_row else columns.factors(epilogue, column)

    @cuda.jit(device=True)
    def adjust(sums: Vector, mine: Factors, epilogue: Epilogue, slot: Pointer) -> Vector:
        noted = load(Pair, slot)
        return rows.affine(columns.affine(sums, mine), Factors(noted[0], noted[1]))

    @cuda.jit(device=True)
    def finish(y: Pointer, offset: int, value: Vector, epilogue: Epilogue, adds: bool, inside: bool) -> None:
        if adds:
            columns.finish(y, offset, value, epilogue, inside)
        else:  # A third of the instructions, which are what bounds a shallow product.
            store(y + offset, columns.activate(value, epilogue), inside)

    adds = cuda.jit(lambda epilogue: bool(epilogue.residual) | epilogue.accumulate, device=True)
    return _Ending(note, begin, adjust, adds, finish)


def _integer_ending(lanes: int, kind: Requantization) -> _Ending:
    """The columns are always the channels."""
    read, requantize = terms_reader(lanes), requantizer(kind)
    steps = (
        lambda slot, scaling, grid, row: None,
        lambda scaling, grid, column: read(scaling, column),
        lambda sums, terms, scaling, slot: requantize(sums, terms, scaling),
        lambda scaling: False,
        lambda y, offset, value, scaling, adds, inside: store(y + offset, value, inside),
    )
    return _Ending._make(cuda.jit(step, device=True) for step in steps)


@cuda.jit(device=True)
def _output(g: Definition, state: tuple[Grid, int, int, int], lane: int) -> Output:
    grid, group, row, column = state
    pixel, filter = (column + lane, row) if grid.bias_by_row else (row, column + lane)
    return output_at(g, pixel, group * g.in_block.value + filter)


def tile_writer(
    dtype: str, tile: Tile, lanes: int, formula: str | Requantization, bundled: bool = False
) -> Callable[..., None]:
    """Makes `write(result, job, grid, epilogue)`, for a tile that lies at the start of shared memory.

    Each thread takes `lanes` columns of every few rows. The rows' offsets and factors are found once.
    A `bundled` weight is padded with zeros, so its sums are mended.
    """
    wide, pitch = sum_dtype(dtype), tile.columns + RESULT_PADDING
    V, Offset, across = vector(wide, lanes), vector("int64"), tile.columns // lanes
    end = (
        _integer_ending(lanes, formula) if isinstance(formula, Requantization) else _float_ending(dtype, lanes, formula)
    )
    mended, step = mender(lanes, _output if bundled else None), tile.threads // across
    table, notes = tile.rows * pitch // 2, tile.rows * (pitch + 2)
    together = min(_TOGETHER, tile.rows // step) if formula == "clamp" and not bundled else 1

    @cuda.jit(device=True)
    def write_rows(result: Matrix, job: Job, grid: Grid, epilogue: Epilogue, terms: Any, adds: bool) -> None:
        shared, offsets = cuda.shared.array(0, wide), cuda.shared.array(0, "int64") + table
        column, count = cuda.threadIdx.x % across * lanes, min(tile.rows, result.rows.length - job.row)
        start = place_of(result.columns, job.column + column, result.columns.length).offset
        start += offset_of(result, job.group) + job.split * grid.split_step
        for first in range(cuda.threadIdx.x // across, count, together * step):
            for k in unroll(together):
                row = first + k * step
                sums = load(V, shared + row * pitch + column)
                sums = mended(sums, grid.definition, (grid, job.group[0], job.row + row, job.column + column), True)
                value = end.adjust(sums, terms, epilogue, shared + notes + 2 * row)
                end.finish(result.data, start + scalar(load(Offset, offsets + row)), value, epilogue, adds, row < count)

    @cuda.jit(device=True)
    def write(result: Matrix, job: Job, grid: Grid, epilogue: Epilogue) -> None:
        thread, channel = cuda.threadIdx.x, job.group[0] * grid.bias_step
        if thread < min(tile.rows, result.rows.length - job.row):
            place = place_of(result.rows, job.row + thread, result.rows.length)
            store(cuda.shared.array(0, "int64") + table + thread, zeros(Offset) + place.offset)
            end.note(cuda.shared.array(0, wide) + notes + 2 * thread, epilogue, grid, channel + job.row + thread)
        cuda.syncthreads()
        column = job.column + thread % across * lanes
        if column < result.columns.length:
            terms = end.begin(epilogue, grid, channel + column)
            if end.adds(epilogue):
                write_rows(result, job, grid, epilogue, terms, True)
            else:
                write_rows(result, job, grid, epilogue, terms, False)

    return write
