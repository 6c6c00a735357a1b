"""Loading elements that are not adjacent."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ..compiler.conversions import convert
from ..compiler.types import ELEMENTS, I32, I64, Builder, Definition, PointerType, Tile, primitive


@primitive
def gather(tile: Tile, base: PointerType, offsets: PointerType) -> Definition:
    """One row, whose column `c` is `base[offsets[c]]`.

    Each lane is a load of its own. x86's gather instructions take several times as long on AMD's processors.
    """

    def emit(b: Builder, _: Any, origin: list[ir.Value], table: list[ir.Value]) -> list[ir.Value]:
        def vector_at(column: int) -> ir.Value:
            values = ir.VectorType(ELEMENTS[base.element], tile.lanes)(ir.Undefined)
            for lane in range(tile.lanes):
                offset = b.load(b.gep(table[0], [I64(column + lane)]))
                values = b.insert_element(values, b.load(b.gep(origin[0], [offset]), align=1), I32(lane))
            return convert(b, values, base.element, tile.element)

        return [vector_at(column) for column in range(0, tile.columns, tile.lanes)]

    return tile, emit
