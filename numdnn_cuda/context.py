"""Context: a GPU's primary context, current for the length of a block."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

from .driver import Driver

RELAXED_CAPTURE = 2


class Context(threading.local):
    """The thread gets its own context back afterwards, since that is how the frameworks know their device.

    To them a thread with no context is on the first GPU, so that one's context may stay.
    """

    def __init__(self, driver: Driver, handle: int, is_first: bool) -> None:
        self._handle, self.driver, self._is_first, self._current = handle, driver, is_first, c_void_p()
        self._get = functools.partial(driver.library.cuCtxGetCurrent, byref(self._current))
        self._earlier: list[int | None] = []

    def is_current(self) -> bool:
        if self.driver.is_forked:
            self.driver.refuse_fork()
        self._get()
        return self._current.value == self._handle

    def __enter__(self) -> None:
        if not self.is_current():
            self.driver.call("cuCtxSetCurrent", c_void_p(self._handle))
        self._earlier.append(self._current.value)

    def __exit__(self, *error: object) -> None:
        earlier = self._earlier.pop()
        if earlier != self._handle and (earlier or not self._is_first):
            self.driver.call("cuCtxSetCurrent", c_void_p(earlier))

    @contextlib.contextmanager
    def beside_capture(self) -> Iterator[None]:
        """For calls that are no part of any stream, and that a graph capture in progress would forbid."""
        mode = c_int(RELAXED_CAPTURE)
        with self:
            self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
