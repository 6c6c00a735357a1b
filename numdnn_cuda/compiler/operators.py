"""Python's operators and built-in functions on vectors, pointers, and the 32-bit integers of tile kernels."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.core import types

from .conversion import cast, constant, dtype_of, lanes_in, promote, stretch, type_of
from .emitter import Emitter, Primitive, primitive
from .types import I32, I64, Mistake, PointerType, RegistersType, Value, VectorType

_FUSED = ("contract",)  # a * b + c may become one instruction; nothing is reordered, and NaN is kept.


def _arithmetic(integer: str | None, real: str | None = None) -> Primitive:
    def emit(b: Emitter, left: Value, right: Value) -> Value:
        if isinstance(left.type, PointerType) and integer in ("add", "sub"):
            step = stretch(b, right, "int64", None)
            return Value(left.type, b.gep(left.ir, [step if integer == "add" else b.neg(step)]))
        dtype, lanes, operands = promote(b, left, right)
        name = real if dtype.startswith("float") else integer
        if name is None:
            raise Mistake(f"no {integer or real} of {left.type} and {right.type}")
        flags = _FUSED if name in ("fadd", "fsub", "fmul") else ("nsw",) if name in ("add", "sub", "mul") else ()
        return Value(type_of(dtype, lanes), getattr(b, name)(*operands, flags=flags))

    return Primitive(emit)


def _comparison(symbol: str) -> Primitive:
    def emit(b: Emitter, left: Value, right: Value) -> Value:
        dtype, lanes, operands = promote(b, left, right)
        real = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        return Value(type_of("bool", lanes), (real if dtype.startswith("float") else b.icmp_signed)(symbol, *operands))

    return Primitive(emit)


def _extreme(symbol: str) -> Primitive:
    def emit(b: Emitter, left: Value, right: Value) -> Value:
        dtype, lanes, operands = promote(b, left, right)
        return Value(type_of(dtype, lanes), b.select(b.icmp_signed(symbol, *operands), *operands))

    return Primitive(emit)


@primitive
def _truth(b: Emitter, value: Value) -> Value:
    """Of a number or a pointer: an absent array is a null pointer."""
    if lanes_in(value):
        raise Mistake("a vector has no truth value; use where()")
    return Value(types.boolean, b.icmp_unsigned("!=", value.ir, value.ir.type(None)))


@primitive
def _not(b: Emitter, value: Value) -> Value:
    return Value(types.boolean, b.not_(_truth.emit(b, value).ir))


@primitive
def _invert(b: Emitter, value: Value) -> Value:
    return Value(value.type, b.xor(value.ir, constant(value.ir.type, -1)))


@primitive
def _negate(b: Emitter, value: Value) -> Value:
    return Value(value.type, b.fneg(value.ir) if dtype_of(value).startswith("float") else b.neg(value.ir))


@primitive
def _magnitude(b: Emitter, value: Value) -> Value:
    return Value(
        value.type, b.intrinsic(f"llvm.fabs.v{value.type.lanes}f{value.type.dtype[-2:]}", value.ir.type, value.ir)
    )


@primitive
def _divmod(b: Emitter, number: Value, by: Any) -> tuple[Value, Value]:
    """Of an int32 by a Divisor, which takes a multiplication and a shift."""
    product = b.mul(b.zext(number.ir, I64), b.zext(by.magic.ir, I64))
    quotient = b.lshr(b.add(b.trunc(b.lshr(product, I64(32)), I32), number.ir), by.shift.ir)
    return Value(types.int32, quotient), Value(types.int32, b.sub(number.ir, b.mul(quotient, by.value.ir)))


@primitive
def where(b: Emitter, condition: Value, chosen: Value, otherwise: Value) -> Value:
    """A choice without a branch, lane by lane."""
    dtype, lanes, _ = promote(b, chosen, otherwise)
    lanes = max(lanes or 0, lanes_in(condition) or 0) or None
    mask = stretch(b, condition, "bool", lanes) if lanes_in(condition) else condition.ir
    return Value(type_of(dtype, lanes), b.select(mask, *(stretch(b, v, dtype, lanes) for v in (chosen, otherwise))))


def _converter(dtype: str) -> Primitive:
    return Primitive(lambda b, x: Value(type_of(dtype, lanes_in(x)), cast(b, x.ir, dtype_of(x), dtype)))


def slot(b: Emitter, array: Value, index: Any) -> ir.Value:
    """The address of one item of a register array."""
    flat = I32(0)
    for size, part in zip(array.type.shape, index if type(index) in (tuple, list) else (index,), strict=True):
        flat = b.add(b.mul(flat, I32(size)), stretch(b, part, "int32", None) if isinstance(part, Value) else I32(part))
    return b.gep(array.ir, [flat], inbounds=True)


@primitive
def _getitem(b: Emitter, container: Any, index: Any) -> Any:
    """An item of a tuple or a register array, or one lane of a vector as a vector."""
    if not isinstance(container, Value):
        return container[index]
    if isinstance(container.type, RegistersType):
        return Value(container.type.item, b.load(slot(b, container, index)))
    lane = b.extract_element(container.ir, index.ir if isinstance(index, Value) else I32(index))
    return Value(VectorType(container.type.dtype, 1), b.vector_of([lane]))


@primitive
def _setitem(b: Emitter, array: Value, index: Any, value: Value) -> None:
    item = Value(array.type.item, None)
    b.store(stretch(b, value, dtype_of(item), lanes_in(item)), slot(b, array, index))


OPERATORS: dict[Any, Primitive] = {
    operator.add: _arithmetic("add", "fadd"),
    operator.sub: _arithmetic("sub", "fsub"),
    operator.mul: _arithmetic("mul", "fmul"),
    operator.truediv: _arithmetic(None, "fdiv"),
    operator.floordiv: _arithmetic("udiv"),
    operator.mod: _arithmetic("urem"),
    operator.lshift: _arithmetic("shl"),
    operator.rshift: _arithmetic("ashr"),
    operator.and_: _arithmetic("and_"),
    operator.or_: _arithmetic("or_"),
    operator.xor: _arithmetic("xor"),
    operator.lt: _comparison("<"),
    operator.le: _comparison("<="),
    operator.gt: _comparison(">"),
    operator.ge: _comparison(">="),
    operator.eq: _comparison("=="),
    operator.ne: _comparison("!="),
    operator.neg: _negate,
    operator.not_: _not,
    operator.invert: _invert,
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    bool: _truth,
    abs: _magnitude,
    divmod: _divmod,
    min: _extreme("<"),
    max: _extreme(">"),
    "int32": _converter("int32"),
    "int64": _converter("int64"),
}
