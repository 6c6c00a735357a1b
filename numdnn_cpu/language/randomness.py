"""Counter-based random numbers: mixing the bits of a counter, with products that wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ..compiler.types import I32, Builder, Definition, Integer, Tile, primitive, spread

Mixing = Sequence[tuple[int, int]]  # Rounds of `x = (x ^ x >> shift) * factor`.


def _mixed(b: Builder, x: ir.Value, count: ir.Value, step: int, mixing: Mixing, bits: int) -> ir.Value:
    x = b.add(x, b.mul(count, x.type(step)))
    for shift, factor in mixing:
        x = b.mul(b.xor(x, b.lshr(x, x.type(shift))), x.type(factor))
    return b.lshr(x, x.type(x.type.width - bits))


def generator(step: int, mixing: Mixing, bits: int, width: int = 64) -> Callable[..., Any]:
    """Makes `draw(seed, count)`: the top `bits` of `seed + count * step`, mixed in `width` bits."""

    def emit(b: Builder, seed: ir.Value, count: ir.Value) -> ir.Value:
        kind = ir.IntType(width)
        return b.zext(_mixed(b, b.trunc(seed, kind), b.trunc(count, kind), step, mixing, bits), seed.type)

    def draw(seed: Integer, count: Integer) -> Definition:
        return types.int64, emit

    return primitive(draw)


@primitive
def top_of_product(words: Tile, factor: Integer, bits: Integer) -> Definition:
    """The top `bits` of each int32 lane times `factor`."""

    def emit(b: Builder, vectors: list[ir.Value], factor: ir.Value, bits: ir.Value) -> list[ir.Value]:
        by, shift = (spread(b, b.trunc(x, I32), words.lanes) for x in (factor, b.sub(bits.type(32), bits)))
        return [b.lshr(b.mul(x, by), shift) for x in vectors]

    return words, emit
