"""Tuning records: files with a line of JSON for each choice of algorithm. docs/tuning.md defines the format.

A file is only ever appended to, so whatever this version cannot read, or does not need, stays as it is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._errors import Error
from ..backend import Problem
from ..backend.cache import cache_directory, locked
from . import registry

FORMAT = 1

_SHORTEST, _LONGEST = 1e-12, 1e12  # Seconds. Between them, any two times have a finite ratio.
_LINES_NAMED = 3  # In a warning.
_NUMBER = re.compile(r"\b(float32|float64|int64)\((-?\d[-+.\de]*|-?inf|nan)\)")  # In an Expr.

_only: Record | None = None


class Key(NamedTuple):
    device: str  # `Device.identity`.
    kernels: tuple[tuple[str, int], ...]  # The backends that propose candidates, sorted, and their kernel versions.
    problem: str  # From `problem_text`.


class Entry(NamedTuple):
    algorithm: str
    seconds: dict[str, float]  # Of each candidate that was timed.
    forced: bool = False


class NewerFormatError(ValueError):
    """A line that a later numdnn wrote."""


def problem_text(problem: Problem) -> str:
    """Its line without its real numbers, such as a momentum, which may change at each step and cost no time."""
    reals = {entry.name: entry.default for entry in dataclasses.fields(problem) if isinstance(entry.default, float)}
    return _NUMBER.sub(r"\1(0)", str(dataclasses.replace(problem, **reals)))


def format_line(key: Key, entry: Entry) -> bytes:
    import json

    fields = {"format": FORMAT, **key._asdict(), "kernels": dict(key.kernels), "algorithm": entry.algorithm}
    details = {name: value for name, value in (("forced", entry.forced), ("seconds", entry.seconds)) if value}
    return json.dumps(fields | details).encode() + b"\n"


def parse_line(line: bytes) -> tuple[Key, Entry]:
    """Raises ValueError, with the reason, for a line that is damaged or of a later format."""
    import json  # A start with no record does without it.

    try:
        fields = json.loads(line.decode().lstrip("\ufeff"))
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON in UTF-8") from None
    if type(fields) is not dict:
        raise ValueError("it is not a JSON object")
    if (version := _field(fields, "format", int)) != FORMAT:
        kind = NewerFormatError if version > FORMAT else ValueError
        raise kind(f"it has format {version}, and this numdnn reads format {FORMAT}")
    kernels, seconds = _field(fields, "kernels", dict), _field(fields, "seconds", dict, {})
    if not all(type(number) is int for number in kernels.values()):
        raise ValueError('"kernels" must give an integer for each backend')
    if not all(type(time) in (int, float) and _SHORTEST <= time <= _LONGEST for time in seconds.values()):
        raise ValueError('"seconds" must give a time for each algorithm')
    problem = " ".join(_field(fields, "problem", str).split())
    key = Key(_field(fields, "device", str), tuple(sorted(kernels.items())), problem)
    return key, Entry(_field(fields, "algorithm", str), seconds, _field(fields, "forced", bool, False))


def _field(fields: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = fields.get(name, default)
    if type(value) is not kind:
        raise ValueError(f'"{name}" must be of type {kind.__name__}' if name in fields else f'"{name}" is missing')
    return value


class Record:
    """One file, as it was when last read, and what this process has added to it or failed to."""

    def __init__(self, path: Path, afresh: bool = False) -> None:
        """With `afresh`, the entries that the file has now are ignored."""
        self.path = path
        self.entries: dict[Key, Entry] = {}
        self.added: set[Key] = set()
        self.failure: OSError | None = None  # Why an entry could not be written, since `check_writable`.
        self._contents = b""
        self._warned: set[str] = set()
        self.refresh()
        if afresh:
            self.entries.clear()

    def refresh(self) -> None:
        """Take in what other processes have added."""
        try:
            if os.path.exists(self.path) and os.path.getsize(self.path):
                if not (contents := self.path.read_bytes()).endswith(b"\n"):
                    with locked(self.path):  # The last line may be half written.
                        contents = self.path.read_bytes()
                self._read(contents)
        except OSError as error:
            self._warn(f"it is ignored, because it cannot be read: {error.strerror}")

    def add(self, key: Key, entry: Entry) -> None:
        """Append an entry. If it cannot be written, this process still has it.

        Where another process has just settled the same key, its result stands, so that both run one algorithm.
        """
        known = self.entries.get(key)
        self.added.add(key)
        try:
            with self._appending() as file:
                self._read(file.read())
                if not entry.forced and self.entries.get(key) != known:
                    return
                self._append(file, format_line(key, entry))
        except OSError as error:
            self.failure = error
            self._warn(f"results last only for this process, because it cannot be written: {error.strerror}")
        self.entries[key] = entry

    def check_writable(self) -> None:
        self.failure = None
        try:
            with self._appending():
                pass
        except OSError as error:
            raise Error(f"cannot write the tuning record {self.path}: {error.strerror}") from None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"the tuning record {self.path}: {message}", stacklevel=2)

    @contextlib.contextmanager
    def _appending(self) -> Iterator[IO[bytes]]:
        folder = self.path.parent
        folder.mkdir(0o700 if folder == cache_directory() else 0o777, parents=True, exist_ok=True)
        with locked(self.path), open(self.path, "a+b", buffering=0) as file:
            file.seek(0)
            yield file

    def _read(self, contents: bytes) -> None:
        known = self._contents if contents.startswith(self._contents) else b""
        self._contents = contents
        newer: dict[int, ValueError] = {}
        damaged: dict[int, ValueError] = {}
        for number, line in enumerate(contents[len(known) :].splitlines(), known.count(b"\n") + 1):
            try:
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    key, entry = parse_line(line)
                    self.entries[key] = entry
            except ValueError as error:
                (newer if isinstance(error, NewerFormatError) else damaged)[number] = error
        if newer:
            self._warn(f"skipping what a newer numdnn wrote, which stays in the file. {_listed(newer)}")
        if damaged:
            self._warn(f"skipping what is damaged, which stays in the file until you delete it. {_listed(damaged)}")

    def _append(self, file: IO[bytes], line: bytes) -> None:
        if self._contents and not self._contents.endswith(b"\n"):
            line = b"\n" + line
        written = file.write(line)
        if written < len(line):  # The disk is full.
            file.truncate(file.tell() - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
        self._contents += line


def _listed(faults: dict[int, ValueError]) -> str:
    named = [f"Line {number}: {reason}." for number, reason in list(faults.items())[:_LINES_NAMED]]
    return " ".join(named) + f" There are {len(faults)} such lines." * (len(faults) > _LINES_NAMED)


_record_at = functools.cache(Record)


def own() -> Record:
    """The record that tuning adds to. It lies beside the cache's code, and is no part of it."""
    return _only or _record_at(cache_directory() / "tuning.jsonl")


def shipped(backend: str) -> dict[Key, Entry]:
    """The entries that came with a backend."""
    path = registry.backend_named(backend).tuning_record
    return {} if path is None else _record_at(path).entries


def entries_for(key: Key) -> Iterator[Entry]:
    """The user's, and then those that the backends ship."""
    for entries in (own().entries, *(shipped(backend) for backend, _ in key.kernels if _only is None)):
        if key in entries:
            yield entries[key]


@contextlib.contextmanager
def only(record: Record) -> Iterator[None]:
    """Make `record` this process's one record, in place of the user's and the shipped ones."""
    global _only
    outer, _only = _only, record
    try:
        yield
    finally:
        _only = outer
