"""Short errors for mistakes in kernels, with the author's file and line."""

from __future__ import annotations

import contextlib
import linecache
import re
from collections.abc import Iterator
from types import FunctionType

from numba.core import errors

from numdnn import ArgumentError

from .types import Mistake

_LOCATED = re.compile(r"<<(.*?):(\d+): (.*)>>")  # Numba wraps a callee's message in its own, and keeps only the text.
_AFTER_THE_REASON = re.compile(r"\n\s*(\n|During: |File \")|, defined at ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@contextlib.contextmanager
def located(function: FunctionType) -> Iterator[None]:
    """Give an error the place where it first arose: in a callee, else on its own line, else the function's first."""
    try:
        yield
    except (errors.NumbaError, errors.UnsupportedBytecodeError) as error:
        text = _COLOUR.sub("", str(error)).strip()
        if found := _LOCATED.search(text):
            raise Mistake(found[0]) from None
        code, reason = function.__code__, " ".join(_AFTER_THE_REASON.split(text)[0].split())
        line = getattr(getattr(error, "loc", None), "line", None) or code.co_firstlineno
        raise Mistake(f"<<{code.co_filename}:{line}: {reason}>>") from error


@contextlib.contextmanager
def reported(kernel: FunctionType) -> Iterator[None]:
    """Turn an error of the compiler into one of numdnn's."""
    try:
        with located(kernel):
            yield
    except Mistake as error:
        file, line, reason = _LOCATED.findall(str(error))[0]
        source = linecache.getline(file, int(line)).strip()
        raise ArgumentError(f"{file}:{line}: {reason}\n    {source}".rstrip()) from None
