"""Pointers, and moving tiles through them. Nothing is bounds-checked, and nothing need be aligned.

Loads and stores convert between the pointer's dtype and the tile's. Given a `count`, they touch
only that many columns, and the others load as zero.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from numdnn.backend import ITEMSIZES

from ..compiler.conversions import convert
from ..compiler.types import (
    ELEMENTS,
    I8,
    I32,
    I64,
    SCALARS,
    Builder,
    Definition,
    Integer,
    PointerType,
    Tile,
    call,
    first_element,
    has_mask_registers,
    implement,
    index,
    leading,
    primitive,
    spread,
    unpack,
)
from ..encoding import CACHE_LINE, PADDING, ZERO_ELEMENTS

Values = list[ir.Value]


def _advance(pointer: Any, offset: Any) -> Definition:
    if not (isinstance(pointer, PointerType) and isinstance(offset, types.Integer)):
        return None
    return pointer, lambda b, rows, offset: [b.gep(row, [index(b, offset)]) for row in rows]


def _is_present(pointer: Any) -> Definition:
    if not isinstance(pointer, PointerType):
        return None
    return types.boolean, lambda b, rows: b.icmp_unsigned("!=", rows[0], rows[0].type(None))


def _scalar_dtype(dtype: str) -> str:
    return {"float64": "float64", "float32": "float32", "float16": "float32", "bfloat16": "float32"}.get(dtype, "int64")


def _convert_scalar(b: Builder, value: ir.Value, source: str, target: str) -> ir.Value:
    if source == target:
        return value
    return b.extract_element(convert(b, spread(b, value, 4), source, target), I32(0))


def _get_item(pointer: Any, position: Any) -> Definition:
    if not isinstance(pointer, PointerType):
        return None
    dtype = _scalar_dtype(pointer.element)

    def emit(b: Builder, rows: Values, position: ir.Value) -> ir.Value:
        return _convert_scalar(b, b.load(b.gep(rows[0], [position]), align=1), pointer.element, dtype)

    return SCALARS[dtype], emit


def _set_item(pointer: Any, position: Any, value: Any) -> Definition:
    if not isinstance(pointer, PointerType):
        return None

    def emit(b: Builder, rows: Values, position: ir.Value, scalar: ir.Value) -> None:
        converted = _convert_scalar(b, scalar, types.unliteral(value).name, pointer.element)
        b.store(converted, b.gep(rows[0], [position]), align=1)

    return types.void, emit


implement(operator.add, _advance, (PointerType, types.Integer))
implement(operator.iadd, _advance, (PointerType, types.Integer))
implement(bool, _is_present, (PointerType,))
implement(operator.getitem, _get_item, (PointerType, types.Integer))
implement(operator.setitem, _set_item, (PointerType, types.Integer, types.Number))


def _zeros(b: Builder, pointer: PointerType) -> ir.Value:
    zeros = b.module.globals.get("zeros")
    if zeros is None:
        zeros = ir.GlobalVariable(b.module, ir.ArrayType(I64, ZERO_ELEMENTS), "zeros")
        zeros.initializer, zeros.linkage = zeros.value_type(None), "linkonce_odr"
        zeros.global_constant, zeros.align = True, 64
    return b.bitcast(zeros, pointer.pointer)


def _stack(b: Builder, pointer: PointerType, elements: int) -> ir.Value:
    with b.goto_entry_block():
        memory = b.alloca(ir.ArrayType(ELEMENTS[pointer.element], elements))
        memory.align = 64
    return b.bitcast(memory, pointer.pointer)


@primitive
def pointer(array: types.Array) -> Definition:
    """The address of an array's first element. That of an empty array tests false."""
    return PointerType.to(array), lambda b, value: [first_element(b.context, b, array, value, or_null=True)]


@primitive
def local(tile: Tile) -> Definition:
    """Room on the stack for the elements of a tile, which may be far larger than the registers."""
    pointer = PointerType(tile.element)
    return pointer, lambda b, _: [_stack(b, pointer, tile.rows * tile.columns)]


@primitive
def viewed(tile: Tile, pointer: PointerType) -> Definition:
    """The same address, as that of the tile's elements."""
    result = PointerType(tile.element, pointer.rows)
    return result, lambda b, _, rows: [b.bitcast(row, result.pointer) for row in rows]


