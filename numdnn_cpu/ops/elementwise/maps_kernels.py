"""Map and Reduce: an Expr at each tile of a block. Memory bounds them, unless the Expr is long.

Along a row, each input is contiguous or constant, and each output is contiguous. A sum grows in its term's type for a
few steps, and then in 64 bits. Its blocks depend only on the shape, so the threads do not matter.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from numdnn.backend import Expr
from numdnn.backend.expr import type_for

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    cast,
    first_columns,
    full,
    load,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    strided,
    where,
)
from ...language.arithmetic import row_totals
from ...language.expressions import evaluator
from ...language.threads import address_of
from ...language.tuples import each
from ...skeletons.geometry import FETCH_AHEAD, SHORT_SUM
from ...skeletons.indexing import peel
from ...variants import Shape
from .geometry import INDEX, Blocks, Operands, Sums

Pointers = tuple[Pointer, ...]


@functools.cache
def _reader(shape: Shape, dtype: str, is_constant: bool) -> Callable[..., Values]:
    T = Tile(*shape, type_for(dtype))

    @njit
    def read(k: int, row: Pointer, c: int, count: int, g: Blocks) -> Values:
        if is_constant:
            return splat(T, row)
        prefetch(row + (c + g.ahead), T)
        return load(T, row + c, count)

    @njit
    def read_index(k: int, row: Pointer, c: int, count: int, g: Blocks) -> Values:
        """The index moves like a pointer to bytes that starts at null."""
        return load(T, g.ramp) + (address_of(row) + c * g.index_step)

    return read_index if dtype == INDEX else read


@functools.cache
def _writer(shape: Shape) -> Callable[..., None]:
    T = Tile(*shape, "float32")

    @njit
    def write(k: int, row: Pointer, values: Values, c: int, count: int) -> None:
        prefetch_to_write(row + (c + FETCH_AHEAD), T)
        store(row + c, values, count)

    return write


@njit
def _advance(k: int, pointer: Pointer, steps: Pointer, times: int) -> Pointer:
    return pointer + steps[k] * times


def _walk(shape: Shape, structure: Expr, operands: Operands, sums: int) -> tuple[Callable[..., Any], ...]:
    """Functions of `tensors`, which is the pointers of the inputs, and those of the outputs that are no sums."""
    reads, writes = len(operands), len(structure.results) - sums
    advance_inputs, advance_outputs = each([_advance] * reads), each([_advance] * writes)
    read, write = each([_reader(shape, *kind) for kind in operands]), each([_writer(shape)] * writes, zipped=2)
    compute = evaluator(structure, Tile(*shape, "float32"), sums)

    @njit
    def moved(tensors: tuple[Pointers, Pointers], steps: Pointer, times: int) -> tuple[Pointers, Pointers]:
        inputs, outputs = tensors
        return advance_inputs(inputs, steps, times), advance_outputs(outputs, steps + reads, times)

    @njit
    def visit(tensors: tuple[Pointers, Pointers], c: int, count: int, g: Blocks) -> Values:
        """Writes the outputs' tile at a column, and gives the terms of the sums, a row for each."""
        inputs, outputs = tensors
        results = compute(read(inputs, c, count, g), g.numbers)
        write(outputs, results, c, count)
        return results[-1]

    return moved, visit


def mapping(shape: Shape, structure: Expr, operands: Operands) -> Kernel:
    """An item is a block of a matrix, row by row."""
    (moved, visit), columns = _walk(shape, structure, operands, 0), shape.columns

    @njit
    def kernel(item: int, g: Blocks, inputs: Pointers, outputs: Pointers) -> None:
        rest, left, right = peel(item, g.columns)
        (matrix, top, bottom), tensors = peel(rest, g.rows), (inputs, outputs)
        for axis in range(g.axes):
            matrix, position = divmod(matrix, g.sizes[axis])
            tensors = moved(tensors, g.outer_steps + axis * g.tensors, position)
        for row in range(top, bottom):
            line = moved(tensors, g.row_steps, row)
            for c in range(left, right, columns):
                visit(line, c, right - c, g)

    return kernel


def summing(shape: Shape, structure: Expr, operands: Operands, sums: int, along_rows: bool) -> Kernel:
    """An item is a block of each matrix in a block of groups. Rows are summed, and with `along_rows` columns too.

    Its sums go to `parts`, or if that is absent, the only one goes to `y`.
    """
    (moved, visit), columns = _walk(shape, structure, operands, sums), shape.columns
    T = Tile(*shape, structure.results[-1].type).with_rows(sums)
    WIDE = T.of("int64" if T.element == "int64" else "float64")
    SUMS = Tile(sums, 1, 1, WIDE.element)

    @njit
    def sum_block(tensors: Any, block: Any, at: int, s: Sums, parts: Pointer, y: Pointer, room: Pointer) -> None:
        (top, bottom, left, right), g = block, s.blocks
        totals, some, tiles, whole = full(WIDE, 0), full(T, 0), 0, right - (right - left) % columns
        for row in range(top, bottom):
            line = moved(tensors, g.row_steps, row)
            for c in range(left, whole, columns):
                some, tiles = some + visit(line, c, columns, g), tiles + 1
                if tiles % SHORT_SUM == 0:
                    totals, some = totals + cast(WIDE, some), full(T, 0)
            if whole < right:
                some += where(first_columns(T, right - whole), visit(line, whole, right - whole, g), 0)
                tiles += 1
                if tiles % SHORT_SUM == 0:
                    totals, some = totals + cast(WIDE, some), full(T, 0)
        results = cast(SUMS, row_totals(some)) if tiles < SHORT_SUM else row_totals(totals + cast(WIDE, some))
        if parts:
            store(strided(SUMS, parts + at, s.pitch), results)
        else:
            store(strided(SUMS, y + at, 0), results)

    @njit
    def sum_columns(tensors: Any, block: Any, at: int, s: Sums, parts: Pointer, y: Pointer, room: Pointer) -> None:
        (top, bottom, left, right), g = block, s.blocks
        for first in range(top, bottom, SHORT_SUM):
            last = min(first + SHORT_SUM, bottom)
            for c in range(left, right, columns):
                some = full(T, 0)
                for row in range(first, last):
                    some += visit(moved(tensors, g.row_steps, row), c, right - c, g)
                running = strided(WIDE, room + (c - left), g.columns.block)
                totals = cast(WIDE, some) + load(WIDE, running) if first > top else cast(WIDE, some)
                if last < bottom:
                    store(running, totals)
                elif parts:
                    store(strided(WIDE, parts + (at + c), s.pitch), totals, right - c)
                else:
                    store(strided(WIDE, y + (at + c), 0), totals, right - c)

    add_up = sum_block if along_rows else sum_columns

    @njit
    def kernel(
        item: int, s: Sums, inputs: Pointers, outputs: Pointers, parts: Pointer, y: Pointer, room: Pointer
    ) -> None:
        g, tensors = s.blocks, (inputs, outputs)
        rest, left, right = peel(item, g.columns)
        rest, first, last = peel(rest, s.groups)
        matrix, top, bottom = peel(rest, g.rows)
        at = left // g.columns.block * s.column_block_step + top // g.rows.block * s.row_block_step
        for axis in range(g.axes):
            matrix, position = divmod(matrix, g.sizes[axis])
            tensors = moved(tensors, g.outer_steps + axis * g.tensors, position)
            at += position * s.outer_steps[axis]
        for group in range(first, last):
            block = top, bottom, left, right
            add_up(moved(tensors, s.group_steps, group), block, at + group * s.group_step, s, parts, y, room)

    return kernel
