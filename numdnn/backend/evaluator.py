"""From an Expr to a backend's instructions, while it compiles a kernel. No source text is made.

A backend supplies these, each as `instruction(term, *values)`, for the types that PRIMITIVES allows:

    number (a constant of the kernel), index, where, less, less_equal, equal, not_equal
    add, subtract, multiply, negative, bitwise_and, bitwise_or, bitwise_xor. Integers wrap.
    divide, absolute, sqrt, exp, copysign: of floats.
    exponent, mantissa: the floats `e` and `m` of a positive, normal `m * 2**e`, with `m` within a factor of √2 of 1.
    quotient: of int64 taken as unsigned, and never by 0.
    shift_up, shift_down: by 0 to 63 places, the second with the sign.
    convert: to the dtype `term.detail`, as `cast`. It is never to bool, nor from a float that int64 cannot hold,
        and only int64 becomes a smaller integer.
    repeat: given a value and two functions, `while any(test(value)): value = body(value)`.

Any other primitive has a definition in those. A backend may supply a faster one, and return None where it has none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .definitions import definition, loop
from .expr import Expr

Instructions = Mapping[str, Callable[..., Any]]


def evaluate(expr: Expr, instructions: Instructions, operands: Sequence[Any]) -> list[Any]:
    """The value of each result, with each term computed once. Values are whatever the instructions take and give."""

    def function_of(inner: Expr, others: Sequence[Any]) -> Callable[[Any], Any]:
        return lambda value: evaluate(inner, instructions, [value, *others])[0]

    values: dict[Expr, Any] = {}
    for term in expr.terms():
        arguments = [values[argument] for argument in term.arguments]
        if term.op in ("operand", "together"):
            value = arguments or operands[term.detail]
        elif term.op == "repeat":
            test, body = (function_of(part, arguments[1:]) for part in loop(term))
            value = instructions["repeat"](term, arguments[0], test, body)
        elif term.op not in instructions or (value := instructions[term.op](term, *arguments)) is None:
            (value,) = evaluate(definition(term), instructions, arguments)
        values[term] = value
    return [values[result] for result in expr.results]
