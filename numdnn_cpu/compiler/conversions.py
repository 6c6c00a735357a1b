"""Conversion between element types, in registers. Every narrowing rounds once, to nearest even."""

from __future__ import annotations

from llvmlite import ir

from numdnn.backend import FLOAT8
from numdnn.backend.problems.quantized import LARGEST_FLOAT8, RANGES, ROUNDER

from .types import ELEMENTS, F32, F64, I8, I16, I32, Builder, call, constant

_HALVES, _UNSIGNED = ("float16", "bfloat16"), ("uint8", "bool")
_SIGN, _MAGNITUDE, _INFINITY = -(2**31), 2**31 - 1, 0x7F80_0000  # Bits of a float32.
_REBIAS = (127 - 15) << 23  # The difference of the two exponents' biases.
_SMALLEST_NORMAL_HALF = 2.0**-14


def convert(builder: Builder, vector: ir.Value, source: str, target: str) -> ir.Value:
    """A vector of `source` as one of `target`. Half types are 16-bit integers to LLVM."""
    if source == target:
        return vector
    if source == FLOAT8:
        return convert(builder, _widen_float8(builder, vector), "float32", target)
    if target == FLOAT8:
        return _narrow_float8(builder, convert(builder, vector, source, "float32"))
    if source in _HALVES:
        widen = _widen_bfloat16 if source == "bfloat16" else _widen_float16
        return convert(builder, widen(builder, vector), "float32", target)
    if target in _HALVES:
        single = _round_to_odd(builder, vector) if source == "float64" else convert(builder, vector, source, "float32")
        return (_narrow_bfloat16 if target == "bfloat16" else _narrow_float16)(builder, single)
    if source == "float32" and target in RANGES:
        return _saturate(builder, vector, target)
    result = _like(vector, ELEMENTS[target])
    if source.startswith("float"):
        return {"float64": builder.fpext, "float32": builder.fptrunc}.get(target, builder.fptosi)(vector, result)
    if target.startswith("float"):
        return (builder.uitofp if source in _UNSIGNED else builder.sitofp)(vector, result)
    if ELEMENTS[target].width < ELEMENTS[source].width:
        return builder.trunc(vector, result)
    return (builder.zext if source in _UNSIGNED else builder.sext)(vector, result)


def _like(vector: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, vector.type.count)


def _saturate(b: Builder, single: ir.Value, dtype: str) -> ir.Value:
    """The nearest bytes. Rounding leaves them in the low bits."""
    for relation, bound in zip("><", (constant(single.type, float(end)) for end in RANGES[dtype]), strict=True):
        single = b.select(b.fcmp_ordered(relation, single, bound), single, bound)
    return b.trunc(b.bitcast(b.fadd(single, constant(single.type, ROUNDER)), _like(single, I32)), _like(single, I8))


def _has_float16(builder: Builder) -> bool:
    """Without the instructions, LLVM would call a run-time library for each lane."""
    return not {"f16c", "neon"}.isdisjoint(builder.target.features)


def _widen_bfloat16(b: Builder, half: ir.Value) -> ir.Value:
    words = _like(half, I32)
    return b.bitcast(b.shl(b.zext(half, words), constant(words, 16)), _like(half, F32))


def _narrow_bfloat16(b: Builder, single: ir.Value) -> ir.Value:
    words = _like(single, I32)
    bits = b.bitcast(single, words)
    odd = b.and_(b.lshr(bits, constant(words, 16)), constant(words, 1))
    rounded = b.add(b.add(bits, constant(words, 0x7FFF)), odd)
    bits = b.select(b.fcmp_unordered("uno", single, single), b.or_(bits, constant(words, 0x40_0000)), rounded)
    return b.trunc(b.lshr(bits, constant(words, 16)), _like(single, I16))


def _widen_float16(b: Builder, half: ir.Value) -> ir.Value:
    words, singles = _like(half, I32), _like(half, F32)
    if _has_float16(b):
        return b.fpext(b.bitcast(half, _like(half, ir.HalfType())), singles)
    bits = b.sext(half, words)
    magnitude = b.and_(bits, constant(words, 0x7FFF))
    normal = b.add(b.shl(magnitude, constant(words, 13)), constant(words, _REBIAS))
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, singles), constant(singles, 2.0**-24)), words)
    result = b.select(b.icmp_signed("<", magnitude, constant(words, 0x0400)), subnormal, normal)
    special = b.or_(normal, constant(words, _INFINITY))
    result = b.select(b.icmp_signed(">=", magnitude, constant(words, 0x7C00)), special, result)
    return b.bitcast(b.or_(result, b.and_(bits, constant(words, _SIGN))), singles)


