"""numdnn under PyTorch's autograd: `functional` for single ops, and `convert` for whole models."""

import torch

if torch.__version__ < (2, 11):  # type: ignore[operator]
    raise ImportError(f"numdnn.torch needs PyTorch 2.11 or later, and this is {torch.__version__}")

from . import _stored, functional  # noqa: F401
from ._conversion import convert, revert
from ._explain import explain

__all__ = ["convert", "explain", "functional", "revert"]
