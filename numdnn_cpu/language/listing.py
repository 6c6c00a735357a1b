"""From the bits of a condition to a list of the lanes in which it holds."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ..compiler.types import (
    I1,
    I32,
    I64,
    Builder,
    Definition,
    PointerType,
    Tile,
    call,
    has_mask_registers,
    primitive,
    spread,
)


@primitive
def list_bits(tile: Tile, target: PointerType, bits: Any, first: Any) -> Definition:
    """Store `first + lane`, as int32, for each lane whose bit is set, and return how many. It may fill a vector."""
    vector = ir.VectorType(I32, tile.lanes)

    def emit(b: Builder, _: Any, rows: list[ir.Value], bits: ir.Value, first: ir.Value) -> ir.Value:
        count, start = I64(0), b.trunc(first, I32)
        if not has_mask_registers(b) or tile.lanes != 16:
            for lane in range(tile.lanes):
                b.store(b.add(start, I32(lane)), b.gep(rows[0], [count]))
                count = b.add(count, b.and_(b.lshr(bits, I64(lane)), I64(1)))
            return count
        mask = b.trunc(bits, ir.IntType(tile.lanes))
        numbers = b.add(spread(b, start, tile.lanes), vector(list(range(tile.lanes))))
        chosen = b.bitcast(mask, ir.VectorType(I1, tile.lanes))
        listed = call(b, "llvm.x86.avx512.mask.compress.v16i32", vector, numbers, numbers, chosen)
        b.store(listed, b.bitcast(rows[0], vector.as_pointer()), align=4)
        return b.zext(b.ctpop(mask), I64)

    return types.int64, emit
