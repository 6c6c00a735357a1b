"""Products of 16-bit integers, which are held two to a lane of an int32 tile.

The IR is the same for every target. LLVM makes it `vpdpwssd` where there is VNNI, `pmaddwd` on
other x86 processors, and `smull` with `addp` on NEON. Nothing saturates.
"""

from __future__ import annotations

from llvmlite import ir

from ..compiler.types import I1, I16, I32, Builder, Definition, Tile, call, constant, primitive, shuffle

Values = list[ir.Value]


@primitive
def pair_products(left: Tile, right: Tile) -> Definition:
    """In each lane, the product of the low halves plus the product of the high halves."""
    count = 2 * left.lanes

    def dot(b: Builder, *operands: ir.Value) -> ir.Value:
        wide = (b.sext(b.bitcast(value, ir.VectorType(I16, count)), ir.VectorType(I32, count)) for value in operands)
        products = b.mul(*wide)
        even, odd = (shuffle(b, products, products, range(first, count, 2)) for first in (0, 1))
        # This becomes a plain addition only after LLVM has reordered sums, which in LLVM 15 would hide the pattern.
        every_lane = constant(ir.VectorType(I1, left.lanes), 1)
        return call(b, f"llvm.vp.add.v{left.lanes}i32", left.vector, even, odd, every_lane, I32(left.lanes))

    return left, lambda b, xs, ys: [dot(b, x, y) for x, y in zip(xs, ys, strict=True)]


@primitive
def paired(tile: Tile) -> Definition:
    """An int32 tile of half the width, with columns `2 * i` and `2 * i + 1` as the halves of column `i`."""

    def pack(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
        both = shuffle(b, first, second, range(2 * tile.lanes))
        return b.bitcast(b.trunc(both, ir.VectorType(I16, 2 * tile.lanes)), tile.vector)

    def emit(b: Builder, values: Values) -> Values:
        return [pack(b, *pair) for pair in zip(values[::2], values[1::2], strict=True)]

    return Tile(tile.rows, tile.vectors // 2, tile.lanes, "int32"), emit
