"""What lies between two products, when the results of one stay in registers as the factors of the next."""

from __future__ import annotations

import math

from llvmlite import ir

from ..compiler.conversion import cast, constant, promote
from ..compiler.elementary import approximate, exp, fma
from ..compiler.emitter import Emitter, primitive
from ..compiler.types import I16, I32, Value, VectorType
from .tensor_cores import ACCUMULATOR, FRAGMENT


@primitive
def as_fragment(b: Emitter, dtype: str, values: Value) -> Value:
    """16 bytes of float32 lanes rounded to `dtype`. In halves, an accumulator becomes the left factor of a product.

    A fragment stays as it is.
    """
    if values.type == FRAGMENT:
        return values
    return Value(FRAGMENT, b.bitcast(cast(b, values.ir, "float32", dtype), FRAGMENT.llvm))


@primitive
def as_accumulator(b: Emitter, dtype: str, fragment: Value) -> Value:
    """The inverse, for halves."""
    return Value(ACCUMULATOR, cast(b, b.bitcast(fragment.ir, ir.VectorType(I16, 8)), dtype, "float32"))


@primitive
def as_floats(b: Emitter, fragment: Value) -> Value:
    """The float32 that it holds."""
    kind = VectorType("float32", 4)
    return Value(kind, b.bitcast(fragment.ir, kind.llvm))


@primitive
def fused(b: Emitter, x: Value, factor: Value, term: Value) -> Value:
    """`x * factor + term`, rounded once. It never merges with the arithmetic that follows."""
    return Value(x.type, fma(b, *promote(b, x, factor, term)[2]))


@primitive
def exp2(b: Emitter, x: Value) -> Value:
    """One instruction in float32, where a result below the normal range is 0."""
    if x.type.dtype == "float32":
        return Value(x.type, approximate(b, "ex2", x.ir))
    return exp.emit(b, Value(x.type, b.fmul(x.ir, constant(x.ir.type, math.log(2)))))


@primitive
def afresh(b: Emitter, value: Value) -> Value:
    """The same int32, which LLVM knows nothing of. So what is made from it stays in its loop, and holds no register."""
    return Value(value.type, b.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [value.ir], side_effect=True))
