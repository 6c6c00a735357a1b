"""A machine's result file: the latest measurement of each row, and the runs that made them.

Times are in seconds. A row that is compared with a peer has `ours`, `peer` and their `ratio`; a
row that could not be measured has `failure` instead. `name` is the machine's short name in the docs.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

RESULTS = Path(__file__).with_name("results")

_IDENTITY = ("suite", "set", "name", "pass", "dtype", "layout", "batch", "side")
_FOLDERS = re.compile(r"(?<![\w.*/])/(?:[\w.+-]+/)+")


def without_folders(text: str) -> str:
    """`text` with each absolute path cut down to its file's name."""
    return _FOLDERS.sub("", text)


def failure_of(error: Exception) -> str:
    return without_folders(f"{type(error).__name__}: {error}".splitlines()[0])[:400]


def identity(row: Row) -> tuple[Any, ...]:
    return tuple(map(row.get, _IDENTITY))


def file_of(hardware: Row) -> str:
    words = re.findall(r"[a-z0-9.]+", re.sub(r"\((r|tm)\)|processor", "", hardware["model"].lower()))
    return f"{'-'.join(words)}.json"


class Record:
    """The file is whole after every row, so a run that is cut short loses nothing."""

    def __init__(self, path: Path, hardware: Row | None = None) -> None:
        """With `hardware`, the file need not exist, and must not be another machine's."""
        stored = json.loads(path.read_bytes()) if hardware is None or path.exists() else {"hardware": hardware}
        if hardware not in (None, stored["hardware"]):
            raise ValueError(f"{path} was measured on {stored['hardware']}, and not on {hardware}")
        self.path, self.hardware = path, stored["hardware"]
        self.name: str = stored.get("name", self.hardware["model"])
        self.runs: list[Row] = stored.get("runs", [])  # Each has a date, a command, a commit and versions.
        self._rows = {identity(row): row | {"run": self.runs[row["run"]]} for row in stored.get("rows", ())}

    def rows(self, suite: str | None = None) -> list[Row]:
        return [row for row in self._rows.values() if suite in (None, row["suite"])]

    def add(self, rows: Iterable[Row] = ()) -> None:
        """Each replaces an earlier measurement of the same thing. A run that no row is left of is forgotten."""
        for row in rows:
            if row["run"]["date"] >= self._rows.get(identity(row), row)["run"]["date"]:
                self._rows[identity(row)] = row
        self.runs = list({json.dumps(row["run"]): row["run"] for row in self.rows()}.values())
        numbered = [row | {"run": self.runs.index(row["run"])} for row in self.rows()]
        fields = [f'"name": {json.dumps(self.name)}', f'"hardware": {json.dumps(self.hardware)}']
        for field, lines in (("runs", self.runs), ("rows", numbered)):  # One to a line, so that results diff well.
            fields.append(f'"{field}": [\n' + ",\n".join(json.dumps(_rounded(line)) for line in lines) + "\n]")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".part")
        partial.write_text("{\n" + ",\n".join(fields) + "\n}\n", "utf-8")
        partial.replace(self.path)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_rounded(entry) for entry in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
