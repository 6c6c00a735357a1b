"""Reading problems back from what NUMDNN_LOG=1 printed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._config import decoded
from .._errors import ArgumentError
from ..backend import Problem

_LOGGED = re.compile(r"numdnn: ( *)(\w+ .*) -> (\S+) (\S+)$")
_BARE = re.compile(r"\w+ \w+=\w+\[[0-9,]*\]:.*")


class Logged(NamedTuple):
    problem: Problem
    device: str | None = None
    algorithm: str | None = None
    included: bool = False  # In the plan of the problem above it.


def read_words(words: Sequence[str]) -> list[Logged]:
    """A command's arguments, which are the name of a file or the words of one line."""
    if len(words) == 1 and (words[0] == "-" or os.path.exists(words[0])):
        return read_file(words[0])
    line = " ".join(words).strip()
    if "=" not in line:
        raise ArgumentError(f"{line!r} is neither a file nor a line of NUMDNN_LOG")
    return [_logged(line) or _bare(line.removeprefix("numdnn:"))]


def read_file(file: str) -> list[Logged]:
    """Each problem in a log, or in standard input for "-", once. Other lines are skipped."""
    stored = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    found = []
    for number, line in enumerate(decoded(stored, "replace").splitlines(), 1):
        try:
            found.append(_bare(line) if _BARE.fullmatch(line.strip()) else _logged(line.strip()))
        except ArgumentError as error:
            raise ArgumentError(f"{file}, line {number}: {error}") from None
    if not any(found):
        raise ArgumentError(f"{file} has no problems; write it with `NUMDNN_LOG=1 python program.py 2> FILE`")
    return list(dict.fromkeys(filter(None, found)))


def _logged(line: str) -> Logged | None:
    match = _LOGGED.search(line)
    return match and Logged(Problem.parse(match[2]), match[3], match[4], bool(match[1]))


def _bare(line: str) -> Logged:
    text, _, choice = line.partition(" -> ")
    device, _, algorithm = choice.strip().partition(" ")
    return Logged(Problem.parse(text), device or None, algorithm or None)
