"""Reading problems back from what NUMDNN_LOG=1 printed."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .._bench.networks import NETWORKS
from .._config import decoded, typed_path
from .._errors import ArgumentError
from ..backend import Problem
from ..backend.problem import problem_kinds

_LOGGED = re.compile(r"numdnn: ( *)(\w+ .*) -> (\S+) +(\S+)$")
_BARE = re.compile(r"\w+ +\w+=\w+\[[0-9,]*\]:.*")
_FIELD, _TENSOR = re.compile(r"\w+="), re.compile(r"=\w+\[[0-9,]*\]:\[")
_LINE_END, _INVISIBLE = re.compile(r"\r*\n|\r"), re.compile(r"\x1b\[[0-9;]*[mK]|[\0\ufeff\u200b]")
_LINES_NAMED = 5


class Logged(NamedTuple):
    problem: Problem
    device: str | None = None
    algorithm: str | None = None
    included: bool = False  # In the plan of the problem above it.


def read_words(words: Sequence[str]) -> list[Logged]:
    """A command's arguments, which are the names of files or the words of one line."""
    line = " ".join(words).strip()
    if _TENSOR.search(line) or ("=" in line and not os.path.exists(typed_path(words[0]))):
        return [_logged(line) or _bare(line.removeprefix("numdnn:"))]
    for word in words:
        if word != "-" and not os.path.exists(typed_path(word)):
            choices = f"for a network, give --network with one of {', '.join(NETWORKS)}"
            raise ArgumentError(f"{word!r} is neither a file nor a line of NUMDNN_LOG; {choices}")
    return [logged for word in words for logged in read_file(word)]


def read_file(file: str) -> list[Logged]:
    """Each problem in a log, or in standard input for "-", once. A program's own output is skipped."""
    stored = sys.stdin.buffer.read() if file == "-" else typed_path(file).read_bytes()
    found, left_out = [], defaultdict(list)
    for number, line in enumerate(_LINE_END.split(decoded(stored, "replace")), 1):
        line = _INVISIBLE.sub("", line).replace("\xa0", " ").strip()
        if (match := _LOGGED.search(line)) and (op := match[2].split()[0]) not in problem_kinds():
            left_out[f"the problem {op} is unknown to this version of numdnn"].append(number)
            continue
        try:
            found.append(_bare(line) if _BARE.fullmatch(line) else _logged(line))
        except ArgumentError as error:
            raise ArgumentError(f"{file}, line {number}: {error}") from None
        if found[-1] is None and _is_part_of_a_problem(line):
            left_out["a problem is cut off, or mixed with other text"].append(number)
    faults = [f"{file}, {_lines(numbers)}: {reason}" for reason, numbers in left_out.items()]
    if not any(found):
        advice = f"{file} has no problems; write it with `NUMDNN_LOG=1 python program.py 2> FILE`"
        raise ArgumentError("; ".join(faults) or advice)
    for fault in faults:
        warnings.warn(f"{fault}, and is left out", stacklevel=2)
    return list(dict.fromkeys(filter(None, found)))


def _lines(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_LINES_NAMED]))
    return f"line{'s' * (len(numbers) > 1)} {named}{' and more' * (len(numbers) > _LINES_NAMED)}"


def _is_part_of_a_problem(line: str) -> bool:
    """A message that quotes a problem, in backticks, is none."""
    _, prefix, logged = line.rpartition("numdnn:")
    op, _, fields = logged.strip().partition(" ")
    if fields:
        begins = op in problem_kinds() and bool(prefix or _FIELD.match(fields))
    else:
        begins = bool(prefix) and any(known.startswith(op) for known in problem_kinds())
    return begins or ("`" not in line and _TENSOR.search(line) is not None)


def _logged(line: str) -> Logged | None:
    match = _LOGGED.search(line)
    return match and Logged(Problem.parse(match[2]), match[3], match[4], bool(match[1]))


def _bare(line: str) -> Logged:
    text, _, choice = line.partition(" -> ")
    device, _, algorithm = choice.strip().partition(" ")
    return Logged(Problem.parse(text), device or None, algorithm or None)
