"""Checks that several ops make of their arguments."""

from __future__ import annotations

import numbers
import operator
from typing import Any

from .._errors import ArgumentError, ArgumentTypeError
from ..backend import FLOAT8, FLOATS, IDENTITY, Activation, Tensor, accumulator_dtype
from ..backend.activations import DEFAULT_PARAMETERS, KINDS
from ..backend.expr import cast
from ..backend.window import MAX_INTEGER

_LARGEST = (2 - 2**-23) * 2**127  # In float32, in which kernels compute.


def integer(name: str, value: Any, least: int = 1, most: int = MAX_INTEGER) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name}={value!r} must be an integer") from None
    if not least <= number <= most:
        raise ArgumentError(f"{name}={value!r} must be from {least} to {most}")
    return number


def real(name: str, value: Any, least: float = -_LARGEST, most: float = _LARGEST) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}={value!r} must be a number")
    if not least <= (value if isinstance(value, int) else float(value)) <= most:  # Some integers are no float.
        raise ArgumentError(f"{name}={value!r} must be finite, and from {least:.3g} to {most:.3g}")
    return float(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name}={value!r} must be one of {choices}")
    return value


def axis_index(axis: Any, ndim: int) -> int:
    count = max(ndim, 1)
    return integer("axis", axis, -count, count - 1) % count


def activation_named(value: Any, dtype: str, name: str = "activation") -> Activation:
    """From None, a kind, `(kind, parameter)`, or a traced function, which is then of values of `dtype`."""
    if value is None:
        return IDENTITY
    kind, *rest = value if isinstance(value, tuple) and value else (value,)
    if kind == "function" and rest and isinstance(rest[0], tuple):
        from .elementwise.ufuncs import expression  # Most programs never need it.

        return Activation(kind, cast(expression(rest[0], [dtype], name), accumulator_dtype(dtype)))
    if kind not in KINDS:
        error = ArgumentError if isinstance(kind, str) else ArgumentTypeError
        raise error(f"{name}={value!r} must be one of {', '.join(KINDS)}, or a function")
    if len(rest) > (kind in DEFAULT_PARAMETERS):
        raise ArgumentError(f"{name}={value!r}: only {' and '.join(DEFAULT_PARAMETERS)} take a parameter, and only one")
    return Activation(kind, real(f"the parameter of {name}", rest[0]) if rest else DEFAULT_PARAMETERS.get(kind, 0.0))


def traced_activation(value: Any, subject: str) -> Any:
    """An `activation=` as an op's attribute: a function becomes `("function", trace)`."""
    if not callable(value):
        return value
    from .elementwise.tracing import trace

    return "function", trace(value, 1, subject)


def refuse_float8(*tensors: Tensor) -> None:
    """For an op that takes any other dtype."""
    for tensor in tensors:
        if tensor.dtype == FLOAT8:
            raise ArgumentTypeError(f"{tensor.buffer} is {FLOAT8}; `dequantize` it first")


def check_float(tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise ArgumentTypeError(f"{tensor.buffer} is {tensor.dtype}; convert it to one of {', '.join(FLOATS)}")


def check_given(name: str, tensor: Tensor | None, like: Tensor) -> Tensor:
    """An array that must be present and have the dtype of `like`."""
    if tensor is None:
        raise ArgumentTypeError(f"{name} must be an array, not None")
    if tensor.dtype != like.dtype:
        raise ArgumentTypeError(f"{name} is {tensor.dtype} and {like.buffer} is {like.dtype}; they must be the same")
    return tensor


def check_matches(tensor: Tensor | None, shape: tuple[int, ...], dtype: str) -> None:
    """An optional array that must be shaped and typed as the op's result."""
    if tensor is not None and tensor.dtype != dtype:
        raise ArgumentTypeError(f"{tensor.buffer} is {tensor.dtype}, and must be {dtype}")
    if tensor is not None and tensor.shape != shape:
        raise ArgumentError(f"{tensor.buffer} has shape {tensor.shape}, and must have {shape}")


def check_per_channel(tensor: Tensor | None, channels: int, dtype: str) -> None:
    """An optional bias or norm parameter, which may be float32 beside half inputs."""
    if tensor is not None:
        check_matches(tensor, (channels,), tensor.dtype if tensor.dtype == accumulator_dtype(dtype) else dtype)
