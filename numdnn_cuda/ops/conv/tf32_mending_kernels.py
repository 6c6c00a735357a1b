"""Mending the sums of a split product.

A split spoils a sum that is near the top of float32's range, or has a term that is not finite. Either way the sum is
not finite, and its thread works it out again, term by term. Ordinary data costs one test for each tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numba import cuda

from ...language import (
    ACCUMULATOR,
    Registers,
    Vector,
    convert,
    gather,
    lane_sum,
    load,
    registers,
    scalar,
    unroll,
    vector,
    within,
    zeros,
)
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Matrix
from ...skeletons.contraction.kernels import Place, place_of
from .tf32_geometry import Block, Factors

_ONE, _SUM = vector("float32"), vector("float64")


@cuda.jit(device=True)
def _element(matrix: Matrix, row: Place, index: int) -> Vector:
    column, (width, height, depth) = place_of(matrix.columns, index, matrix.columns.length), matrix.extent
    inside = within(row.w + column.w, width) & within(row.h + column.h, height) & within(row.d + column.d, depth)
    return convert("float64", load(_ONE, matrix.data + (row.offset + column.offset), inside))


@cuda.jit(device=True)
def _defined_sum(f: Factors, row: int, column: int, span: tuple[int, int]) -> Vector:
    """It stops at a NaN, so an input that is full of them costs little."""
    left, right = place_of(f.left.rows, row, f.left.rows.length), place_of(f.right.rows, column, f.right.rows.length)
    total, (index, end) = zeros(_SUM), span
    while index < end and not scalar(math.isnan(total)):
        total += _element(f.left, left, index) * _element(f.right, right, index)
        index += 1
    return convert("float32", total)


def mender(b: Block, apart: int) -> Callable[..., None]:
    """Makes `mend(totals, factors, row, column, span)`, for a thread whose two rows lie so far `apart`."""
    if not b.splits:
        return cuda.jit(lambda totals, f, row, column, span: None, device=True)
    Lanes, blocks = registers(_ONE, ACCUMULATOR.lanes), b.columns // BLOCK

    @cuda.jit(device=True)
    def mended(sums: Vector, f: Factors, row: int, column: int, span: tuple[int, int]) -> Vector:
        queue = zeros(Lanes)
        for k in unroll(8):
            queue[k] = sums[k]
        for lane in range(8):
            head, i, j = queue[0], row + lane // 2 % 2 * apart, column + lane // 4 * 8 + lane % 2
            if scalar(math.isnan(head * 0.0)) & (i < f.left.rows.length) & (j < f.right.rows.length):
                head = _defined_sum(f, i, j, span)
            for k in unroll(7):
                queue[k] = queue[k + 1]
            queue[7] = head
        return gather(queue)

    @cuda.jit(device=True)
    def mend(totals: Registers, f: Factors, row: int, column: int, span: tuple[int, int]) -> None:
        """Values file past the head of a queue, since registers take only constant indices."""
        test = totals[0]
        for block in unroll(blocks - 1):
            test += totals[block + 1]
        for block in range(blocks if scalar(math.isnan(lane_sum(test) * 0.0)) else 0):
            head = mended(totals[0], f, row, column + block * BLOCK, span)
            for k in unroll(blocks - 1):
                totals[k] = totals[k + 1]
            totals[blocks - 1] = head

    return mend
