"""What surrounds a compilation: a notice on the terminal, a line in the log, and a Ctrl-C held back."""

from __future__ import annotations

import contextlib
import functools
import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._log import log

_NOTICE_AFTER_SECONDS = 1.0
_OBJECTS_BETWEEN_COLLECTIONS = 100_003  # An odd number, which no program has set itself.

_seconds_compiling = 0.0


def has_compiled() -> bool:
    return _seconds_compiling > 0


def announce(directory: Path) -> None:
    """Say why the program is slow, once it has been."""
    if _seconds_compiling >= _NOTICE_AFTER_SECONDS:
        _notify(directory)


@functools.cache
def _notify(directory: Path) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"numdnn: compiling kernels for first use; they will be kept in {directory}", file=sys.stderr)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold one Ctrl-C back until the block ends. A compiler that is stopped while it is imported stays broken."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(*details: Any) -> None:
        signal.signal(signal.SIGINT, handler)  # A second one is not held.
        held.append(details)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for details in held:
            handler(*details)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A compiler makes many objects that stay alive, and each collection would go through them again."""
    usual = gc.get_threshold()
    raised = 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS  # If not, another thread will put it back.
    if raised:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *usual[1:])
    try:
        yield
    finally:
        if raised and gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(*usual)


def timed(name: str, build: Callable[[], bytes]) -> bytes:
    global _seconds_compiling
    start = time.perf_counter()
    with _collecting_seldom():
        code = build()
    seconds = time.perf_counter() - start
    _seconds_compiling += seconds
    log(f"compiled {name} in {seconds:.2f} s")
    return code
