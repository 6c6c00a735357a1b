"""Winograd's matrices, and the transform of the filters, `G w G^T`."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from numba import njit

from numdnn.backend import ITEMSIZES

from ...encoding import CACHE_LINE
from ...language import Kernel, Pointer, Tile, indirect, load, local, prefetch, row_transform, store, strided
from ...skeletons.indexing import peel
from ...variants import Shape
from .gemm_kernels import packer
from .geometry import WIDTH, Filters, WinogradFilters

Matrix = list[list[Fraction]]
# Where the polynomials are evaluated, besides infinity. These round far less than the usual 0, ±1, ±2.
_POINTS = {2: ("0", "1", "-1"), 4: ("0", "5/8", "-5/8", "3/2", "-3/2")}


class Transforms(NamedTuple):
    inputs: Matrix  # B^T
    filters: Matrix  # G
    outputs: Matrix  # A^T


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def toom_cook(size: int) -> Transforms:
    points = [Fraction(point) for point in _POINTS[size]]
    others = [[other for other in points if other != point] for point in points]

    def evaluation(terms: int) -> Matrix:
        return [
            *([point**k for k in range(terms)] for point in points),
            [Fraction(k == terms - 1) for k in range(terms)],
        ]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(k == 0) for k in range(len(points) + 1)]
        for root in roots:
            coefficients = [a - root * b for a, b in zip([Fraction(0), *coefficients], coefficients, strict=False)]
        return coefficients

    scales = [*(math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)), 1]
    filters = [[value / scale for value in row] for row, scale in zip(evaluation(WIDTH), scales, strict=True)]
    return Transforms([*map(with_roots, others), with_roots(points)], filters, transposed(evaluation(size)))


@functools.cache
def filter_transformer(shape: Shape, dtype: str, size: int) -> Callable[..., None]:
    span, lanes, columns, matrix = size + WIDTH - 1, shape.lanes, shape.columns, toom_cook(size).filters
    FILTER, ROW, SPAN = (Tile(rows, 1, lanes, dtype) for rows in (WIDTH * WIDTH, WIDTH, span))
    HALF = SPAN.with_rows(WIDTH * span)  # A filter that has been transformed along one axis.
    PACKED, tap_size = Tile(WIDTH * WIDTH * lanes, shape.vectors, lanes, dtype), lanes * columns
    blocks = [[0] * i * WIDTH + row + [0] * (WIDTH - 1 - i) * WIDTH for i in range(WIDTH) for row in matrix]
    across = row_transform(blocks)
    down, pack = row_transform(matrix), packer(shape, dtype)

    @njit(inline="never")
    def spread(target: Pointer, plane: int, taps: Pointer, step: int, depth: int, count: int) -> None:
        half = local(HALF)
        for k in range(depth):
            for c in range(0, columns, lanes):
                store(strided(HALF, half, lanes), across(load(FILTER, taps + (k * step + c), count - c)))
                for column in range(span):
                    spectrum = down(load(ROW, strided(ROW, half + column * lanes, span * lanes)))
                    store(strided(SPAN, target + (column * plane + k * columns + c), span * plane), spectrum)

    @njit(inline="never")
    def transform(target: Pointer, plane: int, weights: Pointer, depth: int, count: int, strides: Filters) -> None:
        """From `depth` inputs of `count` filters to `(coefficient, input, column)`."""
        if strides.output == 1:
            spread(target, plane, indirect(FILTER, weights, strides.taps), strides.input, depth, count)
            return
        packed = local(PACKED)
        for first in range(0, depth, lanes):
            source, some = weights + first * strides.input, min(depth - first, lanes)
            for tap in range(WIDTH * WIDTH):
                pack(packed + tap * tap_size, source + strides.taps[tap], some, count, strides)
            spread(target + first * columns, plane, strided(FILTER, packed, tap_size), columns, some, columns)

    return transform


@functools.cache
def filter_fetcher(shape: Shape, dtype: str) -> Callable[..., None]:
    FILTER, columns, line = Tile(WIDTH * WIDTH, 1, shape.lanes, dtype), shape.columns, CACHE_LINE // ITEMSIZES[dtype]

    @njit
    def fetch(weights: Pointer, depth: int, share: int, shares: int, strides: Filters) -> None:
        """Start to fetch one share of `depth` inputs of a panel's filters."""
        by_input = strides.output == 1
        runs, step, length = (depth, strides.input, columns) if by_input else (columns, strides.output, depth)
        taps = indirect(FILTER, weights, strides.taps)
        for run in range(share, runs, shares):
            for i in range(0, length, line):
                prefetch(taps + (run * step + i))

    return fetch


def panels(shape: Shape, dtype: str, size: int) -> Kernel:
    """From filters to `(panel, coefficient, input, column)`. An item is a block of one's inputs. Memory bounds it."""
    coefficients, lanes, columns = (size + WIDTH - 1) ** 2, shape.lanes, shape.columns
    transform = filter_transformer(shape, dtype, size)

    @njit
    def kernel(item: int, g: WinogradFilters, weights: Pointer, panels: Pointer) -> None:
        panel, begin, end = peel(item, g.inputs)
        source = weights + (panel * columns * g.filters.output + begin * g.filters.input)
        plane, count = g.inputs.size * columns + lanes, g.outputs - panel * columns
        transform(
            panels + (panel * coefficients * plane + begin * columns), plane, source, end - begin, count, g.filters
        )

    return kernel
