"""Attention's two products, for a warp, in each kind of arithmetic.

`multiply` takes the dot products of the warp's rows with those of a tile. `accumulate` adds a tile's rows to the
warp's sums, with weights that are in its registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from numdnn.backend import accumulator_dtype

from ...language import (
    ACCUMULATOR,
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    fill,
    join,
    load,
    load_fragment,
    load_fragment_transposed,
    multiply_add,
    registers,
    to_tf32,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import as_floats, as_fragment
from ...skeletons.contraction.fragments import BLOCK
from .geometry import Band, Tiling
from .score_kernels import Index, by_column, by_row, meets, my_rows, thread
from .shelf_kernels import locator

_DEPTH = 4  # That a thread reads at once, without tensor cores.


class Products(NamedTuple):
    multiply: Callable[..., None]  # Of (scores, the warp's rows, the tile's).
    accumulate: Callable[..., None]  # Of (sums, weights, the tile's rows, band, row, other).


@cuda.jit(device=True)
def _halves(words: Vector, far: int) -> Vector:
    return join(words[4 * far], words[4 * far + 1], words[4 * far + 2], words[4 * far + 3])


@cuda.jit(device=True)
def _split(words: Vector) -> Vector:
    """float32 as its nearest TF32, and the rest."""
    high = to_tf32(words)
    return join(high, as_fragment("float32", as_floats(words) - as_floats(high)))


@cuda.jit(device=True)
def _add_split(total: Vector, left: Vector, right: Vector) -> Vector:
    """An infinity's rest is NaN, and is left out. Tensor cores truncate as they add, so the total is not theirs."""
    rest = multiply_add("float32", zeros(ACCUMULATOR), _halves(left, 1), _halves(right, 0))
    rest = multiply_add("float32", rest, _halves(left, 0), _halves(right, 1))
    return total + multiply_add("float32", where(rest == rest, rest, 0.0), _halves(left, 0), _halves(right, 0))


