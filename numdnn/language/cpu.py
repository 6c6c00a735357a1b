"""Stands for the `language` package of the CPU backend. docs/cpu.md describes it."""

import sys
from typing import TYPE_CHECKING, Any

from . import _of_backend

sys.modules[__name__] = _of_backend("cpu")

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
