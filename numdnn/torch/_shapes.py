"""What the core would make of a call, asked with sizes that may be `torch.compile`'s symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor

from .._arrays.library import dtype_name
from .._integration import Layout, describe
from .._runtime.description import Description, Fresh, Op
from ._steps import Attributes


class _Size(int):
    """A symbol's present value. The core takes it for an integer, and its arithmetic is repeated on the symbol.

    Comparisons validate and choose layouts, and a real call repeats them, so few need to bind the compiled code.
    Those that can change a size do: a clamp to 0 or 1, and a comparison that is used as a number.
    """

    symbol: Any


def _size(n: Any) -> int:
    if not isinstance(n, SymInt | SymBool):
        return n
    size = _Size(bool(n.node.hint) if isinstance(n, SymBool) else n.node.hint)
    size.symbol = n
    return size


def _symbol(n: int) -> Any:
    symbol = n.symbol if isinstance(n, _Size) else int(n)
    return int(bool(symbol)) if isinstance(symbol, SymBool) else symbol


def _repeated(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[int, Any], Any]:
    def method(size: int, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        result = function(*[_symbol(size), _symbol(other)][:: -1 if reflected else 1])
        return bool(result) if isinstance(result, SymBool) and type(other) is int and other in (0, 1) else _size(result)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(_Size, f"__{_name}__", _repeated(getattr(operator, _name)))
    setattr(_Size, f"__r{_name}__", _repeated(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _repeated(getattr(operator, _name)))
_Size.__neg__ = lambda size: 0 - size  # type: ignore[method-assign]


def layout(shape: Sequence[Any], strides: Sequence[Any], dtype: str) -> Layout:
    """Strides only choose a memory order, so their present values are enough."""
    return Layout(tuple(map(_size, shape)), tuple([int(_size(step)) for step in strides]), dtype)


def layouts(tensors: Sequence[Any]) -> tuple[Layout | None, ...]:
    return tuple([None if x is None else layout(x.shape, x.stride(), dtype_name(x.dtype)) for x in tensors])


def described(op: Op, inputs: tuple[Layout | None, ...], attributes: Attributes, save: bool) -> Description:
    """A description in symbols is not cached, since it would be taken for that of their values."""
    symbolic = any(type(n) is _Size for entry in inputs if entry for n in entry.shape)
    return (describe.__wrapped__ if symbolic else describe)(op, inputs, attributes, save)


def empty(fresh: Fresh, like: Tensor) -> Tensor:
    shape, strides = ([_symbol(n) for n in sizes] for sizes in (fresh.shape, fresh.strides))
    return torch.empty_strided(shape, strides, dtype=getattr(torch, fresh.dtype), device=like.device)
