"""The machine-code cache: content-addressed files, verified when read and published by rename."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import _config
from .._errors import ArgumentError
from .._log import log
from ._compiling import announce, interrupt_deferred, timed
from ._sources import edited

_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r".+-[0-9a-f]{32}\.bin(\.\w+\.part|\.lock)?")  # NUMDNN_CACHE_DIR may hold other things too.
_TRIMS_PER_FILL = 16  # Listing the cache takes long, so a trim makes this part of it free.
_PATIENCE_SECONDS = 60  # For a lock. No kernel takes so long.

_bytes_until_trim = 0
_export: Path | None = None
_prepared: dict[str, bytes] = {}  # By key: compiled for a plan, which has yet to ask for it.
_served: set[str] = set()


class Recipe(NamedTuple):
    """What `machine_code` takes, in a form that lets `Planner.lacks` have it compiled by another process.

    So `build` must be a `functools.partial` of a module's function, with arguments that can be pickled.
    `finish` makes the code from its result, in any thread of this process.
    """

    name: str
    key: str
    build: Callable[[], Any]
    shipped: Sequence[Path] = ()
    finish: Callable[[Any], bytes] = bytes

    def code(self) -> bytes:
        """From the cache, or else compiled now."""
        return machine_code(self.name, self.key, lambda: self.finish(self.build()), self.shipped)


class Stored(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def cache_directory() -> Path:
    """NUMDNN_CACHE_DIR, or `numdnn` in the user's cache folder."""
    chosen = _config.variable_path("NUMDNN_CACHE_DIR", os.environ.get("NUMDNN_CACHE_DIR", ""), relative=True)
    return chosen or _config.user_folder("XDG_CACHE_HOME", "~/.cache")


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Keep other threads and processes from working on `path`. The system releases the lock of one that dies.

    Gives False if another has the lock, and `wait` is False. A lock only saves work, so one that cannot be made,
    or whose holder seems to be stopped, is done without.
    """
    import filelock  # Slow to import, and a warm start locks nothing.

    lock, free = filelock.FileLock(f"{path}.lock", _PATIENCE_SECONDS if wait else 0), True
    try:
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        free = wait or not isinstance(error, filelock.Timeout)
    try:
        yield free
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


def machine_code(name: str, key: str, build: Callable[[], bytes], shipped: Sequence[Path] = ()) -> bytes:
    """The code stored under `key`, or else the result of `build`, which is then stored.

    `key` must cover all that the code depends on: sources, target and options. `name` labels the
    file and the log. `shipped` folders are read before the user's cache and never written. A cache
    that cannot be read or written only costs time. While one thread or process builds it, the others wait.
    """
    recipe = Recipe(name, key, build, shipped)
    code = _prepared.pop(key, None) or _find(recipe)
    if code is None:
        code = _compile(recipe, build, wait=True)
    assert code is not None
    _served.add(key)
    return code


def lacks(recipe: Recipe) -> bool:
    """Whether it would have to be compiled. A backend keeps what it has once been given."""
    if recipe.key in _served or recipe.key in _prepared:
        return False
    file = _file_of(recipe)
    return not any(os.path.exists(f"{layer}/{file}") for layer in _layers(recipe))


def prepare(recipe: Recipe, call: Callable[[Callable[[], Any]], Any], wait: bool) -> bool:
    """Make the code by `call(recipe.build)`, and hold it for `machine_code`. False if this call has not done that."""
    if recipe.key in _prepared:
        return False
    code = _compile(recipe, lambda: recipe.finish(call(recipe.build)), wait)
    if code is not None:
        _prepared[recipe.key] = code
    return code is not None


def _file_of(recipe: Recipe) -> str:
    return f"{recipe.name}-{hashlib.sha256(recipe.key.encode()).hexdigest()[:32]}.bin"


def _layers(recipe: Recipe) -> Sequence[Path]:
    """The last is the one that is written."""
    return (*recipe.shipped, cache_directory() / "code") if _export is None else (_export,)


def _find(recipe: Recipe) -> bytes | None:
    file = _file_of(recipe)
    for layer in _layers(recipe):
        if (code := _read(layer / file, recipe.key, layer in recipe.shipped)) is not None:
            return code
    return None


def _compile(recipe: Recipe, build: Callable[[], bytes], wait: bool) -> bytes | None:
    path = _layers(recipe)[-1] / _file_of(recipe)
    with contextlib.suppress(OSError):
        make_private(path.parents[1])
    with locked(path, wait) as free:
        if (code := _find(recipe)) is not None or not free:
            return code
        if _export is None:
            announce(path.parents[1])
        with interrupt_deferred():
            code = timed(recipe.name, build)
            if edited(recipe.key):
                log(f"not keeping {recipe.name}: a source file has changed while this program ran")
            elif _export is not None:
                _write(path, _seal(recipe.key, code) + code, 0o644)
            else:
                _keep(path, _seal(recipe.key, code) + code)
    return code


def export_to(directory: Path | None) -> None:
    """Make `directory` this process's only cache: unbounded, readable by all, and an error if it is not writable."""
    global _export
    folder = directory and directory / "code"
    if folder is not None:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if not _is_trusted(folder.stat()):
            raise ArgumentError(f"code in {folder} would not be loaded, because another user can write to it")
    _export = folder
    _prepared.clear()
    _served.clear()


