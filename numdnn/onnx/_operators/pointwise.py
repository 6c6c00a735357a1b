"""Elementwise operators, as Exprs, and the activations that exporters spell out."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numdnn

from ..._errors import UnsupportedError
from ..._graph.builder import clamp, power
from ...backend import FLOATS, Activation, Expr, Tensor
from ...backend.expr import activated, apply, cast, where
from .._lowering import Origin
from .._patterns import is_about, pattern
from .._table import operator
from .._values import broadcast, computed, converted, filled, listed, origin_of, scalar


def _activated(kind: str, x: Expr, parameter: float = 0.0) -> Expr:
    return activated(Activation(kind, parameter), x)


def _divided(x: Expr, y: Expr) -> Expr:
    """Integers round towards 0."""
    return x / y if x.type in FLOATS else apply("floor_divide", x - apply("fmod", x, y), y)


def _softsign(x: Expr) -> Expr:
    return x / (abs(x) + 1.0)


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name.lower()) for name in "Ceil Cos Erf Exp Expm1 Floor Log Log1p Sign Sin Sqrt".split()},  # noqa: SIM905
    **{name: partial(_activated, name.lower()) for name in ("HardSwish", "Mish", "Sigmoid", "Softplus", "Tanh")},
    "Abs": abs,
    "Add": python.add,
    "And BitwiseAnd": python.and_,
    "Div": _divided,
    "Neg": python.neg,
    "Not BitwiseNot": python.invert,
    "Or BitwiseOr": python.or_,
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": lambda x: clamp(x, 0),
    "Round": partial(apply, "rint"),
    "Softsign": _softsign,
    "Sub": python.sub,
    "Xor BitwiseXor": python.xor,
}
TESTS: dict[str, Callable[..., Expr]] = {
    "Equal": partial(apply, "equal"),
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "IsNaN": lambda x: apply("not_equal", x, x),
    "Less": python.lt,
    "LessOrEqual": python.le,
}
UFUNCS = {
    "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh, "Atan": np.arctan,
    "Atanh": np.arctanh, "Cosh": np.cosh, "Sinh": np.sinh, "Tan": np.tan,
}  # fmt: skip
VARIADIC: dict[str, Callable[..., Expr]] = {
    "Max": partial(apply, "maximum"),
    "Min": partial(apply, "minimum"),
    "Sum": python.add,
}


def _chained(formula: Callable[..., Expr], *inputs: Tensor) -> Tensor:
    return functools.reduce(partial(computed, formula), inputs)


for _names, _formula in FORMULAS.items():
    for _name in _names.split():
        operator(_name)(partial(computed, _formula))
for _name, _formula in TESTS.items():
    operator(_name)(partial(computed, _formula, dtype="bool"))
for _name, _ufunc in UFUNCS.items():
    operator(_name)(partial(numdnn.elementwise, _ufunc))
for _name, _formula in VARIADIC.items():
    operator(_name)(partial(_chained, _formula))


@operator()
def Mul(x: Tensor, y: Tensor) -> Tensor:
    return x if y.size == 1 and y.ndim <= x.ndim and scalar(y) == 1 else computed(python.mul, x, y)


@operator()
def Mean(*inputs: Tensor) -> Tensor:
    return computed(lambda total: total / len(inputs), _chained(python.add, *inputs))


@operator()
def Mod(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    return computed(partial(apply, "fmod" if fmod else "remainder"), x, y)


@operator()
def Pow(x: Tensor, y: Tensor) -> Tensor:
    plain = scalar(y)

    def raised(x: Expr, y: Expr) -> Expr:
        if x.type not in FLOATS and plain not in (1, 2, 3):
            return power(cast(x, "float64"), y)
        return power(x, cast(y, x.type) if isinstance(plain, Tensor) else plain)

    return computed(raised, x, y)


@operator()
def Where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return computed(where, condition, x, y, dtype=x.dtype)


@operator()
def IsInf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return computed(lambda x: (x <= low) | (x >= high), x, dtype="bool")


@operator()
def Cast(x: Tensor, to: str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, to)


@operator()
def CastLike(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype)


@operator()
def Clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    bounds = [scalar(min), scalar(max)]

    def clipped(x: Expr, *given: Expr) -> Expr:
        rest = iter(given)
        return clamp(x, *(next(rest) if isinstance(bound, Tensor) else bound for bound in bounds))

    return computed(clipped, x, *(bound.reshape() for bound in bounds if isinstance(bound, Tensor)))


@operator()
def Dropout(x: Tensor, ratio: Any = 0.5, training_mode: Tensor | None = None, seed: int = 0) -> tuple[Tensor, Tensor]:
    if any(listed(training_mode)) and listed(ratio) != [0]:
        raise UnsupportedError("numdnn does not run it in training mode")
    return x, filled(1, x.shape, "bool")


@operator()
def LeakyRelu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return computed(lambda x: _activated("leaky_relu", x, alpha), x)


@operator()
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return computed(lambda x, slope: where(x < 0, x * slope, x), x, broadcast(slope, x.shape))


@operator()
def ThresholdedRelu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return computed(lambda x: where(x > alpha, x, 0.0), x)


@operator()
def Shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return computed(lambda x: where(x < -lambd, x + bias, where(x > lambd, x - bias, 0.0)), x)


@operator()
def Elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return computed(lambda x: _activated("elu", x, alpha), x)


@operator()
def Selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return computed(lambda x: _activated("elu", x, alpha) * gamma, x)


@operator()
def Celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return computed(lambda x: where(x > 0, x, apply("expm1", x / alpha) * alpha), x)


@operator()
def Gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return computed(partial(_activated, {"none": "gelu", "tanh": "gelu_tanh"}[approximate]), x)


@operator()
def Swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return computed(lambda x: _activated("silu", x) if alpha == 1 else x * _activated("sigmoid", x * alpha), x)


def _is_pytorchs(alpha: float = 0.2, beta: float = 0.5) -> bool:
    return is_about(alpha, 1 / 6, "float32") and beta == 0.5


@operator()
def HardSigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if _is_pytorchs(alpha, beta):
        return computed(partial(_activated, "hardsigmoid"), x)
    return computed(lambda x: clamp(x * alpha + beta, 0, 1), x)


def _halved(gate: str) -> list[str]:
    """The ways to write `x * gate / 2`."""
    return [f"x * {gate} * 0.5", f"x * 0.5 * {gate}", f"x * ({gate} * 0.5)"]


_ROOT, _SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)
_CUBES = ("x ** 3 * 0.044715", "x * x * x * 0.044715", "x * 0.044715 * x * x")
_SPELLINGS = {
    "gelu": [each for z in (f"x / {_ROOT}", f"x * {1 / _ROOT}") for each in _halved(f"(Erf({z}) + 1)")],
    "gelu_tanh": [each for cube in _CUBES for each in _halved(f"(Tanh((x + {cube}) * {_SLOPE}) + 1)")],
    "silu": ["x * Sigmoid(x)"],
    "mish": ["x * Tanh(Softplus(x))"],
    "hardswish": ["x * Clip(x + 3, 0, 6) / 6", "x * (Clip(x + 3, 0, 6) / 6)"],
}


def _activation(kind: str, node: Origin, x: Tensor) -> Tensor | None:
    return computed(partial(_activated, kind), x) if x.dtype in FLOATS else None


for _name, _spellings in _SPELLINGS.items():
    pattern(*_spellings)(partial(_activation, _name))


@pattern("x * (gate := HardSigmoid(x))")
def _hardswish(node: Origin, x: Tensor, gate: Tensor) -> Tensor | None:
    source = origin_of(gate, "HardSigmoid")
    return _activation("hardswish", node, x) if source and _is_pytorchs(**source.attributes) else None