def _narrow_float16(b: Builder, single: ir.Value) -> ir.Value:
    words, halves = _like(single, I32), _like(single, I16)
    if _has_float16(b):
        return b.bitcast(b.fptrunc(single, _like(single, ir.HalfType())), halves)
    bits = b.bitcast(single, words)
    magnitude = b.and_(bits, constant(words, _MAGNITUDE))
    size = b.bitcast(magnitude, single.type)
    odd = b.and_(b.lshr(magnitude, constant(words, 13)), constant(words, 1))
    normal = b.lshr(b.add(b.add(magnitude, constant(words, 0xFFF - _REBIAS)), odd), constant(words, 13))
    # The last place of 0.5 is the smallest subnormal half, so the addition does the rounding.
    half = constant(single.type, 0.5)
    subnormal = b.sub(b.bitcast(b.fadd(size, half), words), b.bitcast(half, words))
    result = b.select(b.fcmp_ordered("<", size, constant(single.type, _SMALLEST_NORMAL_HALF)), subnormal, normal)
    result = b.select(b.fcmp_ordered(">=", size, constant(single.type, 2.0**16)), constant(words, 0x7C00), result)
    result = b.select(b.fcmp_unordered("uno", size, size), constant(words, 0x7E00), result)
    return b.trunc(b.or_(result, b.lshr(b.and_(bits, constant(words, _SIGN)), constant(words, 16))), halves)


def _widen_float8(b: Builder, byte: ir.Value) -> ir.Value:
    """With its fields in their places in a float16, it is 256 times too small. All ones are NaN."""
    bits = b.sext(byte, halves := _like(byte, I16))
    half = b.and_(b.shl(bits, constant(halves, 7)), constant(halves, ~0x4000))
    is_nan = b.icmp_signed("==", b.and_(bits, constant(halves, 0x7F)), constant(halves, 0x7F))
    single = _widen_float16(b, b.select(is_nan, constant(halves, 0x7E00), half))
    return b.fmul(single, constant(single.type, 256.0))


def _narrow_float8(b: Builder, single: ir.Value) -> ir.Value:
    """It saturates. Adding a power of two whose last place is the result's does the rounding, and counts the steps."""
    bits = b.bitcast(single, words := _like(single, I32))
    size, largest = (
        b.bitcast(b.and_(bits, constant(words, _MAGNITUDE)), single.type),
        constant(single.type, LARGEST_FLOAT8),
    )
    size = b.select(b.fcmp_ordered("<", size, largest), size, largest)
    exponent, lowest = b.lshr(b.bitcast(size, words), constant(words, 23)), constant(words, 127 - 6)
    exponent = b.select(b.icmp_signed(">", exponent, lowest), exponent, lowest)
    rounder = b.shl(b.add(exponent, constant(words, 20)), constant(words, 23))
    steps = b.sub(b.bitcast(b.fadd(size, b.bitcast(rounder, single.type)), words), rounder)
    code = b.add(steps, b.shl(b.sub(exponent, lowest), constant(words, 3)))
    code = b.select(b.fcmp_unordered("uno", single, single), constant(words, 0x7F), code)
    return b.trunc(b.or_(code, b.and_(b.lshr(bits, constant(words, 24)), constant(words, 0x80))), _like(single, I8))


def _round_to_odd(b: Builder, double: ir.Value) -> ir.Value:
    """A float32 whose last bit is set if it is inexact, so that rounding it again is like rounding once."""
    words, doubles = _like(double, I32), _like(double, F64)
    single = b.fptrunc(double, _like(double, F32))
    back = b.fpext(single, doubles)
    sizes = (call(b, f"llvm.fabs.v{doubles.count}f64", doubles, value) for value in (back, double))
    truncated = b.sub(b.bitcast(single, words), b.zext(b.fcmp_ordered(">", *sizes), words))
    return b.bitcast(b.or_(truncated, b.zext(b.fcmp_ordered("!=", back, double), words)), single.type)
