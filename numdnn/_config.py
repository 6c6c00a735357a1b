"""What users set: the configuration files, variables, and the paths in them. docs/install.md lists it all."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._errors import ArgumentError

SYSTEM_FILE = Path("/etc/numdnn/config.toml")
VARIABLES = (
    "NUMDNN_BACKEND_PATH", "NUMDNN_BACKENDS", "NUMDNN_CACHE_DIR", "NUMDNN_COMPILE_JOBS", "NUMDNN_CPU_VARIANT",
    "NUMDNN_CUDA_ARCH", "NUMDNN_LOG", "NUMDNN_NUM_THREADS",
)  # fmt: skip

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


def typed_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user typed it where no shell expands `~` and `$NAME`, or takes off quotes and spaces."""
    typed = os.fspath(text).strip()
    if typed[:1] in "'\"" and typed[:1] == typed[-1:]:
        typed = typed[1:-1]
    if not typed or "\0" in typed:
        raise ArgumentError(f"{text!r} is not a path")
    if not typed.startswith(("~", "$")) and os.path.lexists(text):
        return Path(text)
    expanded = os.path.expanduser(os.path.expandvars(typed))
    if expanded.startswith(("~", "$")) and not os.path.lexists(expanded):
        kind = "user's home" if expanded[0] == "~" else "variable that is set"
        raise ArgumentError(f"the path {typed!r} begins with {expanded.partition('/')[0]}, which is no {kind}")
    return Path(expanded)


def variable_path(variable: str, text: str, relative: bool = False) -> Path | None:
    """The path in a variable. One that cannot be used gives a warning, so that it stops no program."""
    if not text.strip():
        return None
    try:
        path = typed_path(text)
        if relative or path.is_absolute():
            return _anchored(path)
        reason = f"ignoring the relative path {text!r}"
    except (ArgumentError, OSError) as error:
        reason = f"it is ignored, because {error}"
    warnings.warn(f"{variable}: {reason}", stacklevel=2)
    return None


_anchored = functools.cache(Path.absolute)  # A program that changes its working directory keeps its folders.


def user_folder(variable: str, default: str) -> Path:
    """numdnn's part of an XDG base folder. Importing platformdirs would add a tenth to a warm start's own time."""
    base = variable_path(variable, os.environ.get(variable, "")) or Path(os.path.expanduser(default))
    # A user without a home gets a folder that cannot exist, rather than one under the working directory.
    return (base if base.is_absolute() else Path(os.devnull)) / "numdnn"


def decoded(stored: bytes, errors: str = "strict") -> str:
    """A user's text file: UTF-8, unless a byte order mark says UTF-16."""
    import webencodings  # A start with no such file does without it.

    return webencodings.decode(stored, "utf-8", errors)[0]


def misspelt_variables() -> list[str]:
    """Those in the environment that are nearly one of ours. Others with the prefix may be a plug-in's."""
    mistakes = []
    for name in os.environ:
        if name.upper().startswith("NUMDNN_") and name not in VARIABLES:
            from difflib import get_close_matches

            for meant in get_close_matches(name.upper()[7:], [known[7:] for known in VARIABLES], 1, 0.7):
                mistakes.append(f"the variable {name} is unknown, and ignored; did you mean NUMDNN_{meant}?")
    return mistakes


@functools.cache
def current() -> Config:
    """Read once in a process, with a warning for each mistake."""
    config = Config(mistakes=misspelt_variables())
    for path in (SYSTEM_FILE, user_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"):
        if os.path.lexists(path):  # Unlike Path.exists, this is false in a home that cannot be entered.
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
        with contextlib.suppress(ArgumentError):
            if isinstance(entry, str) and (folder := typed_path(entry)).is_absolute():
                folders.append(str(folder))
                continue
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
