"""Work that Numba would do again: for a function that a factory has made before, and for each use of an operator."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from numba import types
from numba.core.dispatcher import Dispatcher

_firsts: dict[Hashable, FunctionType] = {}


@functools.cache
def first_like(function: FunctionType) -> FunctionType:
    """The first function seen that has this one's code and captures the same values."""
    captured = (function.__defaults__, *(_contents(cell) for cell in function.__closure__ or ()))
    return _firsts.setdefault((id(function.__code__), id(function.__globals__), _key(captured)), function)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A name that the factory sets only for other options.
        return None


def _key(value: Any) -> Hashable:
    """Python's own equality would take 1 for 1.0, and 0.0 for -0.0."""
    if isinstance(value, Dispatcher):
        return first_like(value.py_func), value.targetoptions.get("inline")
    if isinstance(value, tuple):
        return type(value), *map(_key, value)
    if isinstance(value, float):
        return repr(value)
    return type(value), value if isinstance(value, Hashable) else id(value)


class _Operator(types.Function):
    """Numba tries dozens of NumPy's rules at every `+`, in each round of inference and again as it lowers."""

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        known = vars(self).setdefault("known", {})
        if (key := tuple(args)) not in known:
            known[key] = super().get_call_type(context, args, kws)
        return known[key]


_operator = functools.cache(_Operator)


def remembering(typing: Any) -> Any:
    """A typing context with the same registries, whose operators keep their signatures."""

    def resolve_value_type(value: Any) -> Any:
        kind = typing.resolve_value_type(value)
        is_operator = type(kind) is types.Function and getattr(value, "__module__", None) == "_operator"
        return _operator(kind.templates) if is_operator else kind

    own = copy.copy(typing)
    own.resolve_value_type = resolve_value_type
    return own
