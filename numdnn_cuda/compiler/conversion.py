"""Conversions between dtypes, and the promotion of mixed operands."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba.core import types

from numdnn.backend import FLOAT8
from numdnn.backend.problems.quantized import LARGEST_FLOAT8, RANGES, ROUNDER

from .emitter import Emitter
from .types import ELEMENTS, F32, HALVES, I8, I16, I32, Mistake, Value, VectorType, bits_of, described, is_a, is_scalar

SIGNS = {"int8": "s", "uint8": "u"}  # As PTX writes them.
_RANKS = ("bool", "uint8", "int8", "int32", "int64", "float32", "float64")


def dtype_of(value: Value) -> str:
    if is_a(value, VectorType):
        return value.type.dtype
    if is_scalar(value):
        return value.type.name
    raise Mistake(f"{described(value)} is not a number or a vector")


def type_of(dtype: str, lanes: int | None) -> Any:
    """A vector's type, or with None for `lanes`, a scalar's."""
    return VectorType(dtype, lanes) if lanes else types.boolean if dtype == "bool" else getattr(types, dtype)


def lanes_in(value: Value) -> int | None:
    return value.type.lanes if is_a(value, VectorType) else None


def stretch(b: Emitter, value: Value, dtype: str, lanes: int | None) -> ir.Value:
    """`value` as `lanes` of `dtype`. It has that many, or one, or is a scalar."""
    converted, has = cast(b, value.ir, dtype_of(value), dtype), lanes_in(value)
    if lanes is None or has == lanes:
        return converted
    if has not in (None, 1):
        raise Mistake(f"{value.type} does not stretch to {lanes} lanes")
    return b.vector_of([b.lanes_of(converted)[0] if has else converted] * lanes)


def promote(b: Emitter, *values: Value) -> tuple[str, int | None, list[ir.Value]]:
    """The operands in one type. Vectors decide it, and scalars follow them."""
    vectors = [value for value in values if lanes_in(value)]
    dtype = max(map(dtype_of, vectors or values), key=_RANKS.index)
    lanes = max((value.type.lanes for value in vectors), default=None)
    return dtype, lanes, [stretch(b, value, dtype, lanes) for value in values]


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(kind: ir.Type, number: float) -> ir.Constant:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def cast(b: Emitter, value: ir.Value, source: str, target: str) -> ir.Value:
    """A scalar or vector in another dtype, rounded once, to nearest even. Half types are vectors of bits."""
    if source == target:
        return value
    if source == FLOAT8:
        return cast(b, _widen_float8(b, value), "float32", target)
    if target == FLOAT8:
        return (_pack_float8 if b.level >= 90 else narrow_to_float8)(b, cast(b, value, source, "float32"))
    if source in HALVES:
        return cast(b, _widen(b, value, source), "float32", target)
    if target in HALVES:
        single = _round_to_odd(b, value) if source == "float64" else cast(b, value, source, "float32")
        return _narrow(b, single, target)
    if target in RANGES and source == "float32":
        return _saturate(b, value, target)
    kind, unsigned = _like(value, ELEMENTS[target]), source in ("uint8", "bool")
    wider = bits_of(ELEMENTS[target]) > bits_of(ELEMENTS[source])
    if source.startswith("float"):
        return (b.fptosi if "int" in target else b.fpext if wider else b.fptrunc)(value, kind)
    if target.startswith("float"):
        return (b.uitofp if unsigned else b.sitofp)(value, kind)
    return (b.trunc if not wider else b.zext if unsigned else b.sext)(value, kind)


def _saturate(b: Emitter, value: ir.Value, dtype: str) -> ir.Value:
    """Floats as the nearest bytes, and NaN as 0. From sm_86, ptxas makes one instruction of each pair's three."""
    if b.level < 75:
        value = b.select(b.fcmp_unordered("uno", value, value), constant(value.type, 0.0), value)
        for relation, bound in zip("><", (constant(value.type, float(end)) for end in RANGES[dtype]), strict=True):
            value = b.select(b.fcmp_ordered(relation, value, bound), value, bound)
        return b.trunc(b.bitcast(b.fadd(value, constant(value.type, ROUNDER)), _like(value, I32)), _like(value, I8))
    items = [b.ptx("cvt.rni.s32.f32 $0, $1;", [I32], item)[0] for item in b.lanes_of(value)]
    text, words = f"cvt.pack.sat.{SIGNS[dtype]}8.s32.b32 $0, $1, $2, $3;", []
    for first in range(0, len(items), 4):
        quad, word = items[first : first + 4], I32(0)
        for low, high in reversed(list(zip(quad[::2], [*quad[1::2], I32(0)], strict=False))):
            (word,) = b.ptx(text, [I32], high, low, word)
        words.append(word)
    packed = b.vector_of(words) if len(items) >= 4 else b.trunc(words[0], ir.IntType(8 * len(items)))
    return b.bitcast(packed, _like(value, I8))


