"""The vocabularies that kernels are written in: `numdnn.language.cpu` and `numdnn.language.cuda`.

Each is the `language` package of the backend of that name, wherever it is installed. Importing one imports Numba.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from .._runtime import discovery, registry
from ..backend import ENTRY_POINT_GROUP

__all__: list[str] = []


def _of_backend(name: str) -> ModuleType:
    """This loads no other backend, since a plug-in may ask while it is itself being loaded."""
    for found in discovery.discover(registry.search_path()):
        if (found.name, found.group) == (name, ENTRY_POINT_GROUP):
            return importlib.import_module(f"{discovery.load(found).__module__}.language")
    raise ImportError(f"numdnn.language.{name} comes with the {name} backend; {discovery.advice(name)}")
