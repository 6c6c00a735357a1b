"""Loading elements that are not adjacent."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ..compiler.conversions import convert
from ..compiler.types import ELEMENTS, I32, I64, Builder, Definition, PointerType, Tile, call, constant, primitive


@primitive
def gather(tile: Tile, base: PointerType, offsets: PointerType) -> Definition:
    """One row, whose column `c` is `base[offsets[c]]`, or zero where that int32 is negative."""
    element, integers = ELEMENTS[base.element], ir.VectorType(I32, tile.lanes)
    vector, name = ir.VectorType(element, tile.lanes), f"v{tile.lanes}{element.intrinsic_name}"

    def emit(b: Builder, _: Any, origin: list[ir.Value], table: list[ir.Value]) -> list[ir.Value]:
        def vector_at(column: int) -> ir.Value:
            own = b.load(b.bitcast(b.gep(table[0], [I64(column)]), integers.as_pointer()), align=1)
            addresses = b.gep(origin[0], [I32(0)])  # llvmlite knows no vector of indices.
            addresses.indices, addresses.type = [own], ir.VectorType(origin[0].type, tile.lanes)
            inside = b.icmp_signed(">=", own, constant(integers, 0))
            values = call(
                b, f"llvm.masked.gather.{name}.v{tile.lanes}p0", vector, addresses, I32(1), inside, vector(None)
            )
            return convert(b, values, base.element, tile.element)

        return [vector_at(column) for column in range(0, tile.columns, tile.lanes)]

    return tile, emit
