"""Families: what a backend understands, gathered from its module for each family of problems."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from types import ModuleType

from .._errors import ArgumentError
from .problem import Problem, family_of, fields_of, kind_of, problem_kinds

# What revision 2 lists among an op's fields, though it is none.
FEATURES = {"conv": " function"}
FEATURES |= dict.fromkeys(("transform", "zero", "quantize", "dequantize", "quantized_conv"), " float8")


class Families(Mapping[str, str]):
    """The `understands` of a backend whose `package` has a module named after each family that it serves.

    Each module lists its own ops and their fields in `UNDERSTANDS`, and is imported when one is first asked for.
    """

    def __init__(self, package: str, revision: int | None = None) -> None:
        """numdnn's own backends serve whole families, so they give a `revision` of the contract in place of lists.

        A module that has `propose` then serves every problem and field that its family had in that revision.
        """
        found = None if package.startswith(".") else importlib.util.find_spec(package)
        if found is None or found.submodule_search_locations is None:
            raise ArgumentError(f"package={package!r} must be the full name of a package that can be imported")
        if revision is not None and (type(revision) is not int or revision < 1):
            raise ArgumentError(f"revision={revision!r} must be an integer from 1")
        self._package, self._revision = package, revision

    def module(self, problem: Problem) -> ModuleType:
        """The module of the problem's family."""
        return importlib.import_module(f"{self._package}.{problem.family}")

    def __getitem__(self, op: str) -> str:
        kind = kind_of(op)
        name = f"{self._package}.{family_of(kind)}"
        if importlib.util.find_spec(name) is None:
            raise KeyError(op)
        try:
            module = importlib.import_module(name)
        except KeyError as error:  # `get` would take it to mean that the backend lacks the op.
            raise ImportError(f"importing {name} raised KeyError: {error}") from error
        if self._revision is None:
            return getattr(module, "UNDERSTANDS", {})[op]
        if hasattr(module, "propose") and (known := fields_of(kind, self._revision)):
            return known + FEATURES.get(op, "") * (self._revision >= 2)
        raise KeyError(op)

    def __iter__(self) -> Iterator[str]:
        return (op for op in problem_kinds() if op in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
