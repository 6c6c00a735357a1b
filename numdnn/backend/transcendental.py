"""Logarithms, powers, angles and erf as Exprs, each good to a few units in the last place.

Where a sum must be exact, so are the products in it. It then does not matter whether a backend fuses the two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from .elementary import Arithmetic, Elementary
from .expr import Expr, apply, cast, number, where

DIGITS = {"float32": 24, "float64": 53}
_SMALL, _LIFT = 2.0**-100, 64  # A number below the first is normal once it is multiplied by 2 ** the second.
_LN_2 = {"float32": (0.693359375, -2.12194440e-4), "float64": (0.693147180369123816490, 1.90821492927058770002e-10)}
_TERMS = {"float32": 5, "float64": 11}  # Enough for the series of atanh and the sine, on their ranges.
_ERF_TERMS, _ERF_SERIES_RANGE = {"float32": 6, "float64": 13}, 0.5  # Beyond it, 1 - erfc(x) cancels little.
_SATURATING = 1e30  # An even exponent that takes any base but 1 to 0 or infinity.
_NEAR_BITS = {"float32": 12, "float64": 20}  # An angle is near if it has fewer quarter turns than these can count.
_UNKNOWN = 2.0  # No sine.
_UNKNOWN_POWER = -11184811 * 2.0**-123  # Any rare number. A power that is this becomes its neighbour.
_PI_BITS = 1280


def instruction(op: str, *arguments: Expr, detail: str | None = None) -> Expr:
    """One that is no primitive. It has the type of its first argument."""
    return Expr(op, arguments[0].type, arguments, detail)


def copysign(x: Expr, y: Expr) -> Expr:
    return apply("copysign", x, y)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return functools.reduce(
        lambda total, next: total * x + next, coefficients[-2::-1], number(coefficients[-1], x.type)
    )


def arithmetic(dtype: str) -> Arithmetic:
    """That in which the shared formulas make Exprs."""
    return Arithmetic(dtype, lambda function: function, where, functools.partial(apply, "exp"), polynomial)


def parts(x: Expr) -> tuple[Expr, Expr]:
    """The mantissa and the exponent of a positive number, however small."""
    normal = where(x < _SMALL, x * 2.0**_LIFT, x)
    exponent = instruction("exponent", normal)
    return instruction("mantissa", normal), where(x < _SMALL, exponent - _LIFT, exponent)


def upper_half(x: Expr) -> Expr:
    """The first 26 bits of a normal float64."""
    mantissa = instruction("mantissa", abs(x))
    return apply("rint", mantissa * 2.0**25) * 2.0**-25 * (x / mantissa)


def expm1(x: Expr) -> Expr:
    return Elementary.derive(arithmetic(x.type)).expm1(x)


def erf(x: Expr) -> Expr:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(_ERF_TERMS[x.type])]
    far = 1.0 - 2.0 * Elementary.derive(arithmetic(x.type)).normal_cdf(abs(x) * -math.sqrt(2))
    return where(abs(x) < _ERF_SERIES_RANGE, x * polynomial(x * x, series), copysign(far, x))


def _atanh_tail(s: Expr, terms: int) -> Expr:
    """`2 * atanh(s) / s - 2`. With `s = f / (f + 2)`, `log(1 + f)` is `2 * atanh(s)`."""
    return s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])


def _or_limit(x: Expr, logarithm: Expr) -> Expr:
    return where(x > 0.0, where(x < math.inf, logarithm, x), where(apply("equal", x, 0.0), -math.inf, math.nan))


def log(x: Expr) -> Expr:
    (mantissa, exponent), (high, low) = parts(x), _LN_2[x.type]
    f = mantissa - 1.0
    s = f / (f + 2.0)
    return _or_limit(x, exponent * high + (f - (s * (f - _atanh_tail(s, _TERMS[x.type])) - exponent * low)))


def log2(x: Expr) -> Expr:
    mantissa, exponent = parts(x)
    return _or_limit(x, exponent + apply("log", mantissa) * (1 / math.log(2)))


def arctan2(y: Expr, x: Expr) -> Expr:
    small, large = apply("minimum", abs(x), abs(y)), apply("maximum", abs(x), abs(y))
    ratio = where(apply("equal", small, large), where(small > 0.0, 1.0, small), small / large)
    is_steep = ratio > math.sqrt(2) - 1
    t = where(is_steep, (ratio - 1.0) / (ratio + 1.0), ratio)
    angle = t - t * t * t * polynomial(t * t, [(-1) ** k / (2 * k + 3) for k in range(2 * _TERMS[x.type] - 2)])
    angle = where(is_steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(copysign(number(1, x.type), x) < 0.0, math.pi - angle, angle), y)


def log1p(x: Expr) -> Expr:
    whole = x + 1.0
    lost = where((whole > 0.0) & (whole < math.inf), (x - (whole - 1.0)) / whole, 0.0)
    return copysign(apply("log", whole) + lost, x)


def _shortened(x: Expr) -> Expr:
    return cast(cast(x, "float32"), "float64")


def _exact_power(x: Expr, y: Expr) -> Expr:
    """Of a positive float64. The exponential magnifies errors, so the logarithm is carried as a sum of two numbers."""
    (mantissa, exponent), (high, low) = parts(x), _LN_2[x.type]
    f = mantissa - 1.0
    s = f / (f + 2.0)
    s_high, f_high, y_high = _shortened(s), _shortened(f), _shortened(y)
    s_low = (((f - 2.0 * s_high) - s_high * f_high) - s_high * (f - f_high)) / (f + 2.0)
    tail = s * _atanh_tail(s, _TERMS[x.type]) + (2.0 * s_low + exponent * low)
    log_high = _shortened(exponent * high + (2.0 * s_high + tail))
    log_low = ((exponent * high - log_high) + 2.0 * s_high) + tail
    first, second = y_high * log_high, (y - y_high) * log_high + y * log_low
    total = _or_limit(x, log_high) * y
    total = where(is_finite(total), first + second, total)
    result = apply("exp", total)
    return where((abs(total) < 1000.0) & is_finite(result), result + result * ((first - total) + second), result)


def power(x: Expr, y: Expr) -> Expr:
    """The common exponents are products, and only another one takes the long way."""
    result = number(_UNKNOWN_POWER, x.type)
    for exponent, product in enumerate((number(1, x.type), x, x * x, x * x * x, (x * x) * (x * x))):
        result = where(apply("equal", y, exponent), product, result)
    return instruction("repeat", result, x, y, detail="power")


def any_power(known: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Whether the result is still unknown, and the result."""
    y = where(abs(y) > _SATURATING, copysign(number(_SATURATING, y.type), y), y)
    if x.type == "float64":
        size = _exact_power(abs(x), y)
    else:
        size = cast(apply("exp", apply("log", cast(abs(x), "float64")) * y), x.type)
    is_whole = apply("equal", apply("rint", y), y)
    is_odd = is_whole & apply("not_equal", apply("rint", y * 0.5), y * 0.5)
    result = where((x < 0.0) & is_finite(x) & ~is_whole, math.nan, where(is_odd, copysign(size, x), size))
    result = where(apply("equal", result, _UNKNOWN_POWER), result * (1 + 2.0 ** (1 - DIGITS[x.type])), result)
    return apply("equal", known, _UNKNOWN_POWER), where(apply("equal", y, 0.0) | apply("equal", x, 1.0), 1.0, result)


