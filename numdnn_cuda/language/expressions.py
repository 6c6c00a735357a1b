"""An Expr on vectors, with quicker instructions for the activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numdnn import backend
from numdnn.backend import FLOATS, Expr, expr

from ..compiler.conversion import cast, constant
from ..compiler.elementary import LOG2_E, approximate, exp_by_series
from ..compiler.emitter import Emitter, primitive
from ..compiler.instructions import alike, instructions, like
from ..compiler.types import Value, VectorType
from .elementary import logistic
from .vectors import maximum, minimum

# Activations whose quotients and powers need not be rounded exactly. Otherwise arithmetic would bound their speed.
_SMOOTH = ("sigmoid", "gelu", "gelu_tanh", "softplus")


@primitive
def evaluate(b: Emitter, structure: Expr, operands: tuple[Value, ...], numbers: tuple[Value, ...]) -> tuple[Value, ...]:
    """The results of a structure from `separated`. Its operands are vectors of any dtype, and then the numbers.

    A term of one-lane vectors has one lane. A result that is just an operand keeps its dtype, and so all its bits.
    """
    given = [*operands, *(Value(VectorType(n.type.name, 1), b.vector_of([n.ir])) for n in numbers)]
    widened = list(given)
    for leaf in (term for term in structure.terms() if term.op == "operand"):
        value = given[leaf.detail]
        if leaf.type == "bool":
            widened[leaf.detail] = like(value, "bool", b.icmp_unsigned("!=", value.ir, value.ir.type(None)))
        else:
            widened[leaf.detail] = like(value, leaf.type, cast(b, value.ir, value.type.dtype, leaf.type))
    results = zip(structure.results, backend.evaluate(structure, _instructions(b), widened), strict=True)
    return tuple(given[term.detail] if term.op == "operand" else value for term, value in results)


def _instructions(b: Emitter) -> dict[str, Callable[..., Any]]:
    def extreme(term: Expr, x: Value, y: Value) -> Value | None:
        return (maximum if term.op == "maximum" else minimum).emit(b, x, y) if term.type in FLOATS else None

    def roughly_divided(term: Expr, *values: Value) -> Value:
        x, y = alike(b, *values)
        return Value(x.type, b.fmul(x.ir, approximate(b, "rcp", y.ir)))

    def rough_exp(term: Expr, x: Value) -> Value:
        return Value(x.type, approximate(b, "ex2", b.fmul(x.ir, constant(x.ir.type, LOG2_E[0]))))

    def activation(term: Expr, *values: Value) -> Value:
        operands = [expr.operand(place, term.type) for place in range(len(values))]
        quicker = Expr(term.op, term.type, tuple(operands), term.detail)
        if (term.op, term.detail) == ("activate", "clamp"):
            quicker = expr.apply("minimum", expr.apply("maximum", *operands[:2]), operands[2])
        elif (term.type, term.detail) == ("float32", "silu"):
            x = operands[term.op == "slope"]
            gate = Expr("logistic", x.type, (x,))
            quicker = x * gate if term.op == "activate" else operands[0] * gate * (1.0 + x * (1.0 - gate))
        elif term.type == "float32" and term.detail in _SMOOTH:
            return backend.evaluate(quicker, basic | {"divide": roughly_divided, "exp": rough_exp}, values)[0]
        return backend.evaluate(quicker, basic, values)[0]

    basic: dict[str, Callable[..., Any]] = {
        **instructions(b),
        "maximum": extreme,
        "minimum": extreme,
        "logistic": lambda term, x: logistic.emit(b, x),
    }
    # Only the activations take the hardware's exponential, which is off by over two units in the last place.
    return basic | {"activate": activation, "slope": activation, "exp": lambda term, x: exp_by_series.emit(b, x)}
