"""The instructions from which the contract's `evaluate` builds an Expr, on vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numdnn.backend import Expr

from .conversion import cast, constant, stretch
from .elementary import exp
from .emitter import Emitter
from .operators import where
from .types import Value, VectorType, bits_of

# For each op: the instruction on integers and booleans, and that on floats.
_BINARY = {
    "add": ("add", "fadd"), "subtract": ("sub", "fsub"), "multiply": ("mul", "fmul"), "divide": ("", "fdiv"),
    "bitwise_and": ("and_", ""), "bitwise_or": ("or_", ""), "bitwise_xor": ("xor", ""),
    "quotient": ("udiv", ""), "shift_up": ("shl", ""), "shift_down": ("ashr", ""),
}  # fmt: skip
_TESTS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_OF_FLOATS = {"absolute": "fabs", **{op: op for op in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")}}


def like(model: Value, dtype: str, value: ir.Value) -> Value:
    return Value(VectorType(dtype, model.type.lanes), value)


def alike(b: Emitter, *values: Value) -> list[Value]:
    lanes = max(value.type.lanes for value in values)
    return [Value(VectorType(v.type.dtype, lanes), stretch(b, v, v.type.dtype, lanes)) for v in values]


def _split(b: Emitter, x: Value) -> tuple[Value, Value]:
    """A positive, normal number as `m * 2 ** e`, with `m` within a factor of √2 of 1."""
    width = bits_of(x.ir.type.element)
    integers = ir.VectorType(ir.IntType(width), x.type.lanes)
    places, bits = constant(integers, 23 if width == 32 else 52), b.bitcast(x.ir, integers)
    power = b.ashr(b.sub(bits, b.bitcast(constant(x.ir.type, 1 / math.sqrt(2)), integers)), places)
    mantissa = b.bitcast(b.sub(bits, b.shl(power, places)), x.ir.type)
    return Value(x.type, mantissa), Value(x.type, b.sitofp(power, x.ir.type))


def instructions(b: Emitter) -> dict[str, Callable[..., Any]]:
    def is_float(value: Value) -> bool:
        return value.type.dtype.startswith("float")

    def number(term: Expr) -> Value:
        kind = VectorType(term.type, 1)
        return Value(kind, constant(kind.llvm, term.detail))

    def binary(term: Expr, *values: Value) -> Value:
        x, y = alike(b, *values)
        name = _BINARY[term.op][is_float(x)]
        return Value(x.type, getattr(b, name)(x.ir, y.ir, flags=("contract",) if is_float(x) else ()))

    def test(term: Expr, *values: Value) -> Value:
        x, y = alike(b, *values)
        real = b.fcmp_unordered if term.op == "not_equal" else b.fcmp_ordered
        return like(x, "bool", (real if is_float(x) else b.icmp_signed)(_TESTS[term.op], x.ir, y.ir))

    def of_floats(term: Expr, *values: Value) -> Value | None:
        x, *others = alike(b, *values)
        if not is_float(x):
            return None
        name = f"llvm.{_OF_FLOATS[term.op]}.v{x.type.lanes}f{x.type.dtype[-2:]}"
        return Value(x.type, b.intrinsic(name, x.ir.type, x.ir, *(other.ir for other in others)))

    def convert(term: Expr, x: Value) -> Value:
        stored = cast(b, x.ir, x.type.dtype, term.detail)
        return like(x, term.type, cast(b, stored, term.detail, term.type))

    def repeat(term: Expr, start: Value, test: Any, body: Any) -> Value:
        value = alike(b, start, test(start))[0]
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

    return {
        **dict.fromkeys(_BINARY, binary),
        **dict.fromkeys(_TESTS, test),
        **dict.fromkeys(_OF_FLOATS, of_floats),
        "number": number,
        "convert": convert,
        "repeat": repeat,
        "where": lambda term, *values: where.emit(b, *alike(b, *values)),
        "negative": lambda term, x: Value(x.type, b.fneg(x.ir) if is_float(x) else b.sub(x.ir.type(None), x.ir)),
        "exp": lambda term, x: exp.emit(b, x),
        "mantissa": lambda term, x: _split(b, x)[0],
        "exponent": lambda term, x: _split(b, x)[1],
    }