@functools.cache
def _half_pi() -> Fraction:
    """By Machin's formula."""

    def arctan(inverse: int) -> int:
        return sum((-1) ** (k // 2) * (2**_PI_BITS // inverse**k // k) for k in range(1, _PI_BITS // 2, 2))

    return Fraction(8 * arctan(5) - 2 * arctan(239), 2**_PI_BITS)


def _pieces(value: Fraction, bits: int, count: int) -> list[Fraction]:
    """A number below 2, in pieces of so many bits."""
    heads = [Fraction(math.floor(value * 2 ** (bits * k - 1)), 2 ** (bits * k - 1)) for k in range(1, count + 1)]
    return [head - before for before, head in zip([Fraction(0), *heads], heads, strict=False)]


def _turned(name: str, quarters: Expr, angle: Expr) -> Expr:
    """The sine or cosine of some quarter turns and an angle within half of one."""
    odd, even = ([(-1) ** (k + 1) / math.factorial(2 * k + n) for k in range(_TERMS[angle.type])] for n in (3, 2))
    square = angle * angle
    sine = copysign(angle + angle * square * polynomial(square, odd[:-1]), angle)
    cosine = 1.0 + square * polynomial(square, even)
    quarters = quarters + 1.0 if name == "cos" else quarters
    quarters = quarters - 4.0 * apply("rint", quarters * 0.25 - 0.125)  # From -1 to 2.
    result = where(apply("equal", abs(quarters), 1.0), cosine, sine)
    return where(abs(quarters - 0.5) > 1.0, -result, result)


def sine(name: str, x: Expr) -> Expr:
    bits = _NEAR_BITS[x.type]
    angle = x
    quarters = apply("rint", x * (2 / math.pi)) + 0.0  # Not -0, which would take the sign from an angle of -0.
    exact = _pieces(_half_pi(), DIGITS[x.type] - bits, 4 if x.type == "float32" else 3)
    for piece in (*exact, _half_pi() - sum(exact)):
        angle = angle - quarters * float(piece)
    elsewhere = where(is_finite(x), _UNKNOWN, math.nan)
    return instruction("repeat", where(abs(x) < 2.0**bits, _turned(name, quarters, angle), elsewhere), x, detail=name)


def far_sine(name: str, known: Expr, x: Expr) -> tuple[Expr, Expr]:
    """Whether the result is still unknown, and the result, from exact products of `x` and the bits of 2 / π."""
    shift = 2**200 if x.type == "float64" else 1  # It keeps the last pieces from underflowing.
    wide = cast(x, "float64") * (1 / shift)
    halves = [wide] if x.type == "float32" else [upper_half(wide), wide - upper_half(wide)]
    quarters = rest = lost = number(0.0, "float64")
    for piece in _pieces(1 / _half_pi(), 26, 8 if x.type == "float32" else 45):
        for half in halves:
            term = half * float(piece * shift)
            term = term - 4.0 * apply("rint", term * 0.25)
            total = rest + term
            lost += (rest - (total - (total - rest))) + (term - (total - rest))
            quarters, rest = quarters + apply("rint", total), total - apply("rint", total)
    angle = cast((rest + lost) * (math.pi / 2), x.type)
    return apply("equal", known, _UNKNOWN), _turned(name, cast(quarters, x.type), angle)
