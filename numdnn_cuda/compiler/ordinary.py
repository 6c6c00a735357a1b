"""Python's operators and built-in functions in an ordinary kernel, where numbers behave as in stock Numba.

Numba's own typing and lowering do the arithmetic of numbers and tuples. Vectors and pointers keep that of tiles.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba.core import types

from . import arrays
from .atomics import ATOMICS
from .conversion import type_of
from .emitter import Emitter, Primitive, primitive
from .mathematics import FLOAT_OPERATORS
from .operators import OPERATORS
from .types import (
    DTYPES,
    HALVES,
    I1,
    I64,
    INT64,
    ArrayType,
    Mistake,
    PointerType,
    RegistersType,
    Value,
    VectorType,
    described,
    is_a,
    is_scalar,
)

_SYMBOLS: dict[Any, str] = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//",
    operator.mod: "%", operator.lshift: "<<", operator.rshift: ">>", operator.and_: "&", operator.or_: "|",
    operator.xor: "^", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "==",
    operator.ne: "!=", operator.neg: "-", operator.pos: "+", operator.not_: "not", operator.invert: "~",
    bool: "bool", divmod: "divmod",
}  # fmt: skip
_DIVISIONS = (operator.floordiv, operator.mod, divmod)  # A vector's are unsigned.
_FUSIBLE = (operator.add, operator.sub, operator.mul)


def _operator(function: Callable[..., Any], symbol: str) -> Primitive:
    def emit(b: Emitter, *operands: Any) -> Any:
        divides, refusal = function in _DIVISIONS, Mistake(f"`{symbol}` does not take {described(operands)}")
        if divides and not all(map(is_scalar, operands)):
            raise refusal
        if any(is_a(operand, VectorType | PointerType) for operand in operands):
            return OPERATORS[function].emit(b, *operands)
        values = [b.frontend.pack(b.builder, operand) for operand in operands]
        if not all(is_a(value, types.Number | types.Boolean | types.BaseTuple) for value in values):
            raise refusal
        if (signature := b.frontend.signature(function, values)) is None:
            raise refusal
        values = [b.frontend.convert(b.builder, *pair) for pair in zip(values, signature.args, strict=True)]
        if divides and is_a(values[0], types.Float):
            if function is divmod:
                return tuple(FLOAT_OPERATORS[part].emit(b, *values) for part in (operator.floordiv, operator.mod))
            return FLOAT_OPERATORS[function].emit(b, *values)
        if function in _FUSIBLE and isinstance(signature.return_type, types.Float):  # As NVVM would fuse them.
            return OPERATORS[function].emit(b, *values)
        return b.frontend.lower(b.builder, function, signature, values)

    return Primitive(emit)


def _whole_power(x: Any, exponent: int, one: Any) -> Any:
    result, bits = one, abs(exponent)
    while bits:
        if bits & 1:
            result *= x
        x, bits = x * x, bits >> 1
    return result


@primitive
def _power(b: Emitter, x: Value, exponent: Value) -> Value:
    if not (is_scalar(x) and is_scalar(exponent)):
        raise Mistake(f"`**` takes numbers, not {described((x, exponent))}")
    kind = b.frontend.signature(operator.pow, [x, exponent]).return_type
    if is_a(exponent, types.Float):
        return FLOAT_OPERATORS[operator.pow].emit(b, *(b.frontend.convert(b.builder, v, kind) for v in (x, exponent)))
    base, one = (b.frontend.convert(b.builder, value, kind) for value in (x, Value(INT64, I64(1))))
    exponent = b.frontend.convert(b.builder, exponent, INT64)
    power = b.frontend.call(b.builder, _whole_power, [base, exponent, one])
    inverse = b.frontend.convert(b.builder, ORDINARY[operator.truediv].emit(b, one, power), kind)
    return Value(kind, b.select(b.icmp_signed("<", exponent.ir, I64(0)), inverse.ir, power.ir))


def _extreme(name: str, symbol: str) -> Primitive:
    def emit(b: Emitter, *operands: Any) -> Value:
        items = operands[0] if len(operands) == 1 and not isinstance(operands[0], Value) else operands
        if not all(map(is_scalar, items)):
            raise Mistake(f"{name} takes numbers, not {described(operands)}")
        kind = b.frontend.common_type([item.type for item in items])

        def choose(x: Any, y: Any) -> Any:
            if isinstance(kind, types.Float):  # As on a GPU under stock Numba, a NaN loses.
                return b.intrinsic(f"llvm.{name}num.f{kind.bitwidth}", x.type, x, y)
            return b.select((b.icmp_signed if getattr(kind, "signed", False) else b.icmp_unsigned)(symbol, x, y), x, y)

        return Value(kind, functools.reduce(choose, (b.frontend.convert(b.builder, item, kind).ir for item in items)))

    return Primitive(emit)


@primitive
def _abs(b: Emitter, x: Value) -> Value:
    if is_a(x, types.Float):
        return Value(x.type, b.intrinsic(f"llvm.fabs.f{x.type.bitwidth}", x.ir.type, x.ir))
    if is_a(x, types.Integer):
        negative = b.icmp_signed("<", x.ir, x.ir.type(0)) if x.type.signed else I1(0)
        return Value(x.type, b.select(negative, b.neg(x.ir), x.ir))
    return OPERATORS[abs].emit(b, x)


@primitive
def _round(b: Emitter, x: Value) -> Value:
    """To the nearest integer, and at a tie to the even one."""
    return _converter("int64").emit(b, FLOAT_OPERATORS[round].emit(b, x) if is_a(x, types.Float) else x)


def _converter(dtype: str) -> Primitive:
    """What a call of `float32` and its like does."""

    def emit(b: Emitter, x: Value) -> Value:
        if dtype in HALVES:
            raise Mistake(f"a kernel has no arithmetic in {dtype}: such an array reads and writes float32")
        if not is_scalar(x):
            raise Mistake(f"{dtype} converts a number, not {described(x)}")
        return b.frontend.convert(b.builder, x, type_of(dtype, None))

    return Primitive(emit)


def _unless_it_is(kind: Any, dtype: str) -> Primitive:
    return Primitive(lambda b, x: x if is_a(x, kind) else _converter(dtype).emit(b, x))


def _identity(expected: bool) -> Primitive:
    def emit(b: Emitter, left: Any, right: Any) -> Value:
        if not (arrays.is_none(left) or arrays.is_none(right)):
            raise Mistake("`is` compares only with None")
        return Value(types.boolean, I1((arrays.is_none(left) and arrays.is_none(right)) == expected))

    return Primitive(emit)


def _range_length(start: int, stop: int, step: int) -> int:
    return max(-((start - stop) // step), 0)


@primitive
def _len(b: Emitter, container: Any) -> Value:
    if is_a(container, types.RangeType):
        bounds = [Value(container.type.dtype, b.extract_value(container.ir, field)) for field in range(3)]
        return b.frontend.call(b.builder, _range_length, bounds)
    if isinstance(container, Value):
        return arrays.attribute(b, container, "shape")[0]
    return Value(INT64, I64(len(container)))


@primitive
def _getattr(b: Emitter, owner: Any, name: str) -> Any:
    if is_a(owner, ArrayType):
        return arrays.attribute(b, owner, name)
    if isinstance(owner, Value) or name not in getattr(owner, "_fields", ()):
        raise Mistake(f"{described(owner)} has no attribute {name}")
    return getattr(owner, name)


def _tuple_item(b: Emitter, items: tuple[Any, ...], index: Any) -> Any:
    if isinstance(index, arrays.Slice):
        bounds = [None if arrays.is_none(bound) else bound for bound in index]
        if any(isinstance(bound, Value) for bound in bounds):
            raise Mistake("a slice of a tuple needs constant bounds")
        return tuple(items[slice(*bounds)])
    if type(index) is int:
        return items[index]
    values, place = [b.frontend.pack(b.builder, item) for item in items], arrays.position(b, index, I64(len(items)))
    if len({value.type for value in values}) != 1:
        raise Mistake(f"the items of {described(items)} differ in type, so its index must be a constant")
    chosen = values[0].ir
    for number, value in enumerate(values[1:], 1):
        chosen = b.select(b.icmp_signed("==", place, I64(number)), value.ir, chosen)
    return Value(values[0].type, chosen)


@primitive
def _getitem(b: Emitter, container: Any, index: Any) -> Any:
    if is_a(container, VectorType | RegistersType):
        return OPERATORS[operator.getitem].emit(b, container, index)
    if isinstance(container, tuple) and not isinstance(container, Value):
        return _tuple_item(b, container, index)
    return arrays.get_item(b, container, index)


@primitive
def _setitem(b: Emitter, container: Any, index: Any, value: Value) -> None:
    store = OPERATORS[operator.setitem].emit if is_a(container, RegistersType) else arrays.set_item
    store(b, container, index, value)


ORDINARY: dict[Any, Primitive] = {
    **{function: _operator(function, symbol) for function, symbol in _SYMBOLS.items()},
    operator.pow: _power,
    pow: _power,
    round: _round,
    operator.is_: _identity(True),
    operator.is_not: _identity(False),
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    getattr: _getattr,
    slice: arrays.make_slice,
    len: _len,
    abs: _abs,
    min: _extreme("min", "<"),
    max: _extreme("max", ">"),
    int: _unless_it_is(types.Integer, "int64"),
    float: _unless_it_is(types.Float, "float64"),
    **{dtype: _converter(dtype) for dtype in DTYPES},
    "cuda.shared.array": arrays.shared_array,
    "cuda.local.array": arrays.local_array,
    **ATOMICS,
}
