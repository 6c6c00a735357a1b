"""Vectors and register arrays: making them, and what operators cannot say."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ..compiler.conversion import cast, dtype_of, lanes_in, promote, stretch, type_of
from ..compiler.emitter import Emitter, primitive, with_constants
from ..compiler.operators import slot
from ..compiler.types import F32, I32, RegistersType, Value, VectorType


def vector(dtype: str, lanes: int = 1) -> Any:
    """The type of a vector. Call it outside the kernel."""
    return VectorType(dtype, lanes)


def registers(item: Any, *shape: int) -> Any:
    """The type of a register array of vectors, `numba.int32` or `numba.int64`. Call it outside the kernel."""
    return RegistersType(item, shape)


@primitive
def zeros(b: Emitter, kind: Any) -> Value:
    """A vector or a register array of zeros."""
    if isinstance(kind, VectorType):
        return Value(kind, kind.llvm(None))
    array = Value(kind, b.local_memory(kind.llvm.pointee, kind.count))
    for index in range(kind.count):
        b.store(kind.llvm.pointee(None), b.gep(array.ir, [I32(index)], inbounds=True))
    return array


@primitive
def fill(b: Emitter, kind: VectorType, value: Value) -> Value:
    """A vector with a scalar, or a one-lane vector, in each lane."""
    return Value(kind, stretch(b, value, kind.dtype, kind.lanes))


@with_constants("lanes")
def stretched(b: Emitter, lanes: int, value: Value) -> Value:
    """A vector of so many lanes, from such a one or from one of one lane."""
    return Value(VectorType(value.type.dtype, lanes), stretch(b, value, value.type.dtype, lanes))


@primitive
def convert(b: Emitter, dtype: str, value: Value) -> Value:
    return Value(type_of(dtype, lanes_in(value)), cast(b, value.ir, dtype_of(value), dtype))


@primitive
def scalar(b: Emitter, value: Value) -> Value:
    """The number in a vector of one lane."""
    return Value(type_of(value.type.dtype, None), b.lanes_of(value.ir)[0])


@primitive
def gather(b: Emitter, array: Value) -> Value:
    """One vector from all those in a register array of one axis."""
    items = [lane for index in range(array.type.count) for lane in b.lanes_of(b.load(slot(b, array, [index])))]
    return Value(VectorType(array.type.item.dtype, len(items)), b.vector_of(items))


@primitive
def join(b: Emitter, *parts: Value) -> Value:
    """One vector with the lanes of all."""
    lanes = [lane for part in parts for lane in b.lanes_of(part.ir)]
    return Value(VectorType(parts[0].type.dtype, len(lanes)), b.vector_of(lanes))


@primitive
def within(b: Emitter, index: Value, size: Value) -> Value:
    """`0 <= index < size`, in one comparison."""
    _, lanes, operands = promote(b, index, size)
    return Value(type_of("bool", lanes), b.icmp_unsigned("<", *operands))


def _extreme(b: Emitter, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
    if b.level >= 80 and x.type == F32:
        return b.ptx(f"{name}.NaN.f32 $0, $1, $2;", [F32], x, y)[0]
    keep = b.or_(b.fcmp_ordered(">" if name == "max" else "<", x, y), b.fcmp_unordered("uno", x, x))
    return b.select(keep, x, y)


def _lanewise(b: Emitter, name: str, left: Value, right: Value) -> Value:
    dtype, lanes, operands = promote(b, left, right)
    pairs = zip(*map(b.lanes_of, operands), strict=True)
    return Value(type_of(dtype, lanes), b.vector_of([_extreme(b, name, *pair) for pair in pairs]))


@primitive
def maximum(b: Emitter, left: Value, right: Value) -> Value:
    """Lane by lane; NaN if either is."""
    return _lanewise(b, "max", left, right)


@primitive
def minimum(b: Emitter, left: Value, right: Value) -> Value:
    return _lanewise(b, "min", left, right)


@primitive
def at_least(b: Emitter, value: Value, bound: Value) -> Value:
    """The maximum of float32 lanes, but `bound` in place of a NaN."""
    dtype, lanes, operands = promote(b, value, bound)
    return Value(type_of(dtype, lanes), b.intrinsic(f"llvm.maxnum.v{lanes}f32", value.ir.type, *operands))


def _across(b: Emitter, value: Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> Value:
    return Value(VectorType(value.type.dtype, 1), b.vector_of([functools.reduce(combine, b.lanes_of(value.ir))]))


@primitive
def lane_sum(b: Emitter, value: Value) -> Value:
    return _across(b, value, b.fadd if value.type.dtype.startswith("float") else b.add)


@primitive
def lane_max(b: Emitter, value: Value) -> Value:
    return _across(b, value, functools.partial(_extreme, b, "max"))


@primitive
def rounded(b: Emitter, dtype: str, value: Value) -> Value:
    """A vector with the values that it would have after a store as `dtype`."""
    return Value(value.type, cast(b, cast(b, value.ir, value.type.dtype, dtype), dtype, value.type.dtype))
