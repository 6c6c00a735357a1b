"""Elementwise ops, as Exprs. A formula takes an Expr for each tensor, and the other arguments as they are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...._graph.builder import clamp, power
from ....backend import FLOATS, Activation, Expr, Tensor
from ....backend.expr import activated, apply, cast, number, sloped, type_for, uniform
from ..randomness import UNIFORM
from ..site import Site, require, rule
from ..sizes import DTYPES

Formula = Callable[..., Any]

sqrt = partial(apply, "sqrt")


def where(condition: Expr, chosen: Any, other: Any) -> Expr:
    """A mask comes cast to the result's type, as every tensor does."""
    return apply("where", condition.arguments[0] if condition.op == "cast" else condition, chosen, other)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _activated(kind: str, x: Expr, parameter: float = 0.0) -> Expr:
    return activated(Activation(kind, float(parameter)), x)


def _sloped(kind: str, dy: Expr, x: Expr, parameter: float = 0.0) -> Expr:
    return sloped(Activation(kind, float(parameter)), dy, x)


def _gelu(approximate: str) -> str:
    return "gelu" if approximate == "none" else "gelu_tanh"


def _threshold_backward(dy: Expr, x: Expr, threshold: float) -> Expr:
    return apply("slope", dy, x, threshold, math.nan, detail="clamp")


def _elu_backward(dy: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr) -> Expr:
    if not is_result and scale == input_scale == 1:
        return _sloped("elu", dy, x, alpha)
    rising = x + alpha * scale if is_result else apply("exp", x * input_scale) * (alpha * scale)
    return dy * where(x <= 0, rising * input_scale, scale)


def _elu(x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    if input_scale == 1:
        return _scaled(_activated("elu", x, alpha), scale)
    return where(x <= 0, apply("expm1", x * input_scale) * alpha, x) * scale


def _softplus(x: Expr, beta: float, threshold: float) -> Expr:
    require(threshold == 20, "its threshold is not 20")
    return _scaled(_activated("softplus", _scaled(x, beta)), 1 / beta)


def _softplus_backward(dy: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    require(threshold == 20, "its threshold is not 20")
    return _sloped("softplus", dy, _scaled(x, beta))


def sign(x: Expr) -> Expr:
    """Unlike NumPy's, it is 0 for NaN."""
    return where(x < 0, -1, where(apply("less", 0, x), 1, 0))


_NAMED_ALIKE = "sqrt exp expm1 log log1p sin cos erf floor ceil trunc maximum minimum"
_BITWISE = "bitwise_and bitwise_or bitwise_xor"
_ACTIVATIONS = "silu hardswish hardsigmoid mish"

FORMULAS: dict[str, Formula] = {
    **{name: partial(apply, name) for name in f"{_NAMED_ALIKE} {_BITWISE}".split()},
    **{name: partial(_activated, name) for name in f"relu leaky_relu sigmoid tanh {_ACTIVATIONS}".split()},
    **{f"{name}_backward": partial(_sloped, name) for name in _ACTIVATIONS.split()},
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": partial(apply, "absolute"),
    "sgn sign": sign,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "pow": power,
    "round.default": partial(apply, "rint"),
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "lerp": lambda x, y, share: where(apply("less", share, 0.5), x + share * (y - x), y - (y - x) * (1 - share)),
    "where.self": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "bitwise_not": partial(apply, "invert"),
    "logical_not": lambda x: apply("invert", cast(x, "bool")),
    "logical_and": lambda x, y: apply("bitwise_and", cast(x, "bool"), cast(y, "bool")),
    "logical_or": lambda x, y: apply("bitwise_or", cast(x, "bool"), cast(y, "bool")),
    "isnan": lambda x: apply("not_equal", x, x),
    "clamp clamp_min hardtanh": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "hardtanh_backward": lambda dy, x, low, high: apply("slope", dy, x, low, high, detail="clamp"),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": _threshold_backward,
    "leaky_relu_backward": lambda dy, x, slope, _: _sloped("leaky_relu", dy, x, slope),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate: _activated(_gelu(approximate), x),
    "gelu_backward": lambda dy, x, approximate: _sloped(_gelu(approximate), dy, x),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "sigmoid_backward": lambda dy, y: dy * (1.0 - y) * y,
    "tanh_backward": lambda dy, y: dy * (1.0 - y * y),
    "native_dropout_backward": lambda x, kept, scale: x * where(kept, number(scale, x.type), 0.0),
}

TESTS: dict[str, Formula] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": lambda x, y: y < x,
    "ge": lambda x, y: y <= x,
    "eq": partial(apply, "equal"),
    "ne": partial(apply, "not_equal"),
}


def _pointwise(formula: Formula, site: Site, *arguments: Any) -> None:
    """PyTorch computes in the result's type, unless that is bool."""
    kind = type_for(site.result.dtype)
    require(not any(isinstance(x, complex) for x in arguments), "a number is complex")

    def function(*operands: Expr) -> Expr:
        terms = iter(x if kind == "bool" else cast(x, kind) for x in operands)
        term = formula(*(next(terms) if isinstance(x, Tensor) else x for x in arguments))
        require(kind in FLOATS or term.type not in FLOATS, "numdnn has it only for floats")
        return term

    site.map(site.result, function, *(x for x in arguments if isinstance(x, Tensor)))


@rule("div")
def divide(site: Site, x: Any, y: Any, rounding: str | None = None) -> None:
    """On a GPU, PyTorch too multiplies by a number's reciprocal."""
    require(rounding is None, "it rounds")
    if site.traced.device.type == "cuda" and isinstance(y, int | float) and y:
        _pointwise(operator.mul, site, x, 1 / y)
    else:
        _pointwise(partial(apply, "divide"), site, x, y)


def _compare(test: Formula, site: Site, *arguments: Any) -> None:
    """Both sides are first rounded to the dtype that PyTorch promotes them to."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    likes = [_like(x) if isinstance(x, Tensor) else x for x in arguments]
    require(torch.result_type(*likes) in DTYPES, "a number is complex")
    dtype = DTYPES[torch.result_type(*likes)]

    def function(*operands: Expr) -> Expr:
        terms = [x if tensor.dtype == dtype else cast(x, dtype) for x, tensor in zip(operands, tensors, strict=True)]
        return test(*terms, *(number(_like_number(x, dtype), dtype) for x in arguments[len(tensors) :]))

    site.map(site.result, function, *tensors)


def _like(x: Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta")


def _like_number(value: float, dtype: str) -> float:
    wide = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=wide, device="cpu").to(getattr(torch, dtype)).item()


for _table, _lowering in ((FORMULAS, _pointwise), (TESTS, _compare)):
    for _names, _formula in _table.items():
        rule(_names)(partial(_lowering, _formula))


@rule(UNIFORM)
def _uniform(site: Site, seeds: Tensor, place: int, _: Any) -> None:
    site.map(site.result, uniform, seeds.view((), (), place))
