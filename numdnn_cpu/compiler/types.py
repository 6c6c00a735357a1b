"""The types that kernels compute with, and the way to define an operation on them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, lower_cast, models, register_model

from ..variants import Target

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
ELEMENTS = {
    "float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, "float8_e4m3fn": I8,
    "int64": I64, "int32": I32, "int8": I8, "uint8": I8, "bool": I1,
}  # fmt: skip
SCALARS: dict[str, Any] = {
    "float64": types.float64,
    "float32": types.float32,
    "int64": types.int64,
    "int32": types.int32,
}

Integer = types.Integer
Builder = Any  # An llvmlite builder, with the Numba context as `context` and the Target as `target`.
Definition = tuple[types.Type, Callable[..., Any]] | None  # The result's type, and `emit(builder, *values)`.


class Tile(types.Type):
    """`rows` of `vectors` vectors, held in registers. Each operation on it is unrolled."""

    def __init__(self, rows: int, vectors: int, lanes: int, dtype: str) -> None:
        self.rows, self.vectors, self.lanes, self.element = rows, vectors, lanes, dtype
        self.columns = vectors * lanes
        self.vector = ir.VectorType(ELEMENTS[dtype], lanes)
        super().__init__(f"Tile({rows}, {vectors}, {lanes}, {dtype})")

    def of(self, dtype: str) -> Tile:
        """The same shape with other elements."""
        return Tile(self.rows, self.vectors, self.lanes, dtype)

    def with_rows(self, rows: int) -> Tile:
        return Tile(rows, self.vectors, self.lanes, self.element)


class PointerType(types.Type):
    """One address, or one for each row of a tile. Adding an integer advances all by that many elements."""

    def __init__(self, dtype: str, rows: int = 1) -> None:
        self.element, self.rows = dtype, rows
        self.pointer = ELEMENTS[dtype].as_pointer()
        super().__init__(f"Pointer({dtype}, {rows})")

    @classmethod
    def to(cls, array: types.Array) -> PointerType:
        if array.dtype.name not in ELEMENTS or array.dtype == types.boolean:
            raise TypingError(f"pointer: there is none to {array.dtype}")
        return cls(array.dtype.name)


class GeometryType(types.Type):
    """A named tuple of `geometry`, which is read from memory field by field."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(f"Geometry({kind.__module__}.{kind.__qualname__})")  # Numba tells types apart by name.


register_model(Tile)(lambda dmm, t: models.PrimitiveModel(dmm, t, ir.ArrayType(t.vector, t.rows * t.vectors)))
register_model(PointerType)(lambda dmm, t: models.PrimitiveModel(dmm, t, ir.ArrayType(t.pointer, t.rows)))
register_model(GeometryType)(lambda dmm, t: models.PrimitiveModel(dmm, t, I64.as_pointer()))


pack, unpack = cgutils.pack_array, cgutils.unpack_tuple
variable = cgutils.alloca_once_value  # The address of a new one, with its first value.


def make_tuple(builder: Builder, kind: types.Type, items: Sequence[ir.Value]) -> ir.Value:
    return builder.context.make_tuple(builder, kind, items)


def first_element(
    context: Any, builder: Builder, kind: types.Array, value: ir.Value, or_null: bool = False
) -> ir.Value:
    array = context.make_array(kind)(context, builder, value)
    return (
        builder.select(cgutils.is_null(builder, array.nitems), array.data.type(None), array.data)
        if or_null
        else array.data
    )


@lower_cast(types.Array, PointerType)
def _decay(context: Any, builder: Builder, source: types.Array, target: PointerType, value: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [first_element(context, builder, source, value)])


def _target_of(context: Any) -> Target:
    """The variant's in numdnn's compiler. In a user's own `@njit` code, the processor that Numba compiles for."""
    return getattr(context, "cpu_target", None) or _described(*context.codegen().magic_tuple())


@functools.cache
def _described(triple: str, processor: str, features: str) -> Target:
    architecture = triple.partition("-")[0]
    return Target(architecture, processor, tuple(word[1:] for word in features.split(",") if word.startswith("+")))