def _widen(b: Emitter, bits: ir.Value, dtype: str) -> ir.Value:
    if dtype == "float16":
        return b.fpext(b.bitcast(bits, _like(bits, ir.HalfType())), _like(bits, F32))
    if bits.type.count % 2:
        wide = b.zext(bits, _like(bits, I32))
        return b.bitcast(b.shl(wide, constant(wide.type, 16)), _like(bits, F32))
    words = b.lanes_of(b.bitcast(bits, ir.VectorType(I32, bits.type.count // 2)))
    halves = [half for word in words for half in (b.shl(word, I32(16)), b.and_(word, I32(-0x10000)))]
    return b.vector_of([b.bitcast(half, F32) for half in halves])


def _narrow(b: Emitter, value: ir.Value, dtype: str) -> ir.Value:
    kind, name = _like(value, I16), {"float16": "f16", "bfloat16": "bf16"}[dtype]
    if b.level >= 80:
        items = b.lanes_of(value)
        if len(items) % 2:
            return b.vector_of([b.ptx(f"cvt.rn.{name}.f32 $0, $1;", [I16], item)[0] for item in items])
        pairs = zip(items[1::2], items[::2], strict=True)
        return b.bitcast(b.vector_of([b.ptx(f"cvt.rn.{name}x2.f32 $0, $1, $2;", [I32], *p)[0] for p in pairs]), kind)
    return narrow_portably(b, value, dtype)


def narrow_portably(b: Emitter, value: ir.Value, dtype: str) -> ir.Value:
    kind = _like(value, I16)
    if dtype == "float16":
        return b.bitcast(b.fptrunc(value, _like(value, ir.HalfType())), kind)
    bits = b.bitcast(value, _like(value, I32))
    one, shift, almost_half = (constant(bits.type, number) for number in (1, 16, 0x7FFF))
    rounded = b.lshr(b.add(b.add(bits, almost_half), b.and_(b.lshr(bits, shift), one)), shift)
    return b.trunc(b.select(b.fcmp_unordered("uno", value, value), almost_half, rounded), kind)  # 0x7FFF is NaN.


def _widen_float8(b: Emitter, byte: ir.Value) -> ir.Value:
    """Its fields go to their places in a float32, where a subnormal stays one, and a product mends the bias."""
    bits = b.sext(byte, words := _like(byte, I32))
    small = b.bitcast(b.and_(b.shl(bits, constant(words, 20)), constant(words, ~0x78000000)), _like(byte, F32))
    is_nan = b.icmp_signed("==", b.or_(bits, constant(words, -0x80)), constant(words, -1))
    return b.fmul(small, b.select(is_nan, constant(small.type, math.nan), constant(small.type, 2.0**120)))


def _pack_float8(b: Emitter, value: ir.Value) -> ir.Value:
    items = b.lanes_of(value)
    pairs = zip([*items[1::2], F32(0)], items[::2], strict=False)
    halves = [b.ptx("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", [I16], *pair)[0] for pair in pairs]
    return b.bitcast(b.vector_of(halves) if len(items) > 1 else b.trunc(halves[0], I8), _like(value, I8))


def narrow_to_float8(b: Emitter, value: ir.Value) -> ir.Value:
    """It saturates. A normal result is rounded in its bits, and a subnormal one by a sum with the same last place."""
    bits, reals = b.bitcast(value, words := _like(value, I32)), value.type
    size = b.bitcast(b.and_(bits, constant(words, 2**31 - 1)), reals)
    odd = b.and_(b.lshr(bits, constant(words, 20)), constant(words, 1))
    code = b.lshr(
        b.add(b.add(b.bitcast(size, words), odd), constant(words, 0x7FFFF - (120 << 23))), constant(words, 20)
    )
    for relation, bound, other in (
        ("<", 2.0**-6, b.bitcast(b.fadd(size, constant(reals, 2.0**14)), words)),
        (">", LARGEST_FLOAT8, constant(words, 0x7E)),
    ):
        code = b.select(b.fcmp_ordered(relation, size, constant(reals, bound)), other, code)
    code = b.select(b.fcmp_unordered("uno", value, value), constant(words, 0x7F), code)
    return b.trunc(b.or_(code, b.and_(b.lshr(bits, constant(words, 24)), constant(words, 0x80))), _like(value, I8))


def _round_to_odd(b: Emitter, value: ir.Value) -> ir.Value:
    """float64 to a float32 that keeps enough for a second rounding to give the nearest half."""
    single = b.fptrunc(value, _like(value, F32))
    back, bits = b.fpext(single, value.type), b.bitcast(single, _like(value, I32))
    negative = b.fcmp_ordered("<", value, constant(value.type, 0.0))
    overshot = b.select(negative, b.fcmp_ordered("<", back, value), b.fcmp_ordered(">", back, value))
    bits = b.or_(b.sub(bits, b.zext(overshot, bits.type)), b.zext(b.fcmp_ordered("!=", back, value), bits.type))
    return b.bitcast(bits, single.type)
