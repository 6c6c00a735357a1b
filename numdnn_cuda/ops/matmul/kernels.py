"""What matrix products need beside the contraction skeleton: a few rows, and the sum of a split depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from ...arguments import Divisor
from ...language import WARP, Pointer, Vector, convert, lane_sum, load, registers, unroll, vector, zeros
from ...skeletons.contraction.geometry import Grid, Matrix
from ...skeletons.contraction.kernels import Group, job_of, offset_of
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...skeletons.sweep.team_kernels import team_reducer

AHEAD = 4  # Loads that a thread has under way.


def _writer(dtype: str, formula: Any) -> Callable[..., None]:
    ending = hook(dtype, 1, 1, formula, scaled=False)

    @cuda.jit(device=True)
    def write(total: Vector, y: Matrix, group: Group, row: int, column: int, epilogue: Epilogue) -> None:
        offset = offset_of(y, group) + int64(row) * y.rows.strides[0] + int64(column) * y.columns.strides[0]
        ending.finish(y.data, offset, ending.affine(total, ending.factors(epilogue, column)), epilogue, True)

    return write


def dots(dtype: str, rows: int, lanes: int, warps: int, formula: Any) -> Callable[..., None]:
    """A warp reads one column of `b` once, and multiplies it by all the `rows` of `a`. Memory bounds the speed."""
    V, warp_sum, write = vector("float32", lanes), team_reducer("float32", WARP), _writer(dtype, formula)
    Sums, Terms, step = registers(V, rows), registers(V, AHEAD), WARP * lanes

    @cuda.jit
    def kernel(a: Matrix, b: Matrix, y: Matrix, grid: Grid, epilogue: Epilogue) -> None:
        job, sums, terms = job_of(grid, rows, warps, grid.span), zeros(Sums), zeros(Terms)
        column, lane = job.column + cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
        left = a.data + offset_of(a, job.group)
        right = b.data + (offset_of(b, job.group) + int64(min(column, b.rows.length - 1)) * b.rows.strides[0])
        for start in range(lane * lanes, grid.span, AHEAD * step):
            for i in unroll(AHEAD):
                terms[i] = load(V, right + (start + i * step), start + i * step < grid.span)
            for row in unroll(rows):
                for i in unroll(AHEAD):
                    inside = (start + i * step < grid.span) & (row < a.rows.length)
                    sums[row] += terms[i] * load(V, left + int64(row) * a.rows.strides[0] + (start + i * step), inside)
        mine = warp_sum(lane_sum(sums[0]))
        for row in unroll(rows - 1):
            total = warp_sum(lane_sum(sums[row + 1]))
            if lane == row + 1:
                mine = total
        if (lane < a.rows.length) & (column < b.rows.length):
            write(mine, y, job.group, lane, column, epilogue)

    return kernel


def add_parts(dtype: str, formula: Any) -> Callable[..., None]:
    """A thread adds up one result's `count` parts, which lie `size` apart. There are few results."""
    Wide, write = vector("float64"), _writer(dtype, formula)

    @cuda.jit
    def kernel(
        parts: Pointer, count: int, size: int, sizes: tuple[Divisor, ...], y: Matrix, epilogue: Epilogue
    ) -> None:
        item, total = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, zeros(Wide)
        if item >= size:
            return
        for first in range(0, count, AHEAD):
            for i in unroll(AHEAD):
                total += load(Wide, parts + (int64(first + i) * size + item), first + i < count)
        rest, column = divmod(item, sizes[0])
        rest, row = divmod(rest, sizes[1])
        rest, first = divmod(rest, sizes[2])
        third, second = divmod(rest, sizes[3])
        write(convert("float32", total), y, (first, second, third), row, column, epilogue)

    return kernel
