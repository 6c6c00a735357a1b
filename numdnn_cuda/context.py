"""Context: a GPU's primary context, current for the length of a block."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

from .driver import Driver

RELAXED_CAPTURE = 2
LEGACY_STREAM = 1  # The default stream, by a name that is not 0.
PER_THREAD_STREAM = 2  # One name for a stream of each thread's own.
NO_TIMING = 2  # An event's flag.

_GREEN_CONTEXTS = 12040  # The first driver that has them.
_SM_RESOURCE, _RESOURCE_WORDS, _SM_COUNT = 1, 36, 24  # CUdevResource: its type, its size, and the place of smCount.
_CAPTURE_IMPLICIT = 906  # A status.


class Context(threading.local):
    """The thread gets its own context back afterwards, since that is how the frameworks know their device.

    To them a thread with no context is on the first GPU, so that one's context may stay. A green context is a
    part of the primary one with a default stream of its own, so it stays too, unless `whole` is set.
    """

    def __init__(self, driver: Driver, ordinal: int, whole: bool = False) -> None:
        self.driver, self._ordinal, self._whole = driver, ordinal, whole
        self._handle, self._current = driver.primary_context(ordinal), c_void_p()
        self._get = functools.partial(driver.library.cuCtxGetCurrent, byref(self._current))
        self._earlier: list[int | None] = []

    def is_current(self) -> bool:
        if self.driver.is_forked:
            self.driver.refuse_fork()
        self._get()
        return self._current.value == self._handle or (not self._whole and self.is_green())

    def is_green(self) -> bool:
        """Whether the thread is in one of this GPU's green contexts."""
        self._get()
        if self._current.value in (None, self._handle):
            return False
        device = self.driver.get("cuDeviceGet", c_int, self._ordinal)
        return self.driver.get("cuCtxGetDevice", c_int) == device and bool(self.green_of(0))

    def __enter__(self) -> None:
        earlier: int | None = self._handle
        if not self.is_current():
            earlier = self._current.value
            self.driver.call("cuCtxSetCurrent", c_void_p(self._handle))
        self._earlier.append(earlier)

    def __exit__(self, *error: object) -> None:
        earlier = self._earlier.pop()
        if earlier != self._handle and (earlier or self._ordinal):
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

    @contextlib.contextmanager
    def made(self, create: str, destroy: str, *arguments: Any) -> Iterator[c_void_p]:
        """A handle for the length of a block."""
        handle = c_void_p(self.driver.get(create, c_void_p, *arguments))
        try:
            yield handle
        finally:
            self.driver.call(destroy, handle)

    def destroy(self, function: str, handle: int) -> None:
        """For a finaliser, which may run during a capture."""
        with self.beside_capture():
            self.driver.call(function, c_void_p(handle))

    def order(self, first: int, then: int) -> None:
        with self, self.made("cuEventCreate", "cuEventDestroy_v2", NO_TIMING) as event:
            self.driver.call("cuEventRecord", event, c_void_p(first))
            self.driver.call("cuStreamWaitEvent", c_void_p(then), event, 0)

    def is_capturing(self, stream: int) -> bool:
        """The default stream is never captured. As LEGACY_STREAM, it counts while a capture forbids its use."""
        if not stream:
            return False
        capture = c_int()
        with self:
            status = self.driver.library.cuStreamIsCapturing(c_void_p(stream), byref(capture))
        if status != _CAPTURE_IMPLICIT:
            self.driver.check(status, "cuStreamIsCapturing")
        return bool(status or capture.value)

    def share_of(self, stream: int) -> int:
        """The multiprocessors of a stream's green context, or 0 if it is in none. The context must be current."""
        if not (green := self.green_of(stream)):
            return 0
        resource = (c_uint * _RESOURCE_WORDS)()
        self.driver.call("cuGreenCtxGetDevResource", c_void_p(green), resource, _SM_RESOURCE)
        return int(resource[_SM_COUNT])

    def green_of(self, stream: int) -> int:
        green = c_void_p()
        if self.driver.version >= _GREEN_CONTEXTS:
            self.driver.call("cuStreamGetGreenCtx", c_void_p(stream), byref(green))
        return green.value or 0
