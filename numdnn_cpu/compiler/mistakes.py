"""Short errors for mistakes in kernels, with the author's file and line."""

from __future__ import annotations

import linecache
import re
from types import FunctionType

from numdnn import ArgumentError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREAMBLE = re.compile(r"\A(Failed in .* pipeline \(step: .*\)\n)+")
_SPECIFIC = re.compile(r"raised a specific error:\s+TypingError: (\w+: .*)")  # Why a word of the vocabulary refused.
_CALL = re.compile(r"No implementation of function .*\s+>>> (.*)")
_AFTER_THE_REASON = re.compile(r"\n\s*(\n|During: |File \")|, defined at ")


def explained(function: FunctionType, error: Exception | str) -> ArgumentError:
    """Numba's error in compiling `function`, at its own line if it has one there, and otherwise at the first."""
    code, place, text = function.__code__, getattr(error, "loc", None), _PREAMBLE.sub("", _COLOUR.sub("", str(error)))
    if call := _CALL.match(text):
        reason = specific[1] if (specific := _SPECIFIC.search(text)) else f"Numba has no {call[1]}"
    else:
        reason = " ".join(_AFTER_THE_REASON.split(text.strip())[0].split())
    line = place.line if place and place.line and place.filename == code.co_filename else code.co_firstlineno
    source = linecache.getline(code.co_filename, line).strip()
    return ArgumentError(f"{code.co_filename}:{line}: {reason}\n    {source}".rstrip())
