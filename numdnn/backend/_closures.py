"""Telling that a factory has made a function before, so that a compiler can reuse its work on that."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from types import CellType, FunctionType
from typing import Any

_firsts: dict[Hashable, FunctionType] = {}


@functools.cache
def first_like(function: FunctionType) -> FunctionType:
    """The first function given that has this one's code and captures the same values, or like jitted functions."""
    captured = (function.__defaults__, *map(_contents, function.__closure__ or ()))
    return _firsts.setdefault((id(function.__code__), id(function.__globals__), _key(captured)), function)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A name that the factory sets only for other options.
        return None


def _key(value: Any) -> Any:
    """Python's own equality would take 1 for 1.0, and 0.0 for -0.0."""
    if hasattr(value, "py_func"):
        return first_like(value.py_func), getattr(value, "targetoptions", {}).get("inline")
    if isinstance(value, tuple):
        return type(value), *map(_key, value)
    if isinstance(value, float):
        return type(value), repr(value)
    return type(value), value if isinstance(value, Hashable) else id(value)
