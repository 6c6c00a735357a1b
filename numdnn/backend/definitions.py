"""The primitives that a backend need not supply, as Exprs of those that it does. `evaluator` lists these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from . import transcendental as real
from .activations import formula
from .expr import Expr, apply, cast, number, operand, where
from .tensor import FLOATS
from .transcendental import arithmetic, copysign, instruction, is_finite, parts

_LOWEST = -(2**63)
_FAR_FROM_1 = 2.0**500  # Beyond it either way, a step of `fmod` could overflow or underflow.


def definition(term: Expr) -> Expr:
    """With the term's arguments as its operands."""
    return _definition(term.op, term.detail, tuple(argument.type for argument in term.arguments))


def loop(term: Expr) -> tuple[Expr, Expr]:
    """The test and the body of a `repeat`."""
    return _loop(term.detail, tuple(argument.type for argument in term.arguments))


@functools.cache
def _definition(op: str, detail: str, kinds: tuple[str, ...]) -> Expr:
    operands = [operand(*each) for each in enumerate(kinds)]
    if op == "named":
        return operands[0]
    if op == "cast":
        return _cast(operands[0], detail)
    if op in ("activate", "slope"):
        return formula(detail, arithmetic(kinds[0]))[op == "slope"](*operands)
    return (_OF_FLOATS if kinds[0] in FLOATS else _OF_INTEGERS)[op](*operands)


@functools.cache
def _loop(name: str, kinds: tuple[str, ...]) -> tuple[Expr, Expr]:
    operands = [operand(*each) for each in enumerate(kinds)]
    test, body = _LOOPS[name](*operands)
    return test, where(test, body, operands[0])


def _cast(x: Expr, dtype: str) -> Expr:
    def convert(x: Expr, dtype: str) -> Expr:
        return x if x.type == dtype else Expr("convert", operand(0, dtype).type, (x,), dtype)

    if dtype == "bool":
        return apply("not_equal", x, 0)
    if dtype in FLOATS:
        return convert(convert(x, "float64") if x.type == "int64" and dtype.endswith("16") else x, dtype)
    if x.type in FLOATS:
        fits = abs(x) < 2.0**63
        x = where(fits, convert(where(fits, x, 0.0), "int64"), _LOWEST)
    return convert(convert(x, "int64"), dtype)


def _rint(x: Expr) -> Expr:
    whole = 2.0 ** (real.DIGITS[x.type] - 1)  # From here on there are only integers, so adding it rounds.
    return where(abs(x) < whole, copysign((abs(x) + whole) - whole, x), x)


def _floor(x: Expr) -> Expr:
    nearest = apply("rint", x)
    return where(nearest > x, nearest - 1.0, nearest)


def _fmod(x: Expr, y: Expr) -> Expr:
    size = abs(cast(y, "float64"))
    rest = instruction("repeat", abs(cast(x, "float64")), size, detail="fmod")
    rest = cast(where(rest < 0.0, rest + size, rest), x.type)
    return where(is_finite(x) & (abs(y) > 0.0), copysign(rest, x), math.nan)


def _fmod_step(rest: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Takes up to 2**24 times `y * 2**n` from `rest`. With that in two halves, nothing is rounded."""
    scale = where(abs(rest) > _FAR_FROM_1, number(1 / _FAR_FROM_1, y.type), 1.0)
    scale = where(abs(rest) < 1 / _FAR_FROM_1, _FAR_FROM_1, scale)
    scaled, digits = rest * scale, parts(y)[0]
    step = apply("maximum", y * scale, digits * (abs(scaled) / instruction("mantissa", abs(scaled))) * 2.0**-22)
    high, count = real.upper_half(step), apply("rint", scaled / step)
    return (abs(rest) >= y) & (y > 0.0) & is_finite(rest), ((scaled - count * high) - count * (step - high)) / scale


def _opposed(rest: Expr, y: Expr) -> Expr:
    """Whether a division that truncates has rounded up."""
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = apply("fmod", x, y)
    rest = where(_opposed(rest, y), rest + y, rest)
    return copysign(rest, y) if x.type in FLOATS else rest


def _floor_divide(x: Expr, y: Expr) -> Expr:
    rest = apply("fmod", x, y)
    near = (x - rest) / y - _opposed(rest, y)
    count = apply("floor", near) + (near - apply("floor", near) > 0.5)
    return where(apply("equal", y, 0.0), x / y, copysign(count, x / y))


def _truncated(x: Expr, y: Expr) -> Expr:
    by_zero = apply("equal", y, 0)
    size = where(by_zero, 0, instruction("quotient", abs(x), where(by_zero, 1, abs(y))))
    return where((x ^ y) < 0, -size, size)


def _shifted(name: str, x: Expr, places: Expr) -> Expr:
    beyond = 0 if name == "shift_up" else where(x < 0, -1, 0)
    return where((places >= 0) & (places < 64), instruction(name, x, places & 63), beyond)


_Table = dict[str, Callable[..., Expr]]

_OF_INTEGERS: _Table = {
    "absolute": lambda x: where(x < 0, -x, x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "maximum": lambda x, y: where(x > y, x, y),
    "minimum": lambda x, y: where(x < y, x, y),
    "fmod": lambda x, y: where(apply("equal", y, 0), 0, x - _truncated(x, y) * y),
    "remainder": _remainder,
    "floor_divide": lambda x, y: _truncated(x, y) - _opposed(apply("fmod", x, y), y),
    "left_shift": functools.partial(_shifted, "shift_up"),
    "right_shift": functools.partial(_shifted, "shift_down"),
    "invert": lambda x: x ^ (True if x.type == "bool" else -1),
}
_OF_FLOATS: _Table = {
    "sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, abs(x))),
    "maximum": lambda x, y: where((x > y) | apply("not_equal", x, x), x, y),
    "minimum": lambda x, y: where((x < y) | apply("not_equal", x, x), x, y),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "rint": _rint,
    "floor": _floor,
    "ceil": lambda x: -apply("floor", -x),
    "trunc": lambda x: copysign(apply("floor", abs(x)), x),
    "expm1": real.expm1,
    "log": real.log,
    "log2": real.log2,
    "log1p": real.log1p,
    "arctan2": real.arctan2,
    "erf": real.erf,
    "power": real.power,
    "sin": functools.partial(real.sine, "sin"),
    "cos": functools.partial(real.sine, "cos"),
}
_LOOPS: dict[str, Callable[..., tuple[Expr, Expr]]] = {
    "fmod": _fmod_step,
    "power": real.any_power,
    "sin": functools.partial(real.far_sine, "sin"),
    "cos": functools.partial(real.far_sine, "cos"),
}
