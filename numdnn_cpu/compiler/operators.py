"""Typing each use of an operator only once for the same arguments."""

from __future__ import annotations

import copy
import functools
from typing import Any

from numba import types


class _Operator(types.Function):
    """Numba tries dozens of NumPy's rules at every `+`, in each round of inference and again as it lowers."""

    @functools.cached_property
    def _known(self) -> dict[tuple[types.Type, ...], Any]:
        return {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if (key := tuple(args)) not in self._known:
            self._known[key] = super().get_call_type(context, args, kws)
        return self._known[key]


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
