"""Operations that combine different rows or lanes of tiles, in patterns fixed at compile time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from llvmlite import ir

from ..compiler.types import Builder, Definition, PointerType, Tile, constant, primitive, shuffle
from .arithmetic import CONTRACT, intrinsic

Values = list[ir.Value]


def row_products(triples: Sequence[tuple[int, int, int]]) -> Callable[..., Any]:
    """A function of tiles `(c, a, b)` that returns `c` with `a[j] * b[k]` added to row `i`, for each `(i, j, k)`."""

    def add_products(sums: Tile, left: Tile, right: Tile) -> Definition:
        def emit(b: Builder, c: Values, x: Values, y: Values) -> Values:
            for vector in range(sums.vectors):
                for triple in triples:
                    i, j, k = (row * sums.vectors + vector for row in triple)
                    c[i] = b.fadd(c[i], b.fmul(x[j], y[k], flags=CONTRACT), flags=CONTRACT)
            return c

        return sums, emit

    return primitive(add_products)


def row_transform(matrix: Sequence[Sequence[SupportsFloat]]) -> Callable[..., Any]:
    """A function that returns `matrix @ tile`, and spends nothing on the zeros and little on the ones."""

    def transform(tile: Tile) -> Definition:
        def combine(b: Builder, weights: Sequence[SupportsFloat], column: Values) -> ir.Value:
            result = constant(tile.vector, -0.0)  # The one zero that LLVM may drop from a sum.
            # Even terms come first, so that rows which differ only in the signs of the odd ones share their sum.
            for i in sorted(range(len(column)), key=lambda i: (weights[i] != 1, i % 2)):
                if abs(weight := float(weights[i])) == 1:
                    result = (b.fadd if weight > 0 else b.fsub)(result, column[i])
                elif weight:
                    result = intrinsic(b, "fmuladd", column[i], constant(tile.vector, weight), result)
            return result

        def emit(b: Builder, values: Values) -> Values:
            return [combine(b, row, values[v :: tile.vectors]) for row in matrix for v in range(tile.vectors)]

        return tile.with_rows(len(matrix)), emit

    return primitive(transform)


@primitive
def resize(tile: Tile, source: Tile | PointerType) -> Definition:
    """Values or pointers with as many rows as `tile`: the first ones, or all of them and then the last again."""
    width, result = (tile.vectors, tile) if isinstance(source, Tile) else (1, PointerType(source.element, tile.rows))

    def emit(b: Builder, _: Any, values: Values) -> Values:
        return (values + values[-width:] * tile.rows)[: tile.rows * width]

    return result, emit


@primitive
def transpose(tile: Tile) -> Definition:
    """Transpose a square tile of one vector per row, by swapping ever larger off-diagonal blocks."""
    lanes = tile.lanes

    def emit(b: Builder, rows: Values) -> Values:
        for block in (1 << level for level in range(lanes.bit_length() - 1)):
            upper = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
            lower = [source + block for source in upper]
            for row in (row for row in range(lanes) if not row & block):
                pair = rows[row], rows[row + block]
                rows[row], rows[row + block] = shuffle(b, *pair, upper), shuffle(b, *pair, lower)
        return rows

    return (tile, emit) if (tile.rows, tile.vectors) == (lanes, 1) else None


@primitive
def interleave(tile: Tile) -> Definition:
    """Transpose a tile of one vector per row, and give the result's short rows end to end, as one row."""
    rows, lanes = tile.rows, tile.lanes

    def emit(b: Builder, values: Values) -> Values:
        results = [values[0]] * rows
        for i, row in itertools.product(range(rows), range(1, rows)):
            sources = [divmod(i * lanes + lane, rows) for lane in range(lanes)]
            kept = [column if row == 1 else lane for lane, (column, _) in enumerate(sources)]
            picks = [lanes + column if r == row else old for (column, r), old in zip(sources, kept, strict=True)]
            results[i] = shuffle(b, results[i], values[row], picks)
        return results

    return Tile(1, rows, lanes, tile.element), emit


@primitive
def even_columns(tile: Tile) -> Definition:
    """Columns 0, 2, 4, ... of a tile, as one of half its width."""

    def emit(b: Builder, values: Values) -> Values:
        return [shuffle(b, values[i], values[i + 1], range(0, 2 * tile.lanes, 2)) for i in range(0, len(values), 2)]

    return Tile(tile.rows, tile.vectors // 2, tile.lanes, tile.element), emit
