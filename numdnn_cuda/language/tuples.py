"""Tuples whose length and types are known only when a kernel is compiled, and tables among its parameters."""

from __future__ import annotations

import functools
import operator
from typing import Any

from ..compiler.emitter import Emitter, primitive
from ..compiler.operators import OPERATORS
from ..compiler.types import GLOBAL, I32, I64, INT32, INT64, PointerType, Value


@primitive
def each(b: Emitter, functions: Any, columns: tuple[Any, ...], *shared: Any) -> tuple[Value, ...]:
    """`tuple(f(*items, *shared) for f, *items in zip(functions, *columns))`. One function may stand for all."""

    def passed(item: Any) -> Value:
        return Value(INT32, I32(item)) if type(item) is int else b.frontend.pack(b.builder, item)

    functions = functions if isinstance(functions, tuple) else [functions] * len(columns[0])
    rows = zip(functions, *columns, strict=True)
    return tuple(b.frontend.call(b.builder, function, list(map(passed, (*row, *shared)))) for function, *row in rows)


@primitive
def picked(b: Emitter, items: tuple[Any, ...], places: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(items[place] for place in places)


@primitive
def prefixed(b: Emitter, item: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    return (item, *items)


@primitive
def added(b: Emitter, *terms: Value) -> Value:
    """Of vectors of one type, from left to right. Integers wrap."""
    add = b.fadd if terms[0].type.dtype.startswith("float") else b.add
    return Value(terms[0].type, functools.reduce(add, (term.ir for term in terms)))


@primitive
def digits_of(b: Emitter, number: Value, radices: tuple[Any, ...]) -> tuple[Value, ...]:
    """Of an int32, fastest first. They are one more than the Divisors."""
    digits = []
    for radix in radices:
        number, digit = OPERATORS[divmod].emit(b, number, radix)
        digits.append(digit)
    return (*digits, number)


@primitive
def dot(b: Emitter, digits: tuple[Value, ...], steps: tuple[Value, ...]) -> Value:
    """In 64 bits, of int32 digits that are not negative."""
    terms = (b.mul(b.zext(digit.ir, I64), step.ir) for digit, step in zip(digits, steps, strict=True))
    return Value(INT64, functools.reduce(b.add, terms))


@primitive
def entry(b: Emitter, table: Value, place: Value) -> Value:
    """An int64 of a Table."""
    address = OPERATORS[operator.add].emit(b, table, OPERATORS[operator.mul].emit(b, place, Value(INT32, I32(8))))
    return Value(INT64, b.ptx("ld.param.b64 $0, [$1];", [I64], address.ir)[0])


@primitive
def pointer_to(b: Emitter, dtype: str, address: Value) -> Value:
    kind = PointerType(dtype, GLOBAL)
    return Value(kind, b.inttoptr(address.ir, kind.llvm))
