"""Arithmetic on bytes, four to a 32-bit word."""

from __future__ import annotations

from llvmlite import ir

from ..compiler.conversion import SIGNS, cast
from ..compiler.emitter import Emitter, primitive
from ..compiler.types import I8, I32, Value, VectorType

QUAD = VectorType("int32", 4)


@primitive
def interleave(b: Emitter, *words: Value) -> Value:
    """Transpose three or four words: lane i of the result has byte i of each. A missing byte is arbitrary."""

    def permute(x: ir.Value, y: ir.Value, selector: int) -> ir.Value:
        return b.ptx("prmt.b32 $0, $1, $2, $3;", [I32], x, y, I32(selector))[0]

    w, x, *rest = (b.lanes_of(word.ir)[0] for word in words)
    near = [permute(w, x, selector) for selector in (0x5140, 0x7362)]
    if len(rest) == 1:
        picks = [(near[byte // 2], rest[0], (4 + byte) << 8 | (0x32 if byte % 2 else 0x10)) for byte in range(4)]
    else:
        far = [permute(rest[0], rest[1], selector) for selector in (0x5140, 0x7362)]
        picks = [(*halves, selector) for halves in zip(near, far, strict=True) for selector in (0x5410, 0x7632)]
    return Value(QUAD, b.vector_of([permute(*pick) for pick in picks]))


def dot_portably(b: Emitter, dtype: str, data: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    left, right = (b.bitcast(word, ir.VectorType(I8, 4)) for word in (data, weights))
    for product in b.lanes_of(b.mul(cast(b, left, dtype, "int32"), cast(b, right, "int8", "int32"))):
        total = b.add(total, product)
    return total


@primitive
def dot_add(b: Emitter, dtype: str, total: Value, data: Value, weights: Value) -> Value:
    """In each lane, `total` plus the four products of bytes of `dtype` in `data` and signed ones in `weights`."""
    lanes = zip(*(b.lanes_of(value.ir) for value in (data, weights, total)), strict=True)
    text = f"dp4a.{SIGNS[dtype]}32.s32 $0, $1, $2, $3;"
    sums = [b.ptx(text, [I32], *lane)[0] if b.level >= 75 else dot_portably(b, dtype, *lane) for lane in lanes]
    return Value(total.type, b.vector_of(sums))
