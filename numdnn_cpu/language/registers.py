"""A hint for LLVM's register allocator, which emits no instruction."""

from __future__ import annotations

from llvmlite import ir

from numdnn.backend import ITEMSIZES

from ..compiler.types import Builder, Definition, Tile, primitive
from ..variants import Target


def _register(target: Target) -> tuple[int, str]:
    """The bytes in a vector register, and what inline assembly calls one."""
    if target.architecture == "aarch64":
        return 16, "w"
    return (64, "v") if "avx512f" in target.features else (32 if "avx" in target.features else 16, "x")


@primitive
def settled(tile: Tile) -> Definition:
    """The same values. After a loop, this keeps later copies of them from being made in each of its steps."""

    def emit(b: Builder, values: list[ir.Value]) -> list[ir.Value]:
        width, letter = _register(b.target)
        if tile.lanes * ITEMSIZES[tile.element] != width:
            return values  # The tile of another variant.
        signature = ir.FunctionType(values[0].type, [values[0].type])
        return [b.asm(signature, "", f"={letter},0", [value], side_effect=False) for value in values]

    return tile, emit
