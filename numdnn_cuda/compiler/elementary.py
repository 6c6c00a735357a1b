"""exp, and the arithmetic in which the contract's formulas are compiled."""

from __future__ import annotations

import math

from llvmlite import ir
from numba import cuda

from numdnn.backend import Arithmetic

from .conversion import constant
from .emitter import Emitter, primitive, with_constants
from .operators import where
from .types import F32, Value, bits_of

LOG2_E = (1.44269502162933349609375, 1.925963033500011e-08)  # As two float32, whose sum it is.
LN_2 = (0.693147180369123816490, 1.90821492927058770002e-10)  # As two float64; the first has trailing zeros.
# Where exp has overflowed or vanished, log(2) in two parts, the terms of the series, and the format's places and bias.
_SERIES = {
    "float32": (105.0, (0.693145751953125, 1.428606820309417e-06), 8, 23, 127),
    "float64": (750.0, LN_2, 14, 52, 1023),
}


def fma(b: Emitter, x: ir.Value, y: ir.Value | float, z: ir.Value | float) -> ir.Value:
    y, z = (constant(x.type, v) if isinstance(v, float) else v for v in (y, z))
    return b.intrinsic(f"llvm.fma.v{x.type.count}f{32 if x.type.element == F32 else 64}", x.type, x, y, z)


def _clamp(b: Emitter, x: ir.Value, limit: float) -> ir.Value:
    for symbol, bound in (("<", constant(x.type, -limit)), (">", constant(x.type, limit))):
        x = b.select(b.fcmp_ordered(symbol, x, bound), bound, x)
    return x


def approximate(b: Emitter, name: str, x: ir.Value) -> ir.Value:
    return b.vector_of([b.ptx(f"{name}.approx.ftz.f32 $0, $1;", [F32], lane)[0] for lane in b.lanes_of(x)])


@with_constants("coefficients")
def polynomial(b: Emitter, x: Value, coefficients: tuple[float, ...]) -> Value:
    total = constant(x.ir.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(b, x.ir, total, coefficient)
    return Value(x.type, total)


@primitive
def exp(b: Emitter, x: Value) -> Value:
    """To a few units in the last place. A float32 result below the normal range is 0."""
    if x.type.dtype == "float32":
        # The hardware gives 2 ** t. What rounding took from t = x * log2(e) returns as a factor near 1.
        t = b.fmul(x.ir, constant(x.ir.type, LOG2_E[0]))
        lost = fma(b, x.ir, LOG2_E[1], fma(b, x.ir, LOG2_E[0], b.fneg(t)))
        # For a huge t it is anything, even NaN, and must become positive and finite. `abs` costs no instruction.
        factor = b.intrinsic(f"llvm.fabs.v{x.type.lanes}f32", lost.type, fma(b, lost, math.log(2), 1.0))
        factor = b.intrinsic(f"llvm.minnum.v{x.type.lanes}f32", lost.type, factor, constant(lost.type, 2.0))
        return Value(x.type, b.fmul(approximate(b, "ex2", t), factor))
    return exp_by_series.emit(b, x)


@primitive
def exp_by_series(b: Emitter, x: Value) -> Value:
    """To about one unit in the last place, down to the subnormals. In float32 it takes twice the instructions."""
    limit, ln_2, terms, places, bias = _SERIES[x.type.dtype]
    rounder = 1.5 * 2.0**places  # Adding it leaves the nearest integer in the low bits.
    bounded, integers = _clamp(b, x.ir, limit), ir.VectorType(ir.IntType(bits_of(x.ir.type.element)), x.type.lanes)
    rounded = fma(b, bounded, 1 / math.log(2), rounder)
    n = b.fsub(rounded, constant(x.ir.type, rounder))
    rest = Value(x.type, fma(b, n, -ln_2[1], fma(b, n, -ln_2[0], bounded)))
    result = polynomial.emit(b, rest, tuple(1 / math.factorial(k) for k in range(terms))).ir
    power = b.sub(b.bitcast(rounded, integers), b.bitcast(constant(x.ir.type, rounder), integers))
    first = b.ashr(power, constant(integers, 1))
    for part in (first, b.sub(power, first)):  # In two factors, so that each is a normal number.
        bits = b.shl(b.add(part, constant(integers, bias)), constant(integers, places))
        result = b.fmul(result, b.bitcast(bits, x.ir.type))
    return Value(x.type, result)


def arithmetic(dtype: str) -> Arithmetic:
    return Arithmetic(dtype, cuda.jit(device=True), where, exp, polynomial)
