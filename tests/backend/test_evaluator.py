"""The contract's definitions, on a backend whose instructions are NumPy's and round as a kernel's do."""

import numpy as np
import pytest

from numdnn.backend import Expr, evaluate, expr, separated

from .primitives import EVERY, check, trial


def _split(x):
    mantissa, exponent = np.frexp(x)
    low = mantissa < np.sqrt(x.dtype.type(0.5))
    return np.where(low, mantissa * 2, mantissa), (exponent - low).astype(x.dtype)


def _repeat(term, value, test, body):
    while test(value).any():
        value = body(value)
    return value


SAME = "where less less_equal equal not_equal add subtract multiply negative divide sqrt exp copysign"
INSTRUCTIONS = {
    **{op: lambda term, *values: getattr(np, term.op)(*values) for op in SAME.split()},
    **{f"bitwise_{op}": lambda term, *values: getattr(np, term.op)(*values) for op in ("and", "or", "xor")},
    "number": lambda term: np.array(term.detail, term.type),
    "absolute": lambda term, x: None if term.type == "int64" else abs(x),
    "mantissa": lambda term, x: _split(x)[0],
    "exponent": lambda term, x: _split(x)[1],
    "quotient": lambda term, x, y: (x.astype(np.uint64) // y.astype(np.uint64)).astype(np.int64),
    "shift_up": lambda term, x, y: x << y,
    "shift_down": lambda term, x, y: x >> y,
    "convert": lambda term, x: x.astype(term.detail).astype(term.type),
    "repeat": _repeat,
}


@pytest.mark.parametrize(("op", "kind"), EVERY)
def test_each_primitive_is_numpys(op, kind):
    term, values = trial(op, kind)
    with np.errstate(all="ignore"):
        (actual,) = evaluate(term, INSTRUCTIONS, values)
    assert actual.dtype == term.type
    check(term, values, actual)


def test_the_structure_has_no_numbers_even_when_they_are_equal():
    x = expr.operand(0, "float32")
    (first, numbers), (second, _) = separated(x * 2.0 + 2.0, 1), separated(x * 0.5 + 3.0, 1)
    assert first is second is Expr.parse("add(multiply(float32[0],float32[1]),float32[2])")
    assert [number.detail for number in numbers] == [2.0, 2.0]


def test_a_shared_term_is_computed_once():
    term, calls = expr.operand(0, "float64"), []
    for _ in range(2000):
        term = term + term
    assert evaluate(term, {"add": lambda term, x, y: calls.append(term) or x + y}, [1]) == [2**2000]
    assert len(calls) == 2000
