"""The `math` module, for numbers and for vectors. libdevice is a part of the toolkit, so these are Exprs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from numdnn.backend import Activation, Expr, evaluate, expr

from .conversion import dtype_of, lanes_in, type_of
from .emitter import Emitter, Primitive
from .instructions import instructions
from .types import Mistake, Value, VectorType, described, is_scalar


def _on_floats(name: str, definition: str | Callable[..., Expr]) -> Primitive:
    """`definition` makes an Expr, or names a primitive of one. Integers become float64."""
    make = functools.partial(expr.apply, definition) if isinstance(definition, str) else definition

    def emit(b: Emitter, *operands: Value) -> Value:
        dtype = "float32" if all(dtype_of(operand) == "float32" for operand in operands) else "float64"
        if numbers := all(map(is_scalar, operands)):
            reals = (b.frontend.convert(b.builder, operand, type_of(dtype, None)) for operand in operands)
            operands = tuple(Value(VectorType(dtype, 1), b.vector_of([real.ir])) for real in reals)
        elif any(operand.type != VectorType(dtype, lanes_in(operands[0]) or 1) for operand in operands):
            raise Mistake(f"{name} takes numbers, or vectors of one float type, not {described(operands)}")
        term = make(*(expr.operand(place, dtype) for place in range(len(operands))))
        (result,) = evaluate(term, instructions(b), operands)
        return Value(type_of(result.type.dtype, None), b.lanes_of(result.ir)[0]) if numbers else result

    return Primitive(emit)


_DEFINITIONS: dict[str, str | Callable[..., Expr]] = {
    **{name: name for name in ("sqrt", "exp", "expm1", "log", "log2", "log1p", "sin", "cos", "erf")},
    **{name: name for name in ("copysign", "fmod", "floor", "ceil", "trunc")},
    "fabs": "absolute",
    "pow": "power",
    "tan": lambda x: expr.apply("sin", x) / expr.apply("cos", x),
    "tanh": lambda x: expr.activated(Activation("tanh"), x),
    "isnan": lambda x: expr.apply("not_equal", x, x),
    "isinf": lambda x: expr.apply("equal", abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
MATH = {getattr(math, name): _on_floats(f"math.{name}", definition) for name, definition in _DEFINITIONS.items()}
# Numba's own code for these calls the C library.
FLOAT_OPERATORS = {
    operator.floordiv: _on_floats("`//`", "floor_divide"),
    operator.mod: _on_floats("`%`", "remainder"),
    operator.pow: MATH[math.pow],
    round: _on_floats("round", "rint"),
}
