"""The ops, in a folder for each family. docs/architecture.md says how to add one.

A family's modules are found by their names, and each is imported only when it is needed:

functions: the public functions, each with an Op whose `describe` validates a call and names the problems to solve.
problems: what backends solve. They import it as `numdnn.backend.problems.<family>`.
reference: each problem's float64 definition, as a function named after its `op`. It takes the problem and the values
    of its tensors, and returns those of its outputs before any accumulating or rounding. It shares no formula with
    the kernels.
bounds: likewise, how far each output may be from that. `testing._terms` explains how.
cases: a `table()` of calls for the conformance suite.
"""

from __future__ import annotations

import importlib
import os
from types import ModuleType


def families(having: str) -> list[str]:
    """Those that have a module of this name."""
    found = ((folder, name) for folder in __path__ for name in os.listdir(folder))
    return sorted(name for folder, name in found if os.path.isfile(f"{folder}/{name}/{having}.py"))


def part(family: str, name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{family}.{name}")
