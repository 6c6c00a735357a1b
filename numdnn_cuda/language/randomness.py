"""Counter-based random numbers: mixing the bits of a counter, with products that wrap."""

from __future__ import annotations

from collections.abc import Sequence

from ..compiler.conversion import constant, promote, type_of
from ..compiler.emitter import Emitter, primitive
from ..compiler.types import Value


def generator(step: int, mixing: Sequence[tuple[int, int]], bits: int) -> primitive:
    """Makes `draw(seed, count)`: the top `bits` of `seed + count * step`, after each `(x ^ x >> shift) * factor`."""

    def draw(b: Emitter, seed: Value, count: Value) -> Value:
        dtype, lanes, (x, steps) = promote(b, seed, count)
        x = b.add(x, b.mul(steps, constant(x.type, step)))
        for shift, factor in mixing:
            x = b.mul(b.xor(x, b.lshr(x, constant(x.type, shift))), constant(x.type, factor))
        return Value(type_of(dtype, lanes), b.lshr(x, constant(x.type, int(dtype.removeprefix("int")) - bits)))

    return primitive(draw)


@primitive
def times(b: Emitter, left: Value, right: Value) -> Value:
    """A product that wraps. LLVM may take `*` never to overflow."""
    dtype, lanes, operands = promote(b, left, right)
    return Value(type_of(dtype, lanes), b.mul(*operands))
