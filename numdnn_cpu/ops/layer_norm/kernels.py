"""Layer and RMS normalisation, and their gradients.

An item is a block of rows. A row is passed over several times while it is in the cache, and the last
pass fetches the next row. Memory bounds the speed.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import (
    Kernel,
    Pointer,
    Tile,
    Values,
    first_columns,
    full,
    load,
    prefetch,
    prefetch_to_write,
    store,
    total,
    where,
)
from ...skeletons.epilogue.kernels import load_or
from ...skeletons.geometry import SHORT_SUM
from ...skeletons.indexing import block_of
from ...skeletons.reduction.kernels import inverse_root
from ...variants import Shape
from .geometry import RowNorm

_ONE = Tile(1, 1, 1, "float64")


def _averager(T: Tile, terms: Callable[..., tuple[Values, Values]]) -> Callable[..., tuple[float, float]]:
    """The averages over a row of the two tiles that `terms(column, count, operands)` gives, zero from `count` on."""
    columns, run = T.columns, 2 * SHORT_SUM * T.columns

    @njit
    def averages(length: int, operands: Any) -> tuple[float, float]:
        first = second = 0.0
        for start in range(0, length, run):
            ones, others = full(T, 0.0), full(T, 0.0)
            for c in range(start, min(start + run, length), columns):
                one, other = terms(c, length - c, operands)
                ones, others = ones + one, others + other
            first, second = first + total(ones), second + total(others)
        return first / length, second / length

    return averages


def _measurer(T: Tile) -> Callable[..., tuple[float, float]]:
    """A row's mean and variance in the arithmetic of T. If it is not `centred`, zero and its mean square."""
    columns, ELEMENT = T.columns, _ONE.of(T.element)  # That rounds the mean as subtracting it from a tile does.

    @njit
    def squares(c: int, count: int, operands: Any) -> tuple[Values, Values]:
        x, centre = operands
        deviation = load(T, x + c, count) - centre
        if count < columns:
            deviation = where(first_columns(T, count), deviation, 0.0)
        return deviation * deviation, deviation

    mean_of = _averager(T, njit(lambda c, count, x: (load(T, x + c, count), full(T, 0.0))))
    variance_of = _averager(T, squares)

    @njit
    def measure(x: Pointer, length: int, centred: bool) -> tuple[float, float]:
        centre = total(full(ELEMENT, mean_of(length, x)[0])) if centred else 0.0
        variance, drift = variance_of(length, (x, centre))
        if not centred:
            return 0.0, variance
        # The deviations show the mean's rounding error, which a nearly constant row would magnify.
        return centre + drift, 0.0 if variance < drift * drift else variance - drift * drift

    return measure


def forward(shape: Shape, dtype: str) -> Kernel:
    T, columns = Tile(*shape, dtype), shape.columns
    measure, measure_widely = _measurer(T), _measurer(_ONE)

    @njit
    def kernel(
        item: int, g: RowNorm, x: Pointer, weight: Pointer, bias: Pointer, y: Pointer, mean: Pointer, rstd: Pointer
    ) -> None:
        (top, bottom), length, ahead = block_of(g.rows, item), g.length, g.ahead
        for row in range(top, bottom):
            source, target = x + row * length, y + row * length
            centre, variance = measure(source, length, bool(mean))
            if not variance < math.inf:  # Squares overflow float32 from 2e19 on.
                centre, variance = measure_widely(source, length, bool(mean))
            if mean:
                mean[row] = centre
            scale = rstd[row] = inverse_root(variance + g.eps)
            for c in range(0, length, columns):
                prefetch(source + (c + ahead), T)
                prefetch_to_write(target + (c + ahead), T)
                count = length - c
                unit = (load(T, source + c, count) - centre) * scale
                store(target + c, unit * load_or(T, 1.0, weight, c, count) + load_or(T, 0.0, bias, c, count), count)

    return kernel


def backward(shape: Shape, dtype: str) -> Kernel:
    """Each item sums the parameters' gradients into its own row of `dweights` and `dbiases`."""
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def inputs_at(c: int, count: int, operands: Any) -> tuple[Values, Values, Values]:
        """`dy`, the normalised `x`, and the gradient of that."""
        dy, x, weight, centre, scale = operands
        slope = load(T, dy + c, count)
        return slope, (load(T, x + c, count) - centre) * scale, slope * load_or(T, 1.0, weight, c, count)

    @njit
    def terms(c: int, count: int, operands: Any) -> tuple[Values, Values]:
        _, unit, dunit = inputs_at(c, count, operands)
        return dunit, dunit * unit

    @njit
    def include(sums: Pointer, at: int, count: int, values: Values, is_first: bool) -> None:
        if sums:
            store(sums + at, values if is_first else values + load(T, sums + at, count), count)

    averages_of = _averager(T, terms)

    @njit
    def kernel(
        item: int, g: RowNorm, dy: Pointer, x: Pointer, weight: Pointer, mean: Pointer, rstd: Pointer, dx: Pointer,
        dweights: Pointer, dbiases: Pointer,
    ) -> None:  # fmt: skip
        (top, bottom), length, ahead = block_of(g.rows, item), g.length, g.ahead
        for row in range(top, bottom):
            start, scale = row * length, rstd[row]
            operands = (dy + start, x + start, weight, mean[row] if mean else 0.0, scale)
            plain, weighted = averages_of(length, operands)
            shift = plain if mean else 0.0
            for c in range(0, length, columns):
                prefetch(dy + (start + c + ahead), T)
                prefetch(x + (start + c + ahead), T)
                count = length - c
                slope, unit, dunit = inputs_at(c, count, operands)
                include(dweights, item * length + c, count, slope * unit, row == top)
                include(dbiases, item * length + c, count, slope, row == top)
                if dx:
                    prefetch_to_write(dx + (start + c + ahead), T)
                    store(dx + (start + c), (dunit - shift - unit * weighted) * scale, count)

    return kernel
