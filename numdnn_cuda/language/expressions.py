"""The instructions from which the contract's `evaluate` builds an Expr, on vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numdnn import backend
from numdnn.backend import Expr, expr

from ..compiler.conversion import cast, constant, stretch
from ..compiler.elementary import approximate, exp
from ..compiler.emitter import Emitter, primitive
from ..compiler.mathematics import split
from ..compiler.operators import where
from ..compiler.types import Value, VectorType
from .elementary import logistic
from .vectors import maximum, minimum

# For each op: the instruction on integers and booleans, and that on floats.
_BINARY = {
    "add": ("add", "fadd"), "subtract": ("sub", "fsub"), "multiply": ("mul", "fmul"), "divide": ("", "fdiv"),
    "bitwise_and": ("and_", ""), "bitwise_or": ("or_", ""), "bitwise_xor": ("xor", ""),
    "quotient": ("udiv", ""), "shift_up": ("shl", ""), "shift_down": ("ashr", ""),
}  # fmt: skip
_TESTS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_OF_FLOATS = {"absolute": "fabs", **{op: op for op in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")}}
# Activations whose quotients need not be rounded exactly. With exact ones, arithmetic would bound their speed.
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
            widened[leaf.detail] = _like(value, "bool", b.icmp_unsigned("!=", value.ir, value.ir.type(None)))
        else:
            widened[leaf.detail] = _like(value, leaf.type, cast(b, value.ir, value.type.dtype, leaf.type))
    results = zip(structure.results, backend.evaluate(structure, _instructions(b), widened), strict=True)
    return tuple(given[term.detail] if term.op == "operand" else value for term, value in results)


def _like(model: Value, dtype: str, value: ir.Value) -> Value:
    return Value(VectorType(dtype, model.type.lanes), value)


def _instructions(b: Emitter) -> dict[str, Callable[..., Any]]:
    def alike(*values: Value) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [Value(VectorType(v.type.dtype, lanes), stretch(b, v, v.type.dtype, lanes)) for v in values]

    def is_float(value: Value) -> bool:
        return value.type.dtype.startswith("float")

    def number(term: Expr) -> Value:
        kind = VectorType(term.type, 1)
        return Value(kind, constant(kind.llvm, term.detail))

    def binary(term: Expr, *values: Value) -> Value:
        x, y = alike(*values)
        name = _BINARY[term.op][is_float(x)]
        return Value(x.type, getattr(b, name)(x.ir, y.ir, flags=("contract",) if is_float(x) else ()))

    def test(term: Expr, *values: Value) -> Value:
        x, y = alike(*values)
        real = b.fcmp_unordered if term.op == "not_equal" else b.fcmp_ordered
        return _like(x, "bool", (real if is_float(x) else b.icmp_signed)(_TESTS[term.op], x.ir, y.ir))

    def of_floats(term: Expr, *values: Value) -> Value | None:
        x, *others = alike(*values)
        if not is_float(x):
            return None
        name = f"llvm.{_OF_FLOATS[term.op]}.v{x.type.lanes}f{x.type.dtype[-2:]}"
        return Value(x.type, b.intrinsic(name, x.ir.type, x.ir, *(other.ir for other in others)))

    def extreme(term: Expr, x: Value, y: Value) -> Value | None:
        return (maximum if term.op == "maximum" else minimum).emit(b, x, y) if is_float(x) else None

    def convert(term: Expr, x: Value) -> Value:
        stored = cast(b, x.ir, x.type.dtype, term.detail)
        return _like(x, term.type, cast(b, stored, term.detail, term.type))

    def repeat(term: Expr, start: Value, test: Any, body: Any) -> Value:
        value = alike(start, test(start))[0]
        before, head, inside, after = b.block, *(b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        current = Value(value.type, b.phi(value.ir.type))
        current.ir.add_incoming(value.ir, before)
        b.cbranch(functools.reduce(b.or_, b.lanes_of(test(current).ir)), inside, after)
        b.position_at_end(inside)
        current.ir.add_incoming(body(current).ir, b.block)
        b.branch(head)
        b.position_at_end(after)
        return current

    def roughly_divided(term: Expr, *values: Value) -> Value:
        x, y = alike(*values)
        return Value(x.type, b.fmul(x.ir, approximate(b, "rcp", y.ir)))

    def activation(term: Expr, *values: Value) -> Value | None:
        operands = [expr.operand(place, term.type) for place in range(len(values))]
        if (term.op, term.detail) == ("activate", "clamp"):
            quicker = expr.apply("minimum", expr.apply("maximum", *operands[:2]), operands[2])
        elif (term.type, term.detail) == ("float32", "silu"):
            x = operands[term.op == "slope"]
            gate = Expr("logistic", x.type, (x,))
            quicker = x * gate if term.op == "activate" else operands[0] * gate * (1.0 + x * (1.0 - gate))
        elif term.type == "float32" and term.detail in _SMOOTH:
            quicker = Expr(term.op, term.type, tuple(operands), term.detail)
            return backend.evaluate(quicker, basic | {"divide": roughly_divided}, values)[0]
        else:
            return None
        return backend.evaluate(quicker, basic, values)[0]

    basic: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_BINARY, binary),
        **dict.fromkeys(_TESTS, test),
        **dict.fromkeys(_OF_FLOATS, of_floats),
        **dict.fromkeys(("maximum", "minimum"), extreme),
        "number": number,
        "convert": convert,
        "repeat": repeat,
        "where": lambda term, *values: where.emit(b, *alike(*values)),
        "negative": lambda term, x: Value(x.type, b.fneg(x.ir) if is_float(x) else b.sub(x.ir.type(None), x.ir)),
        "exp": lambda term, x: exp.emit(b, x),
        "logistic": lambda term, x: logistic.emit(b, x),
        "mantissa": lambda term, x: split.emit(b, x)[0],
        "exponent": lambda term, x: split.emit(b, x)[1],
    }
    return basic | dict.fromkeys(("activate", "slope"), activation)
