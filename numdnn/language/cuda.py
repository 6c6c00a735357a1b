"""Stands for the `language` package of the CUDA backend. docs/cuda.md describes it."""

import sys
from typing import TYPE_CHECKING, Any

from . import _of_backend

sys.modules[__name__] = _of_backend("cuda")

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
