"""The types of a kernel's values, beside Numba's integers, booleans, floats and tuples."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import errors, types
from numba.extending import models, register_model

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

# How each dtype is held. The two half types and float8 exist only in memory, as bits.
ELEMENTS = {
    "float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, "float8_e4m3fn": I8,
    "int64": I64, "int32": I32, "int8": I8, "uint8": I8, "bool": I1,
}  # fmt: skip
GENERIC, GLOBAL, SHARED = 0, 1, 3  # NVPTX's address spaces.
# Those of an ordinary kernel.
DTYPES = (*(dtype for dtype in ELEMENTS if dtype != "float8_e4m3fn"), "int16", "uint16", "uint32", "uint64")
HALVES = ("float16", "bfloat16")
BOOLEAN, INT32, INT64 = types.boolean, types.int32, types.int64

Mistake = errors.TypingError  # What a primitive raises for a wrong use. The frontend adds the kernel's line.


def dtype_name(dtype: Any) -> str | None:
    """Of a dtype as NumPy, Numba or numdnn spells it. None for anything else."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    name = getattr(dtype, "name", dtype)
    return name if isinstance(name, str) and name in DTYPES else None


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else 64 if element == F64 else 32


class VectorType(types.Type):
    """`lanes` values that one thread holds in registers, and treats alike."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.llvm = ir.VectorType(ELEMENTS[dtype], lanes)
        super().__init__(f"{dtype}x{lanes}")


class PointerType(types.Type):
    def __init__(self, dtype: str, space: int) -> None:
        self.dtype, self.space = dtype, space
        self.llvm = ELEMENTS[dtype].as_pointer(space)
        super().__init__(f"{dtype}*{space}")


class RegistersType(types.Type):
    """A thread's mutable array of vectors or integers. It stays in registers if every index is a constant."""

    def __init__(self, item: Any, shape: tuple[int, ...]) -> None:
        self.item, self.shape, self.count = item, shape, math.prod(shape)
        self.llvm = (item.llvm if isinstance(item, VectorType) else ir.IntType(item.bitwidth)).as_pointer()
        super().__init__(f"{item}{list(shape)}")


class ArrayType(types.Type):
    """An address, with the size and the stride in elements of each axis."""

    def __init__(self, dtype: str, ndim: int, space: int) -> None:
        self.dtype, self.ndim, self.space = dtype, ndim, space
        self.element = I8 if dtype == "bool" else ELEMENTS.get(dtype) or ir.IntType(np.dtype(dtype).itemsize * 8)
        self.llvm = ir.LiteralStructType([self.element.as_pointer(space), *[I64] * (2 * ndim)])
        memory = {GENERIC: "local ", GLOBAL: "", SHARED: "shared "}[space]
        super().__init__(f"{memory}array({dtype}, {ndim}d)")


class Static:
    """Marks a Python object that a kernel names: a function, a type, a string or a table."""

    def __init__(self, value: Any) -> None:
        self.value = value


class StaticType(types.Callable, types.Dummy):
    """The type of one Static. Calling it is up to the typing context."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"static({getattr(value, '__name__', value)})")

    @property
    def key(self) -> Any:
        return type(self.value), self.value

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        return context.type_call(self.value, tuple(args), kws)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, sig: Any) -> Any:
        return self


class Value(NamedTuple):
    """A run-time value, as a primitive sees it."""

    type: Any
    ir: Any


def is_scalar(value: Any) -> bool:
    return isinstance(value, Value) and isinstance(value.type, types.Number | types.Boolean)


def is_a(value: Any, kind: Any) -> bool:
    return isinstance(value, Value) and isinstance(value.type, kind)


def described(value: Any) -> str:
    """A primitive's argument, for a message."""
    if isinstance(value, Value):
        return str(value.type)
    return f"({', '.join(map(described, value))})" if isinstance(value, tuple) else repr(value)


for _kind in (VectorType, PointerType, RegistersType, ArrayType):
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
register_model(StaticType)(models.OpaqueModel)
