"""From a trace to an Expr: NumPy's ufuncs in terms of the primitives.

Each is written so that its derivative, which is taken through those terms, is right as well.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..._errors import ArgumentTypeError
from ...backend import FLOATS, Activation, Expr
from ...backend.expr import PRIMITIVES, TYPES, activated, apply, cast, number, operand, type_for, where
from ...backend.tensor import COMPUTED
from .tracing import Trace

_LARGE = 2.0**30  # Beyond it, x * x + 1 is x * x.
_SAME_AS = {"fabs": "absolute", "float_power": "power", "radians": "deg2rad", "degrees": "rad2deg"}
_OF_BOOLS = {"add": "logical_or", "maximum": "logical_or", "multiply": "logical_and", "minimum": "logical_and"}

copysign, exp, expm1, log, log1p, maximum, minimum, sqrt, equal = (
    partial(apply, op) for op in ("copysign", "exp", "expm1", "log", "log1p", "maximum", "minimum", "sqrt", "equal")
)


def _is_nan(x: Expr) -> Expr:
    return apply("not_equal", x, x)


def _odd(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """From its values for x >= 0. Through `abs`, the slope at 0 would be 0."""
    return lambda x: copysign(number(1, x.type), x) * function(copysign(number(1, x.type), x) * x)


def _cosh(x: Expr) -> Expr:
    return 0.5 * exp(0.5 * x) * exp(0.5 * x) + 0.5 * exp(-0.5 * x) * exp(-0.5 * x)


def _cbrt(x: Expr) -> Expr:
    rough = apply("power", x, 1 / 3)
    return where((x > 0) & (x < math.inf), (2.0 * rough + x / (rough * rough)) / 3.0, rough)


def _hypot(x: Expr, y: Expr) -> Expr:
    large, ratio = maximum(abs(x), abs(y)), minimum(abs(x), abs(y)) / maximum(abs(x), abs(y))
    length = where(equal(large, 0), 0.0, large * sqrt(1.0 + ratio * ratio))
    return where(equal(abs(x), math.inf) | equal(abs(y), math.inf), math.inf, length)


def _logaddexp(x: Expr, y: Expr, unit: float = 1.0) -> Expr:
    return maximum(x, y) + log1p(exp(where(equal(x, y), 0.0, -abs(x - y)) * unit)) / unit


def _whole_power(x: Expr, exponent: Any) -> Expr:
    if isinstance(exponent, Expr) or exponent < 0:
        raise ArgumentTypeError("raises an integer to a power that is negative or is no plain number; use a float")
    root = _whole_power(x, exponent // 2) if exponent else number(1, "int64")
    return root * root * x if exponent % 2 else root * root


_Table = dict[str, Callable[..., Expr]]

_OF_ANY: _Table = {
    **dict.fromkeys(("same", "positive", "conjugate"), lambda x: x),
    "zeros_like": lambda x: number(0, x.type),
    "ones_like": lambda x: number(1, x.type),
    "square": lambda x: x * x,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "at_least": lambda x, low: where((x < low) | _is_nan(low), low, x),
    "at_most": lambda x, high: where((x > high) | _is_nan(high), high, x),
    "fmax": lambda x, y: where(_is_nan(x), y, where(_is_nan(y), x, maximum(x, y))),
    "fmin": lambda x, y: where(_is_nan(x), y, where(_is_nan(y), x, minimum(x, y))),
}
_OF_TRUTHS: _Table = {
    "logical_and": lambda x, y: x & y,
    "logical_or": lambda x, y: x | y,
    "logical_xor": lambda x, y: x ^ y,
    "logical_not": lambda x: ~x,
}
_OF_REALS: _Table = {
    "reciprocal": lambda x: 1.0 / x,
    "cbrt": _odd(_cbrt),
    "hypot": _hypot,
    "exp2": lambda x: apply("power", 2.0, x),
    "log10": lambda x: cast(apply("log2", cast(x, "float64")) * math.log10(2), x.type),
    "logaddexp": _logaddexp,
    "logaddexp2": partial(_logaddexp, unit=math.log(2)),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "arctan": lambda x: apply("arctan2", x, 1.0),
    "arcsin": lambda x: apply("arctan2", x, sqrt((1.0 - x) * (1.0 + x))),
    "arccos": lambda x: apply("arctan2", sqrt((1.0 - x) * (1.0 + x)), x),
    "sinh": lambda x: (expm1(0.5 * x) - expm1(-0.5 * x)) * (0.5 * (exp(0.5 * x) + exp(-0.5 * x))),
    "cosh": _cosh,
    "tanh": partial(activated, Activation("tanh")),
    "expit": partial(activated, Activation("sigmoid")),  # SciPy's, as `erf` is.
    "arcsinh": _odd(lambda x: where(x > _LARGE, log(x) + math.log(2), log1p(x + x * x / (1.0 + sqrt(1.0 + x * x))))),
    "arccosh": lambda x: where(x > _LARGE, log(x) + math.log(2), log1p(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0))),
    "arctanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "heaviside": lambda x, middle: where(equal(x, 0), middle, maximum(apply("sign", x), 0.0)),
    "isnan": _is_nan,
    "isinf": lambda x: equal(abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: copysign(number(1, x.type), x) < 0,
}


def expression(trace: Trace, dtypes: Sequence[str], subject: str) -> Expr:
    """Of operands of these dtypes. Beside a float64 array, all floats are float64."""
    real, serials = "float64" if "float64" in dtypes else "float32", itertools.count()
    values = [operand(place, dtype) for place, dtype in enumerate(dtypes)]
    for name, *spelled in trace:
        arguments = [values[each] if isinstance(each, int) else _read(each) for each in spelled]
        try:
            values.append(_step(name, arguments, real, serials))
        except TypeError as error:
            reason = error if isinstance(error, ArgumentTypeError) else f"has a mistake: {error}"
            raise ArgumentTypeError(f"{subject} {reason}") from None
    return values[-1]


def result_dtype(trace: Trace, expr: Expr, dtypes: Sequence[str]) -> str:
    """That of a final `astype`, or else the narrowest that holds those of the arrays of the result's kind."""
    last, source, *_ = trace[-1]
    if last == "same" and isinstance(source, int):
        if source < len(dtypes):
            return dtypes[source]
        last = trace[source - len(dtypes)][0]
    if last.startswith("astype "):
        return last.removeprefix("astype ")
    alike = {dtype for dtype in dtypes if type_for(dtype) == expr.type}
    return alike.pop() if len(alike) == 1 else "int32" if alike and alike <= {"int8", "uint8", "int32"} else expr.type


