"""Run ONNX files on numdnn's kernels, with no framework. It needs the `onnx` package, to read them."""

from . import backend
from ._model import Argument, Model, load

__all__ = ["Argument", "Model", "backend", "load"]