@primitive
def strided(tile: Tile, first: PointerType, stride: Integer, count: Integer | None = None) -> Definition:
    """A pointer for each row, `stride` apart. Rows from `count` on repeat the last, which spares a tail loop."""

    def emit(b: Builder, _: Any, rows: Values, stride: ir.Value, count: ir.Value | None = None) -> Values:
        for row in range(1, tile.rows):
            step = stride if count is None else b.select(b.icmp_signed("<", I64(row), count), stride, I64(0))
            rows.append(b.gep(rows[-1], [step]))
        return rows

    return PointerType(first.element, tile.rows), emit


def _clipped(tile: Tile, line: PointerType, elsewhere: Callable[[Builder], ir.Value]) -> Definition:
    def emit(b: Builder, _: Any, line: Values, stride: ir.Value, first: ir.Value, step: ir.Value, size: Any) -> Values:
        other, rows = elsewhere(b), []
        for row in range(tile.rows):
            position = b.add(first, b.mul(step, I64(row)))
            rows.append(
                b.select(b.icmp_unsigned("<", position, size), b.gep(line[0], [b.mul(position, stride)]), other)
            )
        return rows

    return PointerType(line.element, tile.rows), emit


@primitive
def padded(tile: Tile, line: PointerType, stride: Integer, first: Integer, step: Integer, size: Integer) -> Definition:
    """Rows to read: pixels `first`, `first + step`, ... of a line of `size` pixels, with zeros all round it."""
    return _clipped(tile, line, lambda b: _zeros(b, line))


@primitive
def cropped(tile: Tile, line: PointerType, stride: Integer, first: Integer, step: Integer, size: Integer) -> Definition:
    """Like `padded`, for rows to write. What falls outside the line is thrown away."""
    return _clipped(tile, line, lambda b: _stack(b, line, tile.columns))


def patch(height: int, width: int, to_write: bool = False) -> Callable[..., Any]:
    """`padded`, or `cropped` if `to_write`, for a patch of an image. Its pointers may advance by ZERO_ELEMENTS."""

    def pointers(image: PointerType, down: Any, across: Any) -> Definition:
        """Each axis is given as its stride, the patch's first position on it, and its size."""

        def steps(b: Builder, axis: ir.Value, count: int) -> list[tuple[ir.Value, ir.Value]]:
            stride, first, size = unpack(b, axis)
            positions = [b.add(first, I64(i)) for i in range(count)]
            return [(b.icmp_unsigned("<", position, size), b.mul(position, stride)) for position in positions]

        def emit(b: Builder, origin: Values, down: ir.Value, across: ir.Value) -> Values:
            other = _stack(b, image, ZERO_ELEMENTS) if to_write else _zeros(b, image)
            pixels = itertools.product(steps(b, down, height), steps(b, across, width))
            return [b.select(b.and_(p, q), b.gep(origin[0], [b.add(i, j)]), other) for (p, i), (q, j) in pixels]

        return PointerType(image.element, height * width), emit

    return primitive(pointers)


@primitive
def indirect(tile: Tile, base: PointerType, offsets: PointerType) -> Definition:
    """Row `r` is at `base + offsets[r]`. Where that is PADDING, it is ZERO_ELEMENTS zeros."""

    def emit(b: Builder, _: Any, origin: Values, table: Values) -> Values:
        entries = [b.load(b.gep(table[0], [I64(row)])) for row in range(tile.rows)]
        zeros = _zeros(b, base)
        return [b.select(b.icmp_signed("==", e, I64(PADDING)), zeros, b.gep(origin[0], [e])) for e in entries]

    return PointerType(base.element, tile.rows), emit


def _vector_addresses(b: Builder, tile: Tile, pointer: PointerType, rows: Values) -> Values:
    vector = ir.VectorType(ELEMENTS[pointer.element], tile.lanes).as_pointer()
    return [b.bitcast(b.gep(row, [I64(c)]), vector) for row in rows for c in range(0, tile.columns, tile.lanes)]


