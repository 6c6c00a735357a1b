"""Trying a call on numdnn. Each function gives a string if PyTorch must take the call, which says why."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._errors import DeviceError, LabelError
from .._runtime.options import current
from .._runtime.registry import devices
from . import _autograd, _library
from ._autograd import REFUSALS, Chain
from ._shortcuts import NoRoomError
from ._steps import Step

_NO_ROOM = ("out of memory", "can't allocate memory", "size calculation overflowed")  # In PyTorch's messages.


class _Witness(threading.local):
    def __init__(self) -> None:
        self.seen: dict[Any, list[tuple[str, str]]] | None = None  # Who ran each module, while `explain` listens.


witness = _Witness()


def note(subject: Any, library: str, text: str = "") -> None:
    if not is_dynamo_compiling() and witness.seen is not None:
        witness.seen.setdefault(subject if isinstance(subject, str) else id(subject), []).append((library, text))


def translated(translate: Callable[..., Step | str], /, *arguments: Any, **keywords: Any) -> Step | str:
    try:
        return translate(*arguments, **keywords)
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:  # An argument of a kind that is not usual.
        return str(error)


def attempt(step: Step, chain: Chain | None = None) -> Any:
    """A step's results, or the `chain` that it has become a part of."""
    if is_dynamo_compiling():
        result = _library.run(step)
    else:
        try:
            result = _autograd.run(step, current.options) if chain is None else chain.extend(step, current.options)
        except (*REFUSALS, DeviceError) as error:
            return excuse(error, step.inputs[0])
    return result if step.after is None else step.after(result)


def excuse(error: Exception, x: torch.Tensor) -> str:
    """The core's error as a reason, unless it is about a forced algorithm, a label or a device that has failed."""
    has_failed = isinstance(error, DeviceError) and str(x.device) in devices()
    if current.options.algorithm or has_failed or isinstance(error, LabelError):
        raise error
    return str(error)


def in_pytorch(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call PyTorch's own code, so that lack of memory is the same error as it would have been from numdnn."""
    if is_dynamo_compiling():
        return function(*arguments, **keywords)
    try:
        return function(*arguments, **keywords)
    except RuntimeError as error:
        if not isinstance(error, NoRoomError) and any(words in str(error) for words in _NO_ROOM):
            raise NoRoomError(*error.args) from None
        raise
