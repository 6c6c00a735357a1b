"""Lane-wise arithmetic on tiles. A scalar on either side takes the tile's type.

A product and a sum fuse where the processor can do that. Nothing is reassociated, and NaN is kept.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ..compiler.conversions import convert
from ..compiler.types import (
    F32,
    I16,
    I32,
    I64,
    SCALARS,
    Builder,
    Definition,
    Integer,
    Tile,
    call,
    constant,
    has_mask_registers,
    implement,
    leading,
    primitive,
    shuffle,
    spread,
    unpack,
)

Values = list[ir.Value]
Binary = Callable[[Builder, ir.Value, ir.Value], ir.Value]

CONTRACT = ("contract",)


def _operand(b: Builder, tile: Tile, kind: types.Type, value: Any) -> Values:
    if isinstance(kind, Tile):
        return value
    dtype = tile.element if tile.element in SCALARS else "float32" if "float" in tile.element else "int64"
    vector = spread(b, b.context.cast(b, value, kind, SCALARS[dtype]), tile.lanes)
    return [convert(b, vector, dtype, tile.element)] * (tile.rows * tile.vectors)


def _common(*kinds: types.Type) -> Tile | None:
    """The one tile type among operands that are otherwise numbers."""
    others = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return tile if len(others) == 1 and isinstance(tile := others.pop(), Tile) else None


def _lanewise(emit: Binary, dtype: str | None = None) -> Callable[..., Definition]:
    def define(left: types.Type, right: types.Type) -> Definition:
        tile = _common(left, right)
        if tile is None:
            return None

        def emit_all(b: Builder, x: Any, y: Any) -> Values:
            pairs = zip(_operand(b, tile, left, x), _operand(b, tile, right, y), strict=True)
            return [emit(b, *pair) for pair in pairs]

        return tile.of(dtype or tile.element), emit_all

    return define


def comparison(relation: str) -> Binary:
    def emit(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        if isinstance(x.type.element, ir.IntType):
            return b.icmp_signed(relation, x, y)
        return (b.fcmp_unordered if relation == "!=" else b.fcmp_ordered)(relation, x, y)

    return emit


def _add(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.add(x, y) if isinstance(x.type.element, ir.IntType) else b.fadd(x, y, flags=CONTRACT)


def _multiply(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.fmul(x, y, flags=CONTRACT)


def _maximum(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", y, x), y, x)


def _minimum(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", y, x), y, x)


_OPERATORS = [
    (_lanewise(_add), operator.add, operator.iadd),
    (_lanewise(lambda b, x, y: b.fsub(x, y, flags=CONTRACT)), operator.sub, operator.isub),
    (_lanewise(_multiply), operator.mul, operator.imul),
    (_lanewise(lambda b, x, y: b.fdiv(x, y)), operator.truediv),
    (_lanewise(lambda b, x, y: b.or_(x, y)), operator.or_),
    (_lanewise(comparison("<"), "bool"), operator.lt),
    (_lanewise(comparison("<="), "bool"), operator.le),
    (_lanewise(comparison(">"), "bool"), operator.gt),
    (_lanewise(comparison(">="), "bool"), operator.ge),
    (_lanewise(comparison("=="), "bool"), operator.eq),
    (_lanewise(comparison("!="), "bool"), operator.ne),
]
for _define, *_functions in _OPERATORS:
    for _function in _functions:
        implement(_function, _define, (Tile, Tile), (Tile, types.Number), (types.Number, Tile))

maximum = primitive(_lanewise(_maximum))  # One instruction. A NaN on the left is kept, one on the right is not.
minimum = primitive(_lanewise(_minimum))  # Likewise.


def _unary(emit: Callable[[Builder, ir.Value], ir.Value]) -> Callable[..., Definition]:
    def define(tile: types.Type) -> Definition:
        return (tile, lambda b, values: [emit(b, value) for value in values]) if isinstance(tile, Tile) else None

    return define


def intrinsic(b: Builder, name: str, *vectors: ir.Value) -> ir.Value:
    vector = vectors[0].type
    return call(b, f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}", vector, *vectors)


implement(operator.neg, _unary(lambda b, x: b.fneg(x)), (Tile,))
implement(abs, _unary(lambda b, x: intrinsic(b, "fabs", x)), (Tile,))
sqrt = primitive(_unary(lambda b, x: intrinsic(b, "sqrt", x)))


@primitive
def full(tile: Tile, scalar: types.Number) -> Definition:
    """A tile with one value everywhere."""
    return tile, lambda b, _, value: _operand(b, tile, scalar, value)


@primitive
def cast(tile: Tile, source: Tile) -> Definition:
    """The values of `source` in the dtype of `tile`."""
    return tile, lambda b, _, values: [convert(b, value, source.element, tile.element) for value in values]


@primitive
def where(condition: Tile, chosen: types.Type, other: types.Type) -> Definition:
    tile = _common(chosen, other)
    if tile is None:
        return None

    def emit(b: Builder, masks: Values, x: Any, y: Any) -> Values:
        triples = zip(masks, _operand(b, tile, chosen, x), _operand(b, tile, other, y), strict=True)
        return [b.select(*triple) for triple in triples]

    return tile, emit


@primitive
def first_columns(tile: Tile, count: Integer) -> Definition:
    """A condition that holds in the first `count` columns."""
    return tile.of("bool"), lambda b, _, count: leading(b, tile, count) * tile.rows


@primitive
def column_bits(condition: Tile) -> Definition:
    """For a tile of one vector per row, an integer whose bit `c` says whether the condition holds in column `c`."""

    def emit(b: Builder, masks: Values) -> ir.Value:
        return b.zext(b.bitcast(functools.reduce(b.or_, masks), ir.IntType(condition.lanes)), I64)

    return types.int64, emit


def _reduced(combine: Binary, b: Builder, values: Values) -> ir.Value:
    while len(values) > 1:
        values = [*values[2:], combine(b, values[0], values[1])]
    (vector,) = values
    while (half := vector.type.count // 2) > 0:
        vector = combine(b, *(shuffle(b, vector, vector, range(i, i + half)) for i in (0, half)))
    return b.extract_element(vector, I32(0))


def _reduction(combine: Binary) -> Callable[..., Definition]:
    def define(tile: Tile) -> Definition:
        return SCALARS[tile.element], functools.partial(_reduced, combine)

    return define


total = primitive(_reduction(_add))  # Of all the tile's elements, in a fixed order.
largest = primitive(_reduction(_maximum))


@primitive
def row_totals(tile: Tile) -> Definition:
    """One column, with the `total` of each row."""

    def emit(b: Builder, values: Values) -> Values:
        return [
            spread(b, _reduced(_add, b, values[v : v + tile.vectors]), 1) for v in range(0, len(values), tile.vectors)
        ]

    return Tile(tile.rows, 1, 1, tile.element), emit


@primitive
def largest_by_column(tile: Tile) -> Definition:
    """One row, with the maximum of each column."""

    def emit(b: Builder, values: Values) -> Values:
        return [
            functools.reduce(functools.partial(_maximum, b), values[v :: tile.vectors]) for v in range(tile.vectors)
        ]

    return tile.with_rows(1), emit


def _horner(b: Builder, values: Values, coefficients: Values) -> Values:
    results = coefficients[-1:] * len(values)
    for coefficient in reversed(coefficients[:-1]):
        results = [intrinsic(b, "fmuladd", *pair, coefficient) for pair in zip(results, values, strict=True)]
    return results


@primitive
def polynomial(tile: Tile, coefficients: types.UniTuple) -> Definition:
    """A polynomial of each lane, with coefficients from the constant term up."""

    def emit(b: Builder, values: Values, scalars: ir.Value) -> Values:
        vectors = [_operand(b, tile, coefficients.dtype, scalar)[0] for scalar in unpack(b, scalars)]
        return _horner(b, values, vectors)

    return tile, emit


class _Format(NamedTuple):
    """What `exp` must know of a floating-point type."""

    integer: ir.IntType
    mantissa_bits: int
    bias: int
    exp_series: tuple[float, ...]  # For arguments up to ln(2) / 2.
    log_terms: int
    ln2: tuple[float, float]  # A part whose small multiples are exact, and the rest.


_EXP_FIT = (1.0, 1.0, 0.49999994, 0.166665211, 0.041668389, 0.00836871658, 0.00138145988)  # Minimax, to 4e-9.
_EXP_TAYLOR = tuple(1 / math.factorial(k) for k in range(14))
FORMATS = {
    "f32": _Format(I32, 23, 127, _EXP_FIT, 8, (0.693359375, -2.12194440e-4)),
    "f64": _Format(I64, 52, 1023, _EXP_TAYLOR, 14, (6.93147180369123816490e-01, 1.90821492927058770002e-10)),
}


def exponentials(b: Builder, values: Values) -> Values:
    """`2**n * exp(x - n ln 2)` for the nearest integer n. (`llvm.exp` would call libm for each lane.)

    The vectors go step by step together, since a processor looks ahead over only a few such long chains.
    """
    kind = values[0].type
    form, number = FORMATS[kind.element.intrinsic_name], functools.partial(constant, kind)
    floor, ceiling = (number(n * math.log(2)) for n in (-form.bias - form.mantissa_bits, form.bias + 2))
    stays, xs = [b.fcmp_unordered(">=", x, floor) for x in values], [_minimum(b, x, ceiling) for x in values]
    can_scale = has_mask_registers(b) and kind == ir.VectorType(F32, 16)
    if not can_scale:  # Vanishing lanes compute exp(0) instead, because underflow is very slow on Intel's processors.
        xs = [b.select(mask, x, number(0.0)) for mask, x in zip(stays, xs, strict=True)]
    magic = number(1.5 * 2**form.mantissa_bits)  # Adding it rounds, and leaves n in the low bits.
    shifted = [intrinsic(b, "fmuladd", x, number(1 / math.log(2)), magic) for x in xs]
    ns = [b.fsub(value, magic) for value in shifted]
    for part in form.ln2:
        xs = [intrinsic(b, "fmuladd", n, number(-part), x) for n, x in zip(ns, xs, strict=True)]
    rests = _horner(b, xs, [*map(number, form.exp_series)])
    if can_scale:
        name, current_rounding = "llvm.x86.avx512.mask.scalef.ps.512", I32(4)
        operands = zip(rests, ns, [number(0.0)] * len(ns), [b.bitcast(mask, I16) for mask in stays], strict=True)
        return [call(b, name, kind, *each, current_rounding) for each in operands]
    results = (_scaled(b, rest, value, magic, form) for rest, value in zip(rests, shifted, strict=True))
    return [b.select(mask, result, number(0.0)) for mask, result in zip(stays, results, strict=True)]


def _scaled(b: Builder, x: ir.Value, shifted: ir.Value, magic: ir.Value, form: _Format) -> ir.Value:
    """`x * 2**n`. That power may be out of range when the result is not, so it is applied in two halves."""
    integers = ir.VectorType(form.integer, x.type.count)
    exponents = b.add(
        b.sub(b.bitcast(shifted, integers), b.bitcast(magic, integers)), constant(integers, 2 * form.bias)
    )
    half = b.lshr(exponents, constant(integers, 1))
    for exponent in (half, b.sub(exponents, half)):
        x = b.fmul(x, b.bitcast(b.shl(exponent, constant(integers, form.mantissa_bits)), x.type))
    return x


@primitive
def exp(tile: Tile) -> Definition:
    return tile, exponentials


def _log(b: Builder, x: ir.Value) -> ir.Value:
    """For x from 1 up, or NaN: `n ln 2 + 2 atanh((m - 1) / (m + 1))`, where `x = 2**n * m` and m is near 1."""
    form = FORMATS[x.type.element.intrinsic_name]
    integers = ir.VectorType(form.integer, x.type.count)
    bits, shift, one = b.bitcast(x, integers), constant(integers, form.mantissa_bits), constant(x.type, 1.0)
    n = b.lshr(b.sub(bits, b.bitcast(constant(x.type, math.sqrt(0.5)), integers)), shift)
    m = b.bitcast(b.sub(bits, b.shl(n, shift)), x.type)
    s = b.fdiv(b.fsub(m, one), b.fadd(m, one))
    series = [constant(x.type, 2 / (2 * k + 1)) for k in range(form.log_terms)]
    result = b.fmul(s, *_horner(b, [b.fmul(s, s)], series))
    for part in reversed(form.ln2):
        result = intrinsic(b, "fmuladd", b.sitofp(n, x.type), constant(x.type, part), result)
    return b.select(b.fcmp_unordered("uno", x, x), x, result)


log = primitive(_unary(_log))
