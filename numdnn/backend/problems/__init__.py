"""The problems that backends solve, in a module per family.

Tensors with a channel axis are always `(N, C, D, H, W)`, whatever the caller's rank and axis order.

Each is written beside the rest of its op, in `numdnn/_ops/<family>/problems.py`, and this package gives that module
its public name. The stubs here say the same to type checkers.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ... import _ops


class _Importer:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, family = name.rpartition(".")
        return ModuleSpec(name, cls) if package == __name__ and family in _ops.families("problems") else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """The default, which `exec_module` replaces."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = __getattr__(module.__name__.rpartition(".")[2])


def __getattr__(family: str) -> ModuleType:
    if family not in _ops.families("problems"):
        raise AttributeError(f"module {__name__!r} has no attribute {family!r}")
    return _ops.part(family, "problems")


sys.meta_path.append(_Importer)
