"""Naming the argument that made a call fail. Only a failure pays for it: a call that works checks nothing here."""

from __future__ import annotations

import functools
import inspect
import numbers
import reprlib
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .._errors import ArgumentTypeError, Error

# For each annotation: what it accepts, and what a message calls that.
_KINDS: dict[Any, tuple[Any, str]] = {
    torch.Tensor: (torch.Tensor, "a strided tensor"),
    PackedSequence: (PackedSequence, "a PackedSequence"),
    torch.dtype: (torch.dtype, "a torch.dtype"),
    int: ((numbers.Integral, torch.SymInt), "an integer"),
    float: ((numbers.Real, torch.SymInt, torch.SymFloat), "a number"),
    bool: (numbers.Integral, "True or False"),
    str: (str, "a string"),
    type(None): (type(None), "None"),
}


def diagnosed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, raising numdnn's error where it trips over an argument that does not fit its annotation."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            blame(error, function.__name__, function, arguments, keywords)
            raise

    # `torch.compile` allows each code object only a few compilations, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def blame(error: Exception, subject: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> None:
    """If `function` failed with a foreign error, raise numdnn's for the first argument that does not fit."""
    if isinstance(error, Error) or torch.compiler.is_compiling():
        return
    try:
        given = inspect.signature(function).bind(*arguments, **keywords).arguments
    except TypeError:  # Python's own message says which is missing or unknown.
        return
    hints = typing.get_type_hints(function)
    for name, value in given.items():
        if not _fits(value, hint := hints[name]):
            raise ArgumentTypeError(f"{subject}: {name} is {_shown(value)}, and must be {_described(hint)}") from None


def _fits(value: Any, hint: Any) -> bool:
    if hint is Any:
        return True
    if typing.get_origin(hint) is Sequence:
        return isinstance(value, tuple | list) and all(_fits(entry, *typing.get_args(hint)) for entry in value)
    if hint not in _KINDS:
        return any(_fits(value, option) for option in typing.get_args(hint))
    if isinstance(value, torch.Tensor):  # As in PyTorch, one with no axes serves as a number.
        is_strided = value.layout is torch.strided and not value.is_nested
        return is_strided and (hint is torch.Tensor or (hint in (int, float) and not value.ndim))
    return isinstance(value, _KINDS[hint][0])


def _described(hint: Any) -> str:
    if typing.get_origin(hint) is Sequence:
        return "a sequence of them"
    return _KINDS[hint][1] if hint in _KINDS else " or ".join(map(_described, typing.get_args(hint)))


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return "a nested tensor"
        return f"a {str(value.layout).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__module__}.{type(value).__name__}" if hasattr(value, "shape") else reprlib.repr(value)