def _on_tensor_cores(t: Tiling, blocks: int) -> tuple[Callable[..., None], Callable[..., None]]:
    dtype, tall, across, run, at = t.dtype, t.tall, t.across, t.own.run, locator(t.own)
    is_split, is_half, One = t.arithmetic == "split", t.own.run == 8, vector("float32")
    steps, depths = t.width // (2 * run), BLOCK // (2 * run)
    Lefts = registers(vector("int32", 8 if is_split else 4), tall)

    @cuda.jit(device=True)
    def factor(words: Vector) -> Vector:
        if is_half:
            return words
        if is_split:
            return _split(words)
        return to_tf32(words)

    @cuda.jit(device=True)
    def add(total: Vector, left: Vector, right: Vector) -> Vector:
        if is_split:
            return _add_split(total, left, right)
        return multiply_add(dtype, total, left, right)

    @cuda.jit(device=True)
    def multiply(scores: Registers, own: Pointer, tile: Pointer) -> None:
        """A right factor is read with its middle quarters swapped, as `mma.sync` pairs its registers."""
        lane, lefts = thread() % WARP, zeros(Lefts)
        for step in unroll(steps):
            for i in unroll(tall):
                lefts[i] = factor(load_fragment(at(own, lane % 16, lane // 16 * run, i * BLOCK, step * 2 * run)))
            for j in unroll(blocks):
                words = load_fragment(
                    at(tile, lane // 16 * 8 + lane % 8, lane // 8 % 2 * run, j * BLOCK, step * 2 * run)
                )
                right = factor(join(words[0], words[2], words[1], words[3]))
                for i in unroll(tall):
                    scores[i, j] = add(scores[i, j], lefts[i], right)

    @cuda.jit(device=True)
    def as_left(weights: Vector, depth: int) -> Vector:
        """In TF32 a thread would need another's weights. The depth may have any order, so the rows move instead."""
        if is_half:
            return as_fragment(dtype, weights)
        four = _halves(weights, depth)
        return factor(as_fragment(dtype, join(four[0], four[2], four[1], four[3])))

    @cuda.jit(device=True)
    def as_right(tile: Pointer, down: int, across: int) -> Vector:
        lane = thread() % WARP
        if is_half:
            words = load_fragment_transposed(at(tile, lane % 16, lane // 16 * run, down, across))
            return join(words[0], words[2], words[1], words[3])
        even, odd = at(tile, lane % 4 * 2, lane // 4, down, across), at(tile, lane % 4 * 2, lane // 4, down + 1, across)
        return factor(
            as_fragment(dtype, join(load(One, even), load(One, even + 8), load(One, odd), load(One, odd + 8)))
        )

    @cuda.jit(device=True)
    def accumulate(sums: Registers, weights: Registers, tile: Pointer, band: Band, row: int, other: int) -> None:
        lefts = zeros(Lefts)
        for j in unroll(blocks):
            for depth in unroll(depths):
                for i in unroll(tall):
                    lefts[i] = as_left(weights[i, j], depth)
                for e in unroll(across):
                    right = as_right(tile, j * BLOCK + depth * 8, e * BLOCK)
                    for i in unroll(tall):
                        sums[i, e] = add(sums[i, e], lefts[i], right)

    return multiply, accumulate


def _multiplier(t: Tiling, blocks: int) -> Callable[..., None]:
    tall, width, at, Run = t.tall, t.width, locator(t.own), vector(accumulator_dtype(t.dtype), _DEPTH)

    @cuda.jit(device=True)
    def multiply(scores: Registers, own: Pointer, tile: Pointer) -> None:
        row, column = thread() % WARP // 4, thread() % 4 * 2
        for k in range(0, width, _DEPTH):
            for i in unroll(tall):
                upper, lower = load(Run, at(own, row, k, i * BLOCK, 0)), load(Run, at(own, row, k, i * BLOCK + 8, 0))
                for j in unroll(blocks):
                    a = load(Run, at(tile, column, k, j * BLOCK, 0))
                    b = load(Run, at(tile, column, k, j * BLOCK + 1, 0))
                    c = load(Run, at(tile, column, k, j * BLOCK + 8, 0))
                    d = load(Run, at(tile, column, k, j * BLOCK + 9, 0))
                    for n in unroll(_DEPTH):
                        scores[i, j] += by_row(join(upper[n], lower[n])) * by_column(join(a[n], b[n], c[n], d[n]))

    return multiply


def _accumulator(t: Tiling, blocks: int) -> Callable[..., None]:
    tall, across, at, Pair = t.tall, t.across, locator(t.own), vector(accumulator_dtype(t.dtype), 2)

    @cuda.jit(device=True)
    def accumulate(sums: Registers, weights: Registers, tile: Pointer, band: Band, row: int, other: int) -> None:
        """The thread that has the weights of one of the tile's rows hands them to its quad.

        Pairs that do not meet are left out.
        """
        lane = thread() % WARP
        for j in unroll(blocks):
            for n in range(BLOCK):
                for i in unroll(tall):
                    four = where(n < 8, _halves(weights[i, j], 0), _halves(weights[i, j], 1))
                    two = where(n % 2 == 0, join(four[0], four[2]), join(four[1], four[3]))
                    weight = by_row(cuda.shfl_sync(FULL_MASK, two, lane // 4 * 4 + n % 8 // 2))
                    meeting = by_row(meets(band, my_rows(row + i * BLOCK), fill(Index, other + j * BLOCK + n)))
                    for e in unroll(across):
                        near = load(Pair, at(tile, n, lane % 4 * 2, j * BLOCK, e * BLOCK))
                        far = load(Pair, at(tile, n, lane % 4 * 2, j * BLOCK, e * BLOCK + 8))
                        sums[i, e] = where(meeting, sums[i, e] + weight * by_column(join(near, far)), sums[i, e])

    return accumulate


@functools.cache
def products(t: Tiling, blocks: int) -> Products:
    """For scores that are so many blocks across."""
    if t.arithmetic == "portable":
        return Products(_multiplier(t, blocks), _accumulator(t, blocks))
    multiply, accumulate = _on_tensor_cores(t, blocks)
    return Products(multiply, _accumulator(t, blocks) if t.is_careful else accumulate)