def _read(text: str) -> Any:
    return float(text) if text.lstrip("-") in ("inf", "nan") else ast.literal_eval(text)


def _step(name: str, arguments: list[Any], real: str, serials: Iterator[int]) -> Expr:
    def typed(value: Any, kind: str) -> Expr:
        if isinstance(value, Expr):
            return cast(value, kind)
        return apply("named", number(value, kind), detail=f"n{next(serials)}")

    if name.startswith("astype "):
        if (dtype := name.removeprefix("astype ")) not in COMPUTED:
            raise ArgumentTypeError(f"converts to {dtype}; the supported dtypes are {', '.join(COMPUTED)}")
        return cast(arguments[0], dtype)
    conditions = [typed(arguments.pop(0), "bool")] if name == "where" else []
    plain = {bool: "bool", int: "int64", float: real}
    kind = max((each.type if isinstance(each, Expr) else plain[type(each)] for each in arguments), key=TYPES.index)
    if name == "power" and kind not in FLOATS:
        return _whole_power(typed(arguments[0], "int64"), arguments[1])
    if name == "power" and type(arguments[1]) is int and arguments[1] == 2:
        name, arguments = "square", arguments[:1]
    if kind not in FLOATS and name in ("floor", "ceil", "trunc"):
        return arguments[0]
    name = _OF_BOOLS[name] if kind == "bool" and name in _OF_BOOLS else _SAME_AS.get(name, name)
    if name in PRIMITIVES:
        function, lowest = partial(apply, name), PRIMITIVES[name].lowest
    elif function := (_OF_ANY | _OF_TRUTHS | _OF_REALS).get(name):  # type: ignore[assignment]
        lowest = real if name in _OF_REALS else "bool"
    else:
        raise ArgumentTypeError(f"uses the ufunc {name}, which numdnn does not have")
    kind = "bool" if name in _OF_TRUTHS else max(kind, lowest, key=TYPES.index)
    kind = max(kind, real, key=TYPES.index) if kind in FLOATS else kind
    return function(*conditions, *(typed(argument, kind) for argument in arguments))
