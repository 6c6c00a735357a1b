"""The activations and their slopes, as PyTorch defines them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...backend import Activation

_Function = Callable[[np.ndarray, float], np.ndarray]  # Of the input and the activation's parameter.

_SOFTPLUS_THRESHOLD = 20.0
_GELU_FLAT = 40.0  # The slope is 0 or 1 from here on, and far beyond it the formula would be 0 × inf.
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0.0)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-_softplus(-x))


def _cdf(x: np.ndarray) -> np.ndarray:
    return _erfc(-x / math.sqrt(2)) / 2


def _sech2(x: np.ndarray) -> np.ndarray:
    return np.cosh(x) ** -2.0


def _cubic(x: np.ndarray) -> np.ndarray:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _gelu_tanh_slope(x: np.ndarray, parameter: float) -> np.ndarray:
    x = np.clip(x, -_GELU_FLAT, _GELU_FLAT)
    inner = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return _sigmoid(2 * _cubic(x)) + x * _sech2(_cubic(x)) * inner / 2


_TABLE: dict[str, tuple[_Function, _Function]] = {
    "identity": (lambda x, p: x, lambda x, p: np.ones_like(x)),
    "relu": (lambda x, p: np.maximum(x, 0.0), lambda x, p: np.where(x <= 0, 0.0, 1.0)),
    "relu6": (lambda x, p: np.clip(x, 0.0, 6.0), lambda x, p: np.where((x <= 0) | (x >= 6), 0.0, 1.0)),
    "leaky_relu": (lambda x, p: np.where(x > 0, x, p * x), lambda x, p: np.where(x > 0, 1.0, p)),
    "elu": (lambda x, p: np.where(x > 0, x, p * np.expm1(x)), lambda x, p: np.where(x > 0, 1.0, p * np.exp(x))),
    "sigmoid": (lambda x, p: _sigmoid(x), lambda x, p: _sech2(x / 2) / 4),
    "tanh": (lambda x, p: np.tanh(x), lambda x, p: _sech2(x)),
    "gelu": (lambda x, p: x * _cdf(x), lambda x, p: _cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": (lambda x, p: x * _sigmoid(2 * _cubic(x)), _gelu_tanh_slope),  # (1 + tanh(u)) / 2 cancels.
    "silu": (lambda x, p: x * _sigmoid(x), lambda x, p: _sigmoid(x) + x * _sech2(x / 2) / 4),
    "hardswish": (
        lambda x, p: x * (np.clip(x + 3, 0.0, 6.0) / 6),
        lambda x, p: np.where(x <= -3, 0.0, np.where(x < 3, (2 * x + 3) / 6, 1.0)),
    ),
    "hardsigmoid": (lambda x, p: np.clip(x + 3, 0.0, 6.0) / 6, lambda x, p: np.where(abs(x) < 3, 1 / 6, 0.0)),
    "softplus": (
        lambda x, p: np.where(x > _SOFTPLUS_THRESHOLD, x, _softplus(x)),
        lambda x, p: np.where(x > _SOFTPLUS_THRESHOLD, 1.0, _sigmoid(x)),
    ),
    "mish": (
        lambda x, p: x * np.tanh(_softplus(x)),
        lambda x, p: np.tanh(_softplus(x)) + x * _sech2(_softplus(x)) * _sigmoid(x),
    ),
}


def value(activation: Activation, x: np.ndarray) -> np.ndarray:
    return _TABLE[activation.kind][0](x, activation.parameter)


def slope(activation: Activation, x: np.ndarray) -> np.ndarray:
    return _TABLE[activation.kind][1](x, activation.parameter)


def gradient(activation: Activation, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`dy` times the slope. The flat part of a piecewise function gives 0 even for a NaN `dy`."""
    factor = slope(activation, x)
    piecewise = activation.kind in ("relu", "relu6", "hardswish", "hardsigmoid")
    return np.where(piecewise & (factor == 0), 0.0, dy * factor)
