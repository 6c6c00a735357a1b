"""What `run` and `bench` share: an ONNX file and its inputs, as they were typed."""

from __future__ import annotations

import importlib.util
import os
import tokenize
import zipfile
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._config import typed_path
from .._errors import ArgumentError, Error

if TYPE_CHECKING:
    from ..onnx import Model

_IR_VERSION = b"\x08"  # The field that every ONNX file begins with.
_NUMPYS = (b"\x93NUMPY", b"PK")


def is_model(word: str) -> bool:
    """Whether it is meant as the name of an ONNX file."""
    if word.strip(" '\"").lower().endswith(".onnx"):
        return True
    if not os.path.isfile(word):
        return False
    with open(word, "rb") as file:
        return file.read(1) == _IR_VERSION


def load_model(word: str, device: str) -> Model:
    if importlib.util.find_spec("onnx") is None:
        raise Error("ONNX files need the onnx package: `pip install onnx`, or `apt install python3-onnx`")
    from ..onnx import load

    return load(typed_path(word), device)


def split(word: str, names: Collection[str]) -> tuple[str | None, str]:
    """NAME=VALUE, in which either side may have its own "=". A file alone has no name."""
    if name := max((name for name in names if word.startswith(f"{name}=")), key=len, default=None):
        return name, word[len(name) + 1 :]
    name, sign, value = word.partition("=")
    return (name.strip(), value) if sign and not os.path.exists(word) else (None, word)


def read_inputs(words: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """From NAME=FILE.npy, from FILE.npz with arrays by name, or from FILE.npy for a model's only input."""
    feed: dict[str, np.ndarray] = {}
    for word in words:
        name, file = split(word, names)
        arrays = _arrays(file)
        if name is not None or None in arrays:
            if len(arrays) != 1 and name not in arrays:
                raise ArgumentError(f"{file} has the arrays {list(arrays)}, and none is named {name!r}")
            if name is None and len(names) != 1:
                raise ArgumentError(f"say which input {file} is, as NAME={file}; the model's are {list(names)}")
            arrays = {name or names[0]: arrays[name] if name in arrays else next(iter(arrays.values()))}
        for name, array in arrays.items():
            if name in feed:
                raise ArgumentError(f"the input {name!r} is given twice")
            feed[str(name)] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return feed


def _arrays(file: str) -> dict[str | None, np.ndarray]:
    with typed_path(file).open("rb") as stored:
        if not stored.read(len(_NUMPYS[0])).startswith(_NUMPYS):
            raise ArgumentError(f"{file} is no .npy or .npz file; write one with numpy.save")
        stored.seek(0)
        try:
            found = np.load(stored)
            arrays = {None: found} if isinstance(found, np.ndarray) else dict(found)
        except (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, MemoryError) as error:
            raise ArgumentError(f"{file} is truncated, or does not hold plain arrays: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{file} is a zip archive of other things than arrays; write one with numpy.savez")
    return arrays
