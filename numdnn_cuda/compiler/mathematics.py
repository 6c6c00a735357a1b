"""The `math` module, for numbers and for vectors. libdevice is a part of the toolkit, so these are our own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numdnn.backend import Elementary

from .conversion import constant, dtype_of, lanes_in, type_of
from .elementary import LN_2, arithmetic, exp, polynomial
from .emitter import Emitter, Primitive, primitive
from .operators import where
from .types import Mistake, Value, VectorType, bits_of, described, is_scalar

_SMALL, _LIFT = 2.0**-100, 64  # A number below the first is normal once it is multiplied by 2 ** the second.
_LIFTED = 2.0**_LIFT
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13))
_ERF_SERIES_RANGE = 0.5  # Beyond it, 1 - erfc(x) cancels little.
_ROOT_2 = math.sqrt(2)


def _llvm(name: str) -> Primitive:
    def emit(b: Emitter, x: Value, *others: Value) -> Value:
        full_name = f"llvm.{name}.v{x.type.lanes}f{x.type.dtype[-2:]}"
        return Value(x.type, b.intrinsic(full_name, x.ir.type, x.ir, *(other.ir for other in others)))

    return Primitive(emit)


_copysign = _llvm("copysign")


@primitive
def split(b: Emitter, x: Value) -> tuple[Value, Value]:
    """A positive, normal number as `m * 2 ** e`, with `m` within a factor of √2 of 1."""
    width = bits_of(x.ir.type.element)
    integers = ir.VectorType(ir.IntType(width), x.type.lanes)
    places, bits = constant(integers, 23 if width == 32 else 52), b.bitcast(x.ir, integers)
    power = b.ashr(b.sub(bits, b.bitcast(constant(x.ir.type, 1 / _ROOT_2), integers)), places)
    mantissa = b.bitcast(b.sub(bits, b.shl(power, places)), x.ir.type)
    return Value(x.type, mantissa), Value(x.type, b.sitofp(power, x.ir.type))


@functools.cache
def _derived(dtype: str) -> dict[str, Callable[..., Any]]:
    """Functions of vectors, each good to a few units in the last place."""
    _, _, expm1, log1p_near_0, tanh, normal_cdf = Elementary.derive(arithmetic(dtype))
    ln_2_high, ln_2_low = LN_2

    def parts_of_log(x: Any) -> Any:
        mantissa, power = split(where(x < _SMALL, x * _LIFTED, x))
        rest = where(x < math.inf, log1p_near_0(mantissa - 1.0), x)
        return where(x < _SMALL, power - _LIFT, power), where(x > 0.0, rest, where(x == 0.0, -math.inf, x * math.nan))

    def log(x: Any) -> Any:
        power, rest = parts_of_log(x)
        return power * ln_2_high + (rest + power * ln_2_low)

    def log2(x: Any) -> Any:
        power, rest = parts_of_log(x)
        return power + rest / (ln_2_high + ln_2_low)

    def log1p(x: Any) -> Any:
        return where(abs(x) < 0.25, log1p_near_0(x), log(x + 1.0))

    def erf(x: Any) -> Any:
        far = _copysign(1.0 - 2.0 * normal_cdf(abs(x) * -_ROOT_2), x)
        return where(abs(x) < _ERF_SERIES_RANGE, x * polynomial(x * x, _ERF_SERIES), far)

    return {"log": log, "log2": log2, "log1p": log1p, "expm1": expm1, "tanh": tanh, "erf": erf}


def _on_floats(name: str, function: Callable[..., Any] | None = None) -> Primitive:
    """Numbers become vectors of one lane for the call, and integers become float64."""

    def emit(b: Emitter, *operands: Value) -> Value:
        dtype = "float32" if all(dtype_of(operand) == "float32" for operand in operands) else "float64"
        if numbers := all(map(is_scalar, operands)):
            reals = (b.frontend.convert(b.builder, operand, type_of(dtype, None)) for operand in operands)
            operands = tuple(Value(VectorType(dtype, 1), b.vector_of([real.ir])) for real in reals)
        elif any(operand.type != VectorType(dtype, lanes_in(operands[0]) or 1) for operand in operands):
            raise Mistake(f"math.{name} takes numbers, or vectors of one float type, not {described(operands)}")
        result = b.frontend.call(b.builder, function or _derived(dtype)[name], operands)
        return Value(type_of(result.type.dtype, None), b.lanes_of(result.ir)[0]) if numbers else result

    return Primitive(emit)


_GIVEN: dict[str, Any] = {
    "exp": exp,
    "copysign": _copysign,
    **{name: _llvm(name) for name in ("sqrt", "fabs", "floor", "ceil", "trunc")},
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
MATH = {getattr(math, name): _on_floats(name, _GIVEN.get(name)) for name in (*_GIVEN, *_derived("float32"))}
