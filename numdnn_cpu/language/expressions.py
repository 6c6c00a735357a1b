"""An Expr on tiles: the instructions in which the contract's `evaluate` computes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from numdnn.backend import FLOATS, Expr, evaluate

from ..compiler.conversions import convert
from ..compiler.fields import constant_word
from ..compiler.types import (
    ELEMENTS,
    F64,
    I64,
    Builder,
    Definition,
    Tile,
    constant,
    kernel_function,
    make_tuple,
    pack,
    spread,
    unpack,
    variable,
)
from .arithmetic import CONTRACT, FORMATS, Values, comparison, exponentials, intrinsic

_ROUNDINGS = {"rint": "nearbyint", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}


def evaluator(structure: Expr, tile: Tile, stacked: int = 0) -> Callable[..., Any]:
    """Makes `compute(operands, numbers)`, which gives a tuple of the results as tiles of the shape of `tile`.

    The operands that follow those in the tuple are `numbers`, the words of `encoding.number_words`. The last
    `stacked` results come as the rows of one tile.
    """
    kinds = [tile.of(result.type) for result in structure.results]
    if stacked:
        kinds[-stacked:] = [kinds[-1].with_rows(stacked)]
    result = types.BaseTuple.from_types(kinds)

    def define(operands: Any, numbers: Any) -> Definition:
        def emit(b: Builder, tiles: ir.Value, words: list[ir.Value]) -> ir.Value:
            given, first = [unpack(b, value) for value in unpack(b, tiles, len(operands))], len(operands)
            places = {term.detail: term.type for term in structure.terms() if term.op == "operand"}
            count = tile.rows * tile.vectors
            known = [
                [_number(b, words[0], k - first, places[k], tile.lanes)] * count for k in sorted(places) if k >= first
            ]
            table = {op: _on_each(emit, count) for op, emit in _instructions(b, tile.lanes).items()}
            results = evaluate(structure, table | {"repeat": functools.partial(_repeat, b)}, given + known)
            if stacked:
                results[-stacked:] = [[value for row in results[-stacked:] for value in row]]
            return make_tuple(b, result, [pack(b, values) for values in results])

        return result, emit

    return kernel_function(evaluator, define)


def _number(b: Builder, words: ir.Value, place: int, kind: str, lanes: int) -> ir.Value:
    word = constant_word(b, b.gep(words, [I64(place)]))
    if kind in FLOATS:
        return convert(b, spread(b, b.bitcast(word, F64), lanes), "float64", kind)
    return spread(b, b.trunc(word, ELEMENTS[kind]), lanes)


def _on_each(emit: Callable[..., Any], count: int) -> Callable[..., Values | None]:
    def instruction(term: Expr, *tiles: Values) -> Values | None:
        vectors = [emit(term, *(tile[v] for tile in tiles)) for v in range(count)]
        return None if vectors[0] is None else vectors

    return instruction


def _instructions(b: Builder, lanes: int) -> dict[str, Callable[..., Any]]:
    def vector(dtype: str) -> ir.VectorType:
        return ir.VectorType(ELEMENTS[dtype], lanes)

    def plain(emit: Callable[..., ir.Value]) -> Callable[..., Any]:
        return lambda term, *values: emit(*values)

    def either(real: Callable[..., ir.Value], integer: Callable[..., ir.Value]) -> Callable[..., Any]:
        return lambda term, *values: real(*values, flags=CONTRACT) if term.type in FLOATS else integer(*values)

    def of_floats(name: str) -> Callable[..., Any]:
        return lambda term, *values: intrinsic(b, name, *values) if term.type in FLOATS else None

    def converted(term: Expr, x: ir.Value) -> ir.Value:
        return convert(b, convert(b, x, term.arguments[0].type, term.detail), term.detail, term.type)

    def split(term: Expr, x: ir.Value) -> ir.Value:
        form = FORMATS[x.type.element.intrinsic_name]
        integers = ir.VectorType(form.integer, lanes)
        bits, shift = b.bitcast(x, integers), constant(integers, form.mantissa_bits)
        exponent = b.ashr(b.sub(bits, b.bitcast(constant(x.type, math.sqrt(0.5)), integers)), shift)
        if term.op == "mantissa":
            return b.bitcast(b.sub(bits, b.shl(exponent, shift)), x.type)
        return b.sitofp(b.trunc(exponent, vector("int32")), x.type)  # Only AVX-512 converts 64-bit integers.

    relations = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
    has_rounding = not {"sse4.1", "neon"}.isdisjoint(b.target.features)  # Otherwise LLVM would call libm.
    return {
        "number": lambda term: constant(vector(term.type), term.detail),
        "add": either(b.fadd, b.add),
        "subtract": either(b.fsub, b.sub),
        "multiply": either(b.fmul, b.mul),
        "negative": either(b.fneg, b.neg),
        "divide": plain(b.fdiv),
        "quotient": plain(b.udiv),
        "where": plain(b.select),
        "bitwise_and": plain(b.and_),
        "bitwise_or": plain(b.or_),
        "bitwise_xor": plain(b.xor),
        "shift_up": plain(b.shl),
        "shift_down": plain(b.ashr),
        "absolute": of_floats("fabs"),
        "sqrt": of_floats("sqrt"),
        "copysign": of_floats("copysign"),
        "exp": lambda term, x: exponentials(b, [x])[0],
        "mantissa": split,
        "exponent": split,
        "convert": converted,
        **{op: plain(functools.partial(comparison(relation), b)) for op, relation in relations.items()},
        **{op: of_floats(name) for op, name in _ROUNDINGS.items() if has_rounding},
    }


def _repeat(b: Builder, term: Expr, values: Values, test: Callable[..., Values], body: Callable[..., Values]) -> Values:
    state, mask = variable(b, pack(b, values)), ir.IntType(values[0].type.count)
    check, again, done = (b.append_basic_block(name) for name in ("check", "again", "done"))
    b.branch(check)
    b.position_at_end(check)
    values = unpack(b, b.load(state))
    lanes = b.bitcast(functools.reduce(b.or_, test(values)), mask)
    b.cbranch(b.icmp_unsigned("!=", lanes, mask(0)), again, done).set_weights([1, 99])
    b.position_at_end(again)
    b.store(pack(b, body(values)), state)
    b.branch(check)
    b.position_at_end(done)
    return values
