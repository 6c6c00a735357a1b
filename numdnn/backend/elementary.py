"""Elementary functions, derived from the few operations that a backend supplies."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Unary = Callable[[Any], Any]

# The normal tail beyond a is exp(-a * a / 2) * t * P(2 * t - 1), where t = 4 / (4 + a). P is the
# Chebyshev interpolant of that identity, up to the a at which the tail underflows.
_TAIL = {
    "float32": (
        0.188821285, 0.151974143, 0.096784177, 0.0466309614, 0.0151013699, 0.0018805966,
        -0.000878979763, -0.000390842492, 4.47623489e-05, 3.25305779e-05,
    ),
    "float64": (
        0.18882128260393788, 0.1519741604929727, 0.09678435018555114, 0.04663046448994822,
        0.015099143722840297, 0.0018850472406463324, -0.0008699230934816021, -0.00040770459981863535,
        3.333608915850936e-05, 5.777362065177786e-05, -4.770918060319838e-07, -8.785644296052543e-06,
        1.7910055071280622e-07, 1.4785142176555249e-06, -1.5680116739838694e-07, -2.5263829790524516e-07,
        6.615978979879574e-08, 3.584335306466121e-08, -1.8710865880730205e-08, -1.8469027882951767e-09,
        2.890749493186339e-09, -5.277312792866027e-10,
    ),
}  # fmt: skip
_SERIES_TERMS = {"float32": 8, "float64": 17}  # Enough for both series below, on their ranges.
_EXPM1_SERIES_RANGE = 0.5  # Beyond it, exp(x) - 1 cancels little.
_TANH_IS_ONE = 20.0


class Arithmetic(NamedTuple):
    """What the shared formulas need of a backend's vector type.

    Vectors also support `+ - * /`, negation, `abs` and `< <= > >=` (false for NaN), with each
    other and with scalars on either side. A scalar takes the vector's type.
    """

    dtype: str  # "float32" or "float64".
    jit: Callable[[Any], Any]  # Makes a plain function callable from kernels.
    where: Callable[[Any, Any, Any], Any]  # Lane-wise choice. One of the two values may be a scalar.
    exp: Unary  # 0 far below zero, infinity far above, NaN for NaN.
    polynomial: Callable[[Any, tuple[float, ...]], Any]  # Of a vector; coefficients from the constant term up.


class Elementary(NamedTuple):
    """The functions that the activations' formulas call, compiled for a backend's vector type."""

    clamp: Callable[[Any, Any, Any], Any]  # Keeps NaN.
    sigmoid: Unary
    expm1: Unary
    log1p: Unary  # For arguments from -0.5 to 1.
    tanh: Unary
    normal_cdf: Unary

    @classmethod
    def derive(cls, arithmetic: Arithmetic) -> Elementary:
        dtype, jit, where, exp, polynomial = arithmetic
        exp_series = tuple(1 / math.factorial(k + 1) for k in range(_SERIES_TERMS[dtype]))
        atanh_series = tuple(2 / (2 * k + 1) for k in range(_SERIES_TERMS[dtype]))
        tail_series = _TAIL[dtype]

        @jit
        def clamp(x: Any, low: Any, high: Any) -> Any:
            x = where(x < low, low, x)
            return where(x > high, high, x)

        @jit
        def sigmoid(x: Any) -> Any:
            return 1.0 / (1.0 + exp(-x))

        @jit
        def expm1(x: Any) -> Any:
            return where(abs(x) < _EXPM1_SERIES_RANGE, x * polynomial(x, exp_series), exp(x) - 1.0)

        @jit
        def log1p(x: Any) -> Any:
            s = x / (x + 2.0)
            return s * polynomial(s * s, atanh_series)

        @jit
        def tanh(x: Any) -> Any:
            e = expm1(clamp(x, -_TANH_IS_ONE, _TANH_IS_ONE) * 2.0)
            return e / (e + 2.0)

        @jit
        def normal_cdf(x: Any) -> Any:
            t = 4.0 / (abs(x) + 4.0)
            tail = t * exp(x * x * -0.5) * polynomial(t * 2.0 - 1.0, tail_series)
            return where(x < 0.0, tail, 1.0 - tail)

        return cls(clamp, sigmoid, expm1, log1p, tanh, normal_cdf)
