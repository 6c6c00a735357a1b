"""A kernel's key in the cache: the sources that it uses, found by following imports without running them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# `ast` would take longer than all the rest of a warm start. A match in a docstring only adds a source.
_IMPORT = re.compile(r"\n[ \t]*+(?:from +(\S+) +)?import\b *(\([^)]*|.*)")
_CONTRACT = __name__.rpartition(".")[0]
_PROBLEMS = f"{_CONTRACT}.problems"
# The parts of the contract that plan, launch and store. Nothing of them is compiled.
_MACHINERY = {"_compiling", "_sources", "_workers", "cache", "contract", "families", "plan", "planner"}
_LIBRARIES = {"llvmlite", "numba", "numba_cuda", "numpy", *sys.stdlib_module_names} - {"__main__"}

_read_at: dict[str, tuple[str, int]] = {}  # Each module's file, and its time of modification.
_roots_of: dict[str, Iterable[str]] = {}  # The modules that each key starts from.


def kernel_key(modules: Iterable[str], *values: Any) -> str:
    """A key for `machine_code` that changes with whatever one kernel uses, and with nothing else.

    It covers `modules`, which are full names and are not imported, and all that they import from their own
    package and from the contract. A package's `__init__.py` counts only where a name is taken from it. It also
    covers `values`, such as options and a target, and the modules of their classes. Of a function or an `@njit`
    or `@cuda.jit` kernel it covers the module, and the globals and closure that it reads. No path, and no name of a
    package, is part of it.
    """
    roots = dict.fromkeys(modules)
    for module in roots:
        if _locate(module) is None:
            raise ModuleNotFoundError(f"there is no source file for the module {module}")
    text = _describe(values, roots, set())
    key = hashlib.sha256(text.encode() + b"".join(map(_digest_beneath, roots))).hexdigest()
    _roots_of[key] = roots
    return key


@functools.cache
def source_digest(package: Path) -> str:
    """A digest of every Python file under `package` and of the formulas in the contract."""
    contract, digest = Path(__file__).parent, hashlib.sha256()
    for path in [*sorted(package.rglob("*.py")), contract / "activations.py", contract / "elementary.py"]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def edited(key: str) -> bool:
    """Whether a source has changed since it went into `key`, so that what is compiled now may not match that."""
    roots = [root for part in re.findall("[0-9a-f]{64}", key) for root in _roots_of.get(part, ())]
    files = {_read_at[module] for root in roots for module in used_by(root) if module in _read_at}
    try:
        return any(os.stat(path).st_mtime_ns != time for path, time in files)
    except OSError:
        return True


def used_by(module: str) -> list[str]:
    """`module` and all that it uses, in an order that depends only on their text."""
    found, seen = [module], {module}
    for name in found:
        for used in _uses(name):
            if used not in seen:
                seen.add(used)
                found.append(used)
    return found


@functools.cache
def _digest_beneath(module: str) -> bytes:
    return hashlib.sha256(b"".join(_source(name)[0] for name in used_by(module))).digest()


@functools.cache
def _uses(module: str) -> list[str]:
    return [found for imported, listed in _source(module)[1] for found in _defining(imported, listed)]


def _defining(module: str, listed: str) -> Sequence[str]:
    """The modules that `from module import listed` draws on."""
    if module.startswith(_PROBLEMS):  # A family's are written with the rest of its op.
        families = [module.removeprefix(f"{_PROBLEMS}.")] if module != _PROBLEMS else _names(listed)
        return [f"numdnn._ops.{family}.problems" for family in families]
    path = _locate(module)
    if path is not None and not path.endswith("__init__.py"):
        return [module] if _is_compiled(module) else []
    names = _names(listed)
    inner = [f"{module}.{name}" for name in names if name in _members(module)]
    if module == _CONTRACT:  # It only gathers names.
        whole = not names or "*" in names
        return [*filter(_is_compiled, inner + [part for name, part in _gathered().items() if whole or name in names])]
    return inner if path is None or (names and len(inner) == len(names)) else [*inner, module]


@functools.cache
def _gathered() -> dict[str, str]:
    return {name: part for part, listed in _source(_CONTRACT)[1] for name in _names(listed)}


def _is_compiled(module: str) -> bool:
    """Of the core, a kernel can hold only the contract's formulas and constants."""
    if module.startswith(f"{_CONTRACT}."):
        return module.split(".")[2] not in _MACHINERY
    return _package_of(module) != "numdnn" or module.endswith(".problems")


def _package_of(module: str) -> str:
    """The top package, where a backend that is bundled in the core is one by itself."""
    parts = module.split(".")
    return ".".join(parts[:2] if parts[:2] in (["numdnn", "_cpu"], ["numdnn", "_cuda"]) else parts[:1])


