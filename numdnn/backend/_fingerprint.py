"""A digest of a live function, for the cache key of a kernel that a plug-in hands over."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Their functions count by name and by what they capture. A backend's own key covers its sources.
_LIBRARIES = {"builtins", "llvmlite", "math", "numba", "numba_cuda", "numpy", "numdnn", "numdnn_cpu", "numdnn_cuda"}


def fingerprint(function: Any) -> str:
    """A digest of a function's bytecode, and of all that it captures, names or calls, as they are now.

    A Numba dispatcher counts as its `py_func`. The digest is the same in every process.
    """
    return hashlib.sha256("\0".join(_facts(function, (), {})).encode()).hexdigest()


def _facts(value: Any, names: tuple[str, ...], seen: dict[Any, Any]) -> Iterator[str]:
    """`names` are the attributes that the code which reached `value` may ask of it."""
    if value is None or isinstance(value, str | bytes | int | float | complex | np.generic | np.dtype):
        yield f"{type(value).__name__} {value!r}"
    elif (id(value), names) in seen:
        yield f"as {seen[id(value), names][0]}"
    else:
        seen[id(value), names] = len(seen), value  # Holding it keeps its id from being used again.
        for part, asked in _parts(value, names):
            yield from _facts(part, asked, seen)
        yield "end"


def _parts(value: Any, names: tuple[str, ...]) -> list[tuple[Any, tuple[str, ...]]]:
    if isinstance(value, FunctionType):
        names, cells = _names_in(value.__code__), [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__qualname__, cells, value.__defaults__, value.__kwdefaults__]
        if not _is_library(value.__module__):
            parts += [value.__code__, {name: value.__globals__[name] for name in names if name in value.__globals__}]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_consts, value.co_names, value.co_argcount, value.co_varnames]
    elif isinstance(value, np.ndarray):
        parts = [value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()]
    elif isinstance(value, tuple | list):
        parts = [type(value) if hasattr(value, "_fields") else None, *value]
    elif isinstance(value, dict):
        parts = [*value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(repr, value))
    elif isinstance(value, ModuleType):
        parts = [value.__name__, None if _is_library(value.__name__) else _attributes(value, names)]
    elif inner := getattr(value, "py_func", None) or getattr(value, "__wrapped__", None):
        parts = [inner, getattr(value, "targetoptions", None)]
    elif isinstance(value, property):
        parts = [value.fget]
    elif isinstance(value, type):
        parts = [value.__qualname__, None if _is_library(value.__module__) else _attributes(value, ("_fields", *names))]
    elif _is_library(type(value).__module__):
        label = getattr(value, "__qualname__", None) or str(value).partition(" at 0x")[0]
        parts = [type(value).__qualname__, label]
    else:
        parts = [type(value).__qualname__, _attributes(value, names)]
    return [(part, names) for part in parts]


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _attributes(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names_in(part))
    return (*code.co_names, *inner)