def _masked(b: Builder, dtype: str, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """A masked load or store. Where LLVM would make a branch of each lane, that code exists once, out of line."""

    def emit(b: Builder, *arguments: ir.Value) -> ir.Value:
        *value, address, mask = arguments
        return call(b, name, result, *value, address, I32(1), mask, *([] if value else [result(None)]))

    if has_mask_registers(b) or ("avx" in b.target.features and ITEMSIZES[dtype] >= 4):
        return emit(b, *arguments)
    function = b.module.globals.get(f"outlined.{name}")
    if function is None:
        function = ir.Function(b.module, ir.FunctionType(result, [a.type for a in arguments]), f"outlined.{name}")
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        value = emit(body, *function.args)
        body.ret_void() if result == ir.VoidType() else body.ret(value)
    return b.call(function, arguments)


def _whole_or_masked(b: Builder, tile: Tile, count: ir.Value | None, access: Callable[[Any], Values]) -> Values:
    """The results of `access(masks)`, where `masks` is None if the rows are whole."""
    if count is None:
        return access(None)
    if has_mask_registers(b):
        return access(leading(b, tile, count))
    with b.if_else(b.icmp_signed(">=", count, I64(tile.columns)), likely=True) as (whole, partial):
        with whole:
            first, first_block = access(None), b.block
        with partial:
            second, second_block = access(leading(b, tile, count)), b.block
    merged = [b.phi(value.type) for value in first]
    for phi, one, other in zip(merged, first, second, strict=True):
        phi.add_incoming(one, first_block)
        phi.add_incoming(other, second_block)
    return merged


def _mangled(tile: Tile, pointer: PointerType) -> tuple[ir.VectorType, str]:
    vector = ir.VectorType(ELEMENTS[pointer.element], tile.lanes)
    name = f"v{tile.lanes}{vector.element.intrinsic_name}"
    return vector, f"{name}.p0{name}"


@primitive
def load(tile: Tile, source: PointerType, count: Integer | None = None) -> Definition:
    """Load a tile. A single pointer gives every row the same values."""
    vector, suffix = _mangled(tile, source)

    def emit(b: Builder, _: Any, rows: Values, count: ir.Value | None = None) -> Values:
        addresses = _vector_addresses(b, tile, source, rows)

        def access(masks: Values | None) -> Values:
            if masks is None:
                return [b.load(address, align=1) for address in addresses]
            pairs = zip(addresses, masks * source.rows, strict=True)
            return [_masked(b, source.element, f"llvm.masked.load.{suffix}", vector, *pair) for pair in pairs]

        values = [convert(b, v, source.element, tile.element) for v in _whole_or_masked(b, tile, count, access)]
        return values * (tile.rows // source.rows)

    return (tile, emit) if source.rows in (1, tile.rows) else None


@primitive
def store(target: PointerType, tile: Tile, count: Integer | None = None) -> Definition:
    """Store a tile, through a pointer for each row."""
    _, suffix = _mangled(tile, target)

    def emit(b: Builder, rows: Values, values: Values, count: ir.Value | None = None) -> None:
        values = [convert(b, value, tile.element, target.element) for value in values]
        addresses = _vector_addresses(b, tile, target, rows)

        def access(masks: Values | None) -> Values:
            for i, (value, address) in enumerate(zip(values, addresses, strict=True)):
                if masks is None:
                    b.store(value, address, align=1)
                else:
                    mask = masks[i % tile.vectors]
                    _masked(b, target.element, f"llvm.masked.store.{suffix}", ir.VoidType(), value, address, mask)
            return []

        _whole_or_masked(b, tile, count, access)

    return (types.void, emit) if target.rows == tile.rows else None


@primitive
def splat(tile: Tile, source: PointerType) -> Definition:
    """Fill each row with the one element that its pointer addresses."""

    def emit(b: Builder, _: Any, rows: Values) -> Values:
        scalars = [spread(b, b.load(row, align=1), tile.lanes) for row in rows]
        values = [convert(b, scalar, source.element, tile.element) for scalar in scalars]
        return [value for value in values for _ in range(tile.vectors)] * (tile.rows // source.rows)

    return (tile, emit) if source.rows in (1, tile.rows) else None


def _prefetcher(writes: bool) -> Callable[..., Any]:
    def prefetch(pointer: PointerType, tile: Tile | None = None) -> Definition:
        """Start to bring each row's first element, or all of a tile, into cache. Any address is safe."""
        level_2, data = I32(2), I32(1)
        lines = range(0, tile.columns if tile else 1, CACHE_LINE // ITEMSIZES[pointer.element])

        def emit(b: Builder, rows: Values, _: Any = None) -> None:
            for address in (b.bitcast(b.gep(row, [I64(line)]), I8.as_pointer()) for row in rows for line in lines):
                call(b, "llvm.prefetch.p0i8", ir.VoidType(), address, I32(int(writes)), level_2, data)

        return types.void, emit

    return primitive(prefetch)


prefetch, prefetch_to_write = _prefetcher(writes=False), _prefetcher(writes=True)