def implement(
    function: Callable[..., Any],
    define: Callable[..., Definition],
    *patterns: tuple[Any, ...],
    coerce: Callable[[Sequence[types.Type]], Sequence[types.Type]] = tuple,
) -> None:
    """Make `function` callable in kernels, on arguments whose types match one of `patterns`.

    `define` takes the arguments' types, and returns None to refuse them. Its `emit` takes and
    returns a tile or a pointer as a list of values. `coerce` gives the types that the arguments are first cast to.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Sequence[types.Type], keywords: dict[str, Any]) -> Any:
            arguments = coerce(arguments)
            found = None if keywords else define(*arguments)
            return found and signature(found[0], *arguments)

    def lower(context: Any, builder: Builder, call: Any, values: Sequence[ir.Value]) -> ir.Value:
        builder.context, builder.target = context, _target_of(context)
        found = define(*call.args)
        assert found is not None
        unpacked = (
            cgutils.unpack_tuple(builder, value) if isinstance(kind, Tile | PointerType) else value
            for kind, value in zip(call.args, values, strict=True)
        )
        result = found[1](builder, *unpacked)
        if found[0] == types.void:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, result) if isinstance(result, list) else result

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def kernel_function(model: Callable[..., Any], define: Callable[..., Definition], **options: Any) -> Callable[..., Any]:
    """A new function for kernels, as `implement` describes, with the name and docstring of `model`."""

    def function(*arguments: Any) -> Any:
        raise TypeError(f"{model.__name__} can only be called from an @njit function")

    function.__name__, function.__doc__ = model.__name__, model.__doc__
    implement(function, define, (types.VarArg(types.Any),), **options)
    return function


def primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Like `kernel_function`, with the arguments checked against the annotations of `define`.

    Where a kernel passes a Tile itself, and not its values, `define` also gets the Tile.
    """
    parameters, name = inspect.signature(define), define.__name__

    def coerce(kinds: Sequence[types.Type]) -> list[types.Type]:
        try:
            parameters.bind(*kinds)
        except TypeError as error:
            raise TypingError(f"{name}: {error}") from None
        named = zip(parameters.parameters.values(), kinds, strict=False)
        checked = [_checked(f"{name}: {one.name}", str(one.annotation), kind) for one, kind in named]
        return [*checked, *kinds[len(checked) :]]

    return kernel_function(
        define, lambda *kinds: define(*(getattr(k, "instance_type", k) for k in kinds)), coerce=coerce
    )


_ANNOTATIONS = {
    "Tile": (Tile, "a tile"),
    "PointerType": (PointerType, "a pointer or a contiguous array"),
    "Integer": (types.Integer, "an integer"),
    "types.Number": (types.Number, "a number"),
    "types.Array": (types.Array, "an array"),
}


def _checked(label: str, annotation: str, kind: Any) -> types.Type:
    expected, words = _ANNOTATIONS.get(annotation.removesuffix(" | None"), (types.Type, ""))
    if expected is PointerType and isinstance(kind, types.Array) and kind.is_contig:
        return PointerType.to(kind)
    if not isinstance(getattr(kind, "instance_type", kind), expected):
        raise TypingError(f"{label} must be {words}, not {kind}")
    return types.int64 if expected is types.Integer else kind


def call(builder: Builder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return vector([value] * vector.count)


def shuffle(builder: Builder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def spread(builder: Builder, scalar: ir.Value, lanes: int) -> ir.Value:
    """A vector with `scalar` in every lane."""
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, ir.VectorType(I32, lanes)(None))


def index(builder: Builder, value: ir.Value) -> ir.Value:
    """A signed integer as 64 bits."""
    return value if value.type == I64 else builder.sext(value, I64)


def leading(builder: Builder, tile: Tile, count: ir.Value) -> list[ir.Value]:
    """For each vector of a row, which lanes are among the first `count` columns. Any count will do."""
    count = call(builder, "llvm.smin.i64", I64, index(builder, count), I64(tile.columns))
    count = call(builder, "llvm.smax.i64", I64, count, I64(0))
    starts = range(0, tile.columns, tile.lanes)
    if has_mask_registers(builder) and tile.columns < 64:  # Scalar units are idle more often than vector ones.
        bits = builder.sub(builder.shl(I64(1), count), I64(1))
        parts = (builder.trunc(builder.lshr(bits, I64(first)), ir.IntType(tile.lanes)) for first in starts)
        return [builder.bitcast(part, ir.VectorType(I1, tile.lanes)) for part in parts]
    limit = spread(builder, builder.trunc(count, I32), tile.lanes)
    return [builder.icmp_signed("<", limit.type(list(range(first, first + tile.lanes))), limit) for first in starts]


def has_mask_registers(builder: Builder) -> bool:
    return "avx512bw" in builder.target.features
