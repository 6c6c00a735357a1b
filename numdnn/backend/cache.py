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
from typing import NamedTuple

from .. import _config
from .._errors import ArgumentError
from .._log import log
from ._compiling import announce, interrupt_deferred, timed
from ._sources import edited

_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r".+-[0-9a-f]{32}\.bin(\.\w+\.part)?")  # NUMDNN_CACHE_DIR may hold other things too.
_TRIMS_PER_FILL = 16  # Listing the cache takes long, so a trim makes this part of it free.
_PATIENCE_SECONDS = 60  # For a lock. No kernel takes so long.

_bytes_until_trim = 0
_export: Path | None = None


class Stored(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def cache_directory() -> Path:
    """NUMDNN_CACHE_DIR, or `numdnn` in the user's cache folder."""
    chosen = _config.variable_path("NUMDNN_CACHE_DIR", os.environ.get("NUMDNN_CACHE_DIR", ""), relative=True)
    return chosen or _config.user_folder("XDG_CACHE_HOME", "~/.cache")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes from working on `path`. The system releases the lock of one that dies.

    A lock only saves work, so one that cannot be made, or whose holder seems to be stopped, is done without.
    """
    import filelock  # Slow to import, and a warm start locks nothing.

    lock = filelock.FileLock(f"{os.path.realpath(path)}.lock", _PATIENCE_SECONDS)
    with contextlib.suppress(OSError, NotImplementedError):
        lock.acquire()
    try:
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


def machine_code(name: str, key: str, build: Callable[[], bytes], shipped: Sequence[Path] = ()) -> bytes:
    """The code stored under `key`, or else the result of `build`, which is then stored.

    `key` must cover all that the code depends on: sources, target and options. `name` labels the
    file and the log. `shipped` folders are read before the user's cache and never written. A cache
    that cannot be read or written only costs time.
    """
    file = f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    folder = cache_directory() / "code"
    for layer in (*shipped, folder) if _export is None else (_export,):
        if (code := _read(layer / file, key)) is not None:
            return code
    if _export is None:
        announce(folder.parent)
    with interrupt_deferred():
        code = timed(name, build)
        if edited():
            log(f"not keeping {name}: a source file has changed while this program ran")
        elif _export is not None:
            _write(_export / file, _seal(key, code) + code, 0o644)
        else:
            _keep(folder / file, _seal(key, code) + code)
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


def _read(path: Path, key: str) -> bytes | None:
    try:
        with path.open("rb") as file:
            if not (_is_trusted(os.fstat(file.fileno())) and _is_trusted(path.parent.stat())):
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
