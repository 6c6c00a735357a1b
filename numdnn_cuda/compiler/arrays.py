"""Arrays, as an ordinary kernel has them: their attributes, their elements and their views."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from .conversion import cast, type_of
from .emitter import Emitter, with_constants
from .types import HALVES, I1, I64, INT64, ArrayType, Mistake, Value, bits_of, described, dtype_name, is_a, is_scalar


class Slice(NamedTuple):
    """Each is an int or None if the kernel spells it out, and otherwise a Value."""

    start: Any
    stop: Any
    step: Any


@with_constants("start", "stop", "step")
def make_slice(b: Emitter, start: Any, stop: Any, step: Any = None) -> Slice:
    return Slice(start, stop, step)


def is_none(value: Any) -> bool:
    return value is None or is_a(value, types.NoneType)


def make_array(b: Any, dtype: str, data: ir.Value, axes: Sequence[ir.Value]) -> Value:
    """`axes` has the sizes, and then the strides."""
    kind = ArrayType(dtype, len(axes) // 2, data.type.addrspace)
    array = kind.llvm(ir.Undefined)
    for position, field in enumerate([b.bitcast(data, kind.llvm.elements[0]), *axes]):
        array = b.insert_value(array, field, position)
    return Value(kind, array)


def _fields(b: Emitter, array: Value) -> tuple[ir.Value, list[ir.Value], list[ir.Value]]:
    if not is_a(array, ArrayType):
        raise Mistake(f"{described(array)} is not an array")
    data, *axes = (b.extract_value(array.ir, position) for position in range(1 + 2 * array.type.ndim))
    return data, axes[: array.type.ndim], axes[array.type.ndim :]


def attribute(b: Emitter, array: Value, name: str) -> Any:
    (_, shape, strides), itemsize = _fields(b, array), I64(bits_of(array.type.element) // 8)
    attributes = {
        "shape": tuple(Value(INT64, size) for size in shape),
        "strides": tuple(Value(INT64, b.mul(stride, itemsize)) for stride in strides),
        "size": Value(INT64, functools.reduce(b.mul, shape, I64(1))),
        "ndim": Value(INT64, I64(array.type.ndim)),
        "itemsize": Value(INT64, itemsize),
        "dtype": array.type.dtype,
    }
    if name not in attributes:
        raise Mistake(f"an array in a kernel has {', '.join(attributes)}, but no {name}")
    return attributes[name]


def position(b: Emitter, index: Any, size: ir.Value) -> ir.Value:
    """An index as 64 bits. A negative one counts from the end."""
    if type(index) is int:
        index = Value(INT64, I64(index))
    if not is_a(index, types.Integer):
        raise Mistake(f"an index must be an integer, not {described(index)}")
    wide = b.frontend.convert(b.builder, index, INT64).ir
    return b.select(b.icmp_signed("<", wide, I64(0)), b.add(wide, size), wide) if index.type.signed else wide


def _clipped(b: Emitter, value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    return b.select(b.icmp_signed("<", value, low), low, b.select(b.icmp_signed(">", value, high), high, value))


def _select(b: Emitter, array: Value, index: Any) -> tuple[ir.Value, list[ir.Value]]:
    """The address that an index leads to, and the sizes and strides of the axes that it leaves."""
    (data, shape, strides), parts = _fields(b, array), index if type(index) is tuple else (index,)
    if len(parts) > len(shape):
        raise Mistake(f"{len(parts)} indices are too many for {array.type}")
    offset, sizes, steps = I64(0), [], []
    for part, size, stride in zip(parts, shape, strides, strict=False):
        if isinstance(part, Slice):
            if not is_none(part.step):
                raise Mistake("a slice of an array takes no step")
            first = I64(0) if is_none(part.start) else _clipped(b, position(b, part.start, size), I64(0), size)
            end = size if is_none(part.stop) else _clipped(b, position(b, part.stop, size), first, size)
            sizes.append(b.sub(end, first))
            steps.append(stride)
        else:
            first = position(b, part, size)
        offset = b.add(offset, b.mul(first, stride))
    return b.gep(data, [offset]), [*sizes, *shape[len(parts) :], *steps, *strides[len(parts) :]]


def element_address(b: Emitter, array: Value, index: Any) -> ir.Value:
    return _select(b, array, index)[0]


def single_element(b: Emitter, array: Value, index: Any) -> ir.Value:
    """Its address. The index must leave no axis."""
    address, axes = _select(b, array, index)
    if axes:
        raise Mistake(f"one element of {array.type} takes {array.type.ndim} indices")
    return address


def get_item(b: Emitter, array: Value, index: Any) -> Value:
    """An element, or a view if axes are left. A half type reads as float32."""
    (address, axes), dtype = _select(b, array, index), array.type.dtype
    if axes:
        return make_array(b, dtype, address, axes)
    bits = b.load(address)
    if dtype in HALVES:
        return Value(types.float32, b.lanes_of(cast(b, b.vector_of([bits]), dtype, "float32"))[0])
    return Value(type_of(dtype, None), b.trunc(bits, I1) if dtype == "bool" else bits)


def set_item(b: Emitter, array: Value, index: Any, value: Value) -> None:
    (address, axes), dtype = _select(b, array, index), array.type.dtype
    if axes or not is_scalar(value):
        raise Mistake(f"only a number can be assigned, to one element: {array.type} takes {array.type.ndim} indices")
    if dtype in HALVES:
        real = value if is_a(value, types.Float) else b.frontend.convert(b.builder, value, types.float64)
        bits = b.lanes_of(cast(b, b.vector_of([real.ir]), real.type.name, dtype))[0]
    else:
        bits = b.frontend.convert(b.builder, value, type_of(dtype, None)).ir
    b.store(b.zext(bits, array.type.element) if dtype == "bool" else bits, address)


def _layout(shape: Any, dtype: Any) -> tuple[ArrayType, int, list[ir.Value]]:
    """For a new, dense array: its type but for the address space, its elements, and its sizes and strides."""
    sizes, name = shape if type(shape) is tuple else (shape,), dtype_name(dtype)
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise Mistake(f"the shape of a new array must be constant integers, not {described(shape)}")
    if name is None:
        raise Mistake(f"{described(dtype)} is not a dtype")
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return ArrayType(name, len(sizes), 0), math.prod(sizes), [I64(number) for number in (*sizes, *strides)]


@with_constants("shape")
def shared_array(b: Emitter, shape: Any, dtype: Any) -> Value:
    """With a shape of 0, all the shared memory that the launch asks for."""
    kind, count, axes = _layout(shape, dtype)
    itemsize = bits_of(kind.element) // 8
    if shape != 0:
        return make_array(b, kind.dtype, b.static_shared_memory(count * itemsize), axes)
    size = b.udiv(b.zext(b.dynamic_shared_bytes(), I64), I64(itemsize))
    return make_array(b, kind.dtype, b.shared_memory(), [size, I64(1)])


@with_constants("shape")
def local_array(b: Emitter, shape: Any, dtype: Any) -> Value:
    kind, count, axes = _layout(shape, dtype)
    data = b.local_memory(kind.element, count)
    data.align = 16
    return make_array(b, kind.dtype, data, axes)
