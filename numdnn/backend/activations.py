"""The activations and their gradients, as plain Python that each backend compiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .elementary import Arithmetic, Elementary
from .expr import Expr, separated

CLAMPS = {"identity": (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "elu": 1.0}
KINDS = (
    "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "gelu", "gelu_tanh",
    "silu", "hardswish", "hardsigmoid", "softplus", "mish",
)  # fmt: skip

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # gelu_tanh(x) = x * sigmoid(linear * x + cubic * x**3)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_SATURATED = 20.0  # PyTorch takes softplus(x) for x from here on.


class Activation(NamedTuple):
    """An activation in a problem: one of the kinds or "identity", and the parameter of leaky_relu or elu.

    A Conv's may also be a "function", whose parameter is an Expr of operand 0. Only a backend that lists "function"
    among the Conv's fields meets one. A Matmul's may always be.
    """

    kind: str
    parameter: Any = 0.0

    @property
    def function(self) -> Expr | None:
        return self.parameter if self.kind == "function" else None

    @property
    def formula(self) -> Any:
        """What a kernel compiles in: a name, or a function's structure. Identity, relu and relu6 are all "clamp"."""
        return separated(self.function, 1)[0] if self.function else "clamp" if self.kind in CLAMPS else self.kind

    @property
    def arguments(self) -> tuple[Any, float]:
        """The run-time values `a` and `b` of the formula: a clamp's bounds, the parameter, or a function's numbers."""
        a = separated(self.function, 1)[1] if self.function else self.parameter
        return CLAMPS.get(self.kind, (a, 0.0))

    @property
    def gradient_arguments(self) -> tuple[float, float]:
        """As `arguments`, for the gradient. A missing bound is NaN, which not even infinity reaches."""
        a, b = (math.nan if math.isinf(value) else value for value in self.arguments)
        return a, b

    @property
    def slope_shows_in_output(self) -> bool:
        """Whether the gradient formula may be given the activation's output in place of its input."""
        return self.kind in CLAMPS or (self.kind == "leaky_relu" and self.parameter >= 0)

    def __str__(self) -> str:
        return f"{self.kind}:{self.parameter}" if self.kind in DEFAULT_PARAMETERS or self.function else self.kind

    @classmethod
    def parse(cls, text: str) -> Activation:
        kind, _, parameter = text.partition(":")
        if kind == "function":
            return cls(kind, Expr.parse(parameter))
        if kind not in (*KINDS, "identity"):
            raise ValueError(f"expected one of {', '.join(KINDS)}")
        return cls(kind, float(parameter or DEFAULT_PARAMETERS.get(kind, 0.0)))


IDENTITY = Activation("identity")


class Formula(NamedTuple):
    """Compiled functions of vectors `x` and `dy`, and of the scalars that Activation supplies."""

    value: Callable[[Any, Any, Any], Any]  # (x, a, b)
    gradient: Callable[[Any, Any, Any, Any], Any]  # (dy, x, a, b)


def formula(name: str, arithmetic: Arithmetic) -> Formula:
    """`Activation.formula` in a backend's arithmetic. NaN passes through, and no finite input overflows."""
    where, exp = arithmetic.where, arithmetic.exp
    clamp, sigmoid, expm1, log1p, tanh, normal_cdf = Elementary.derive(arithmetic)

    @arithmetic.jit
    def tanh_softplus(x: Any) -> Any:
        e = exp(where(x > _SATURATED, _SATURATED, x))
        n = e * (e + 2.0)
        return n / (n + 2.0)

    def gelu_tanh_gradient(dy: Any, x: Any, a: Any, b: Any) -> Any:
        x = clamp(x, -_SATURATED, _SATURATED)
        u = x * (_GELU_LINEAR + _GELU_CUBIC * x * x)
        return dy * sigmoid(u) * (1.0 + x * sigmoid(-u) * (_GELU_LINEAR + 3.0 * _GELU_CUBIC * x * x))

    def mish_gradient(dy: Any, x: Any, a: Any, b: Any) -> Any:
        t = tanh_softplus(x)
        return dy * (t + x * (1.0 - t * t) * sigmoid(x))

    table: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "clamp": (
            lambda x, a, b: clamp(x, a, b),
            lambda dy, x, a, b: where(x <= a, 0.0, where(x >= b, 0.0, dy)),
        ),
        "leaky_relu": (
            lambda x, a, b: where(x > 0.0, x, x * a),
            lambda dy, x, a, b: where(x > 0.0, dy, dy * a),
        ),
        "elu": (
            lambda x, a, b: where(x > 0.0, x, expm1(x) * a),
            lambda dy, x, a, b: where(x > 0.0, dy, dy * exp(x) * a),
        ),
        "sigmoid": (
            lambda x, a, b: sigmoid(x),
            lambda dy, x, a, b: dy * sigmoid(x) * sigmoid(-x),
        ),
        "tanh": (
            lambda x, a, b: tanh(x),
            lambda dy, x, a, b: dy * 4.0 * sigmoid(x * 2.0) * sigmoid(x * -2.0),
        ),
        "gelu": (
            lambda x, a, b: x * normal_cdf(x),
            lambda dy, x, a, b: dy * (normal_cdf(x) + x * exp(x * x * -0.5) * _NORMAL_PEAK),
        ),
        "gelu_tanh": (
            lambda x, a, b: x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)),
            gelu_tanh_gradient,
        ),
        "silu": (
            lambda x, a, b: x * sigmoid(x),
            lambda dy, x, a, b: dy * sigmoid(x) * (1.0 + x * sigmoid(-x)),
        ),
        "hardswish": (
            lambda x, a, b: x * (clamp(x + 3.0, 0.0, 6.0) / 6.0),
            lambda dy, x, a, b: where(x <= -3.0, 0.0, where(x < 3.0, dy * (x / 3.0 + 0.5), dy)),
        ),
        "hardsigmoid": (
            lambda x, a, b: clamp(x + 3.0, 0.0, 6.0) / 6.0,
            lambda dy, x, a, b: where(abs(x) < 3.0, dy / 6.0, 0.0),
        ),
        "softplus": (
            lambda x, a, b: where(x > _SATURATED, x, where(x > 0.0, x, 0.0) + log1p(exp(-abs(x)))),
            lambda dy, x, a, b: where(x > _SATURATED, dy, dy * sigmoid(x)),
        ),
        "mish": (lambda x, a, b: x * tanh_softplus(x), mish_gradient),
    }
    return Formula(*map(arithmetic.jit, table[name]))
