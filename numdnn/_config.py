"""The configuration files: the user's, and then the system's. docs/install.md lists their keys."""

from __future__ import annotations

import codecs
import functools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SYSTEM_FILE = Path("/etc/numdnn/config.toml")

_DEFAULT_CACHE_MIB = 256


@dataclass
class Config:
    """What the files say together. A setting with a mistake is left out, so that it stops no program."""

    files: list[Path] = field(default_factory=list)
    mistakes: list[str] = field(default_factory=list)
    backend_path: list[str] = field(default_factory=list)
    priority: dict[str, int] = field(default_factory=dict)
    cache_limit: int = _DEFAULT_CACHE_MIB << 20  # Bytes.
    priority_files: dict[str, Path] = field(default_factory=dict, compare=False)  # Where each priority was set.


def user_folder(variable: str, default: str) -> Path:
    """numdnn's part of an XDG base folder."""
    base = os.environ.get(variable, "")
    base = base if os.path.isabs(base) else os.path.expanduser(default)
    # A user without a home gets a folder that cannot exist, rather than one under the working directory.
    return Path(base if os.path.isabs(base) else os.devnull) / "numdnn"


def decoded(stored: bytes, errors: str = "strict") -> str:
    """A user's text file, which some editors and shells write with a byte order mark, or in UTF-16."""
    wide = stored.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return stored.decode("utf-16" if wide else "utf-8-sig", errors)


@functools.cache
def current() -> Config:
    """Read once in a process, with a warning for each mistake."""
    config = Config()
    for path in (SYSTEM_FILE, user_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"):
        if os.path.exists(path):  # Unlike Path.exists, this is false in a home that cannot be entered.
            config.files.insert(0, path)
            config.mistakes += [f"{path}: {mistake}" for mistake in _apply(path, config)]
    for mistake in config.mistakes:
        warnings.warn(mistake, stacklevel=2)
    return config


def _apply(path: Path, config: Config) -> list[str]:
    """Lay one file over `config`, and return its mistakes."""
    import tomllib

    try:
        lines = decoded(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except (OSError, UnicodeError) as error:
        return [f"the file is ignored, because it cannot be read as UTF-8 text: {error}"]
    try:
        settings = tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        return [f"the file is ignored, because it is not TOML: {error}{_quoted_line(lines, str(error))}"]
    mistakes = []
    for key, value in settings.items():
        if key in _KEYS:
            mistakes += _KEYS[key](value, config)
        else:
            mistakes.append(f"the key {key!r} is unknown; the keys are {', '.join(_KEYS)}")
    return mistakes


def _quoted_line(lines: list[str], message: str) -> str:
    """The line that tomllib's message points at, which shows the key."""
    place = re.search(r"\(at line (\d+), column \d+\)$", message)
    return f": {lines[int(place[1]) - 1].strip()!r}" if place else ""


def _backend_path(value: Any, config: Config) -> list[str]:
    folders, mistakes = [], []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str) and "\0" not in entry and os.path.isabs(folder := os.path.expanduser(entry)):
            folders.append(folder)
        else:
            mistakes.append(f'backend_path has {entry!r}, and takes folders that begin with "/" or "~"')
    config.backend_path[:0] = folders
    return mistakes


def _priority(value: Any, config: Config) -> list[str]:
    if not isinstance(value, dict):
        return [f"priority = {value!r} must be a table of backends, such as `priority.cpu = 10`"]
    mistakes = []
    for name, priority in value.items():
        if name in _KEYS:
            mistakes.append(f"{name} must stand above the line [priority]")
        elif type(priority) is int:
            config.priority[name], config.priority_files[name] = priority, config.files[0]
        else:
            mistakes.append(f"priority.{name} = {priority!r} must be an integer")
    return mistakes


def _cache_limit_mib(value: Any, config: Config) -> list[str]:
    if type(value) is not int or value < 1:
        return [f"cache_limit_mib = {value!r} must be a positive integer"]
    config.cache_limit = value << 20
    return []


_KEYS: dict[str, Callable[[Any, Config], list[str]]] = {
    "backend_path": _backend_path,
    "priority": _priority,
    "cache_limit_mib": _cache_limit_mib,
}
