"""Functions that trade the range or the last bits of `math`'s for a few of the hardware's instructions."""

from __future__ import annotations

import math

from ..compiler.conversion import cast, constant
from ..compiler.elementary import LOG2_E, approximate, exp, fma
from ..compiler.emitter import Emitter, primitive
from ..compiler.types import Value


@primitive
def logistic(b: Emitter, x: Value) -> Value:
    """`1 / (1 + exp(-x))` of float32 in four instructions, as accurate as the rounding of `x` allows."""
    power = approximate(b, "ex2", b.fmul(x.ir, constant(x.ir.type, -LOG2_E[0])))
    return Value(x.type, approximate(b, "rcp", b.fadd(power, constant(x.ir.type, 1.0))))


@primitive
def reciprocal(b: Emitter, x: Value) -> Value:
    """Of a normal float32, to one unit in the last place. Division calls a subroutine, which serialises `wgmma`."""
    return Value(x.type, approximate(b, "rcp", x.ir))


@primitive
def inverse_root(b: Emitter, x: Value) -> Value:
    """`1 / sqrt(x)` of float32 in one instruction, to two units in the last place."""
    return Value(
        x.type,
        b.vector_of([b.ptx("rsqrt.approx.f32 $0, $1;", [x.ir.type.element], lane)[0] for lane in b.lanes_of(x.ir)]),
    )


@primitive
def rough_log(b: Emitter, x: Value) -> Value:
    """Of a positive number in float32's range: the hardware's estimate, refined by Newton's method."""
    estimate = approximate(b, "lg2", cast(b, x.ir, x.type.dtype, "float32"))
    y = b.fmul(cast(b, estimate, "float32", x.type.dtype), constant(x.ir.type, math.log(2)))
    for _ in range(1 if x.type.dtype == "float32" else 2):
        y = b.fadd(y, fma(b, x.ir, exp.emit(b, Value(x.type, b.fneg(y))).ir, -1.0))
    return Value(x.type, y)
