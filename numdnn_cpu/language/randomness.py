"""Counter-based random numbers: mixing the bits of a counter, with products that wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ..compiler.types import I32, Builder, Definition, Integer, Tile, constant, primitive, spread

Mixing = Sequence[tuple[int, int]]  # Rounds of `x = (x ^ x >> shift) * factor`.


def _mixed(b: Builder, x: ir.Value, count: ir.Value, step: int, mixing: Mixing, bits: int) -> ir.Value:
    def number(value: int) -> ir.Constant:
        return constant(x.type, value) if isinstance(x.type, ir.VectorType) else x.type(value)

    x = b.add(x, b.mul(count, number(step)))
    for shift, factor in mixing:
        x = b.mul(b.xor(x, b.lshr(x, number(shift))), number(factor))
    return b.lshr(x, number(getattr(x.type, "element", x.type).width - bits))


def generator(step: int, mixing: Mixing, bits: int) -> Callable[..., Any]:
    """Makes `draw(seed, count)`: the top `bits` of `seed + count * step`, mixed. It takes int64 or int32 tiles."""

    def draw(seed: Any, count: Integer) -> Definition:
        def in_each_lane(b: Builder, seeds: list[ir.Value], count: ir.Value) -> list[ir.Value]:
            return [_mixed(b, x, spread(b, b.trunc(count, I32), seed.lanes), step, mixing, bits) for x in seeds]

        if isinstance(seed, Tile):
            return seed, in_each_lane
        return types.int64, lambda b, x, count: _mixed(b, x, count, step, mixing, bits)

    return primitive(draw)