@functools.cache
def _source(module: str) -> tuple[bytes, list[tuple[str, str]]]:
    """A module's digest, and its imports from its own package and the contract: each a module and a list of names."""
    path = _locate(module)
    if path is None:  # A notebook's cell, say.
        return b"", []
    with open(path, "rb", buffering=0) as file:
        _read_at[module], stored = (path, os.fstat(file.fileno()).st_mtime_ns), file.read()
    package = module.split(".")[: None if path.endswith("__init__.py") else -1]
    imports, followed = [], (f"{_package_of(module)}.", f"{_CONTRACT}.")
    for name, listed in _IMPORT.findall("\n" + stored.decode(errors="replace").lstrip("\ufeff")):
        if name.startswith("."):
            rest = name.lstrip(".")
            parent = ".".join(package[: len(package) + 1 + len(rest) - len(name)])
            imports.append((f"{parent}.{rest}" if rest else parent, listed))
        elif name == "numdnn":
            imports += [(_CONTRACT, "")] * ("backend" in _names(listed))
        else:
            for one in [name] if name else _names(listed):
                if f"{one}.".startswith(followed) or (not package and _is_beside(one, path)):
                    imports.append((one, listed if name else ""))
    return hashlib.sha256(stored).digest(), imports


def _names(listed: str) -> list[str]:
    if "#" in listed:
        listed = " ".join(line.partition("#")[0] for line in listed.split("\n"))
    return [words[0] for item in listed.lstrip("(").split(",") if (words := item.split())]


def _is_beside(module: str, path: str) -> bool:
    """A script, or a module in no package, keeps its helpers in the files next to it."""
    return _locate(module) == os.path.join(os.path.dirname(path), f"{module}.py")


@functools.cache
def _locate(module: str) -> str | None:
    """A module's source file. Unlike `find_spec`, this imports no package on the way to it."""
    if (loaded := sys.modules.get(module)) is not None:
        path = vars(loaded).get("__file__")
    else:
        package, _, name = module.rpartition(".")
        path = _members(package).get(name)
        path = path if path is None or path.endswith(".py") else f"{path}/__init__.py"
    return path if path and os.path.isfile(path) else None


@functools.cache
def _members(package: str) -> dict[str, str]:
    """The files and folders of a package's modules, by name."""
    parent, _, name = package.rpartition(".")
    if package in sys.modules:
        folders = getattr(sys.modules[package], "__path__", ())
    else:
        folders = filter(None, [_members(parent).get(name)]) if package else filter(None, sys.path)
    members: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            # A folder that holds only stale bytecode must not hide a file of its name.
            members = {entry.removesuffix(".py"): f"{folder}/{entry}" for entry in sorted(os.listdir(folder))} | members
    return members


def _describe(value: Any, modules: dict[str, None], seen: set[int]) -> str:
    """`value` as text that is the same in every process. The modules that define it are added to `modules`."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library(value.__name__) else "module"
    value = getattr(value, "py_func", value)
    named = value if isinstance(value, type | FunctionType) or hasattr(value, "__wrapped__") else type(value)
    module, name = getattr(named, "__module__", None) or "builtins", getattr(named, "__qualname__", "")
    if not _is_library(module) and _is_compiled(module):
        modules[module] = None
    if isinstance(value, FunctionType) and not _is_library(module) and id(value) not in seen:
        seen.add(id(value))
        return name + _describe(_frozen_in(value), modules, seen)
    if named is value:
        return name
    if isinstance(value, CodeType):
        value = (value.co_code, value.co_consts, value.co_names)
    if isinstance(value, tuple | list | dict | set | frozenset):
        items = [_describe(item, modules, seen) for item in (value.items() if isinstance(value, dict) else value)]
        return f"{name}({','.join(sorted(items) if isinstance(value, set | frozenset) else items)})"
    if hasattr(value, "tobytes") and hasattr(value, "dtype"):  # An array's repr leaves elements out.
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if " at 0x" in (text := repr(value)) and id(value) not in seen:
        seen.add(id(value))
        return name + ("" if _is_library(module) else _describe(getattr(value, "__dict__", {}), modules, seen))
    return name if " at 0x" in text else text


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _frozen_in(function: FunctionType) -> list[Any]:
    """What Numba takes as constant when it compiles `function`."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if function.__module__.partition(".")[0] in ("numdnn", "numdnn_cpu", "numdnn_cuda"):
        return cells  # Its text says the rest.
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = [name for code in codes for name in code.co_names]
    read = [*cells, *(function.__globals__[name] for name in names if name in function.__globals__)]
    entered: list[ModuleType] = []
    for value in read:
        if isinstance(value, ModuleType) and not _is_library(value.__name__) and value not in entered:
            entered.append(value)
            read += [vars(value)[name] for name in names if name in vars(value)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, read]
