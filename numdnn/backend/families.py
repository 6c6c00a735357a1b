"""Families: what a backend understands, gathered from its module for each family of problems."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from types import ModuleType

from .._errors import ArgumentError
from .problem import Problem, family_of, problem_kinds


class Families(Mapping[str, str]):
    """The `understands` of a backend whose `package` has a module named after each family that it serves.

    Each module lists its own ops and their fields in `UNDERSTANDS`, and is imported when one is first asked for.
    """

    def __init__(self, package: str) -> None:
        found = None if package.startswith(".") else importlib.util.find_spec(package)
        if found is None or found.submodule_search_locations is None:
            raise ArgumentError(f"package={package!r} must be the full name of a package that can be imported")
        self._package = package

    def module(self, problem: Problem) -> ModuleType:
        """The module of the problem's family."""
        return importlib.import_module(f"{self._package}.{problem.family}")

    def __getitem__(self, op: str) -> str:
        name = f"{self._package}.{family_of(problem_kinds()[op])}"
        if importlib.util.find_spec(name) is None:
            raise KeyError(op)
        try:
            declared: Mapping[str, str] = getattr(importlib.import_module(name), "UNDERSTANDS", {})
        except KeyError as error:  # `get` would take it to mean that the backend lacks the op.
            raise ImportError(f"importing {name} raised KeyError: {error}") from error
        return declared[op]

    def __iter__(self) -> Iterator[str]:
        return (op for op in problem_kinds() if op in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