def stored(directory: Path) -> list[Stored]:
    """The files of a cache, with those that a killed process left unfinished. The longest unused is first."""
    files = []
    with contextlib.suppress(OSError), os.scandir(directory / "code") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another process may remove it at any moment.
                if _OWN_FILE.fullmatch(entry.name):
                    status = entry.stat()
                    files.append(Stored(max(status.st_atime, status.st_mtime), status.st_size, Path(entry.path)))
    return sorted(files)


def trim(limit: int) -> None:
    """Remove the longest unused files from the user's cache, until it has at most `limit` bytes."""
    files = stored(cache_directory())
    total = sum(file.nbytes for file in files)
    for file in files:
        if limit and total <= limit:
            break
        file.path.unlink(missing_ok=True)
        total -= file.nbytes


def make_private(directory: Path) -> None:
    """Create a user's cache, if it is not there, so that no other user can look into it."""
    for folder in (directory, directory / "code"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _keep(path: Path, contents: bytes) -> None:
    try:
        make_private(path.parents[1])
        if _is_trusted(path.parent.stat()):
            _write(path, contents, 0o600)
            _keep_bounded(len(contents))
        else:
            message = f"{path.parent} is not used, because another user can write to it; set NUMDNN_CACHE_DIR"
            warnings.warn(message, stacklevel=1)
    except OSError as error:
        if os.environ.get("NUMDNN_CACHE_DIR", os.devnull) not in ("", os.devnull):
            warnings.warn(f"NUMDNN_CACHE_DIR: kernels cannot be kept in {path.parent}: {error.strerror}", stacklevel=1)


def _keep_bounded(written: int) -> None:
    global _bytes_until_trim
    _bytes_until_trim -= written
    if _bytes_until_trim < 0:
        limit = _config.current().cache_limit
        _bytes_until_trim = limit // _TRIMS_PER_FILL
        trim(limit - _bytes_until_trim)


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user and root can have written it: the contents will be executed."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_like(status: os.stat_result, package: os.stat_result) -> bool:
    """Whether only those can have written it who can change the package's Python, as an installer leaves it."""
    writers = status.st_mode & ~package.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    owners = (status.st_uid, status.st_gid) == (package.st_uid, package.st_gid)
    return owners and not writers and not status.st_mode & stat.S_IWOTH


def _read(path: Path, key: str, is_shipped: bool) -> bytes | None:
    try:
        with path.open("rb") as file:
            doubtful = [status for status in (os.fstat(file.fileno()), path.parent.stat()) if not _is_trusted(status)]
            if not all(is_shipped and _is_like(status, path.parents[1].stat()) for status in doubtful):
                log(f"ignoring {path}: another user can write to it")
                return None
            seal, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if seal == _seal(key, code) else None


def _write(path: Path, contents: bytes, mode: int) -> None:
    import tempfile  # Slow to import, and a warm start writes nothing.

    handle, temporary = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with open(handle, "wb") as file:
            os.fchmod(handle, mode)
            file.write(contents)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
