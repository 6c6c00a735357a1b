"""Pool: a GPU's memory, and the events that say when it is free.

A finaliser runs at any moment, on any thread. Were it to use the default stream while a blocking stream is captured,
the capture would fail. So it uses a blocking stream of the pool's own, whose work follows the default stream's.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

from .context import LEGACY_STREAM, NO_TIMING, Context

_RELEASE_THRESHOLD = 4  # A pool attribute.
_POOL_KEEPS = 1 << 30  # Bytes that stay in the pool across a synchronisation.
_DROPPED_WAIT = 1 << 28  # Bytes that may wait for the next allocation, which frees them without a change of stream.
_NOT_READY = 600  # A status.
_BLOCKING = 0  # A stream's flags.


class _PoolProperties(ctypes.Structure):
    _fields_ = (("type", c_int), ("handles", c_int), ("place", c_int), ("ordinal", c_int), ("rest", ctypes.c_char * 72))


class Allocation:
    _quietly = contextlib.suppress(Exception)  # Kept here, since at exit the module's names may be gone.

    def __init__(self, address: int, release: Callable[[int], None]) -> None:
        self.address, self._release = address, release

    def __del__(self) -> None:
        # After a fork, a failed kernel or at exit there is nothing left to release it from.
        with self._quietly:
            self._release(self.address)


class Pool:
    """It takes no lock, since a finaliser may interrupt the thread that holds it."""

    def __init__(self, context: Context, primary: Context, ordinal: int, is_ordered: bool) -> None:
        self._context, self._primary, self._driver = context, primary, context.driver
        with primary.beside_capture():
            self._follower: int = self._driver.get("cuStreamCreate", c_void_p, _BLOCKING)
            self._pool = self._create(ordinal) if is_ordered else None
        self._follower_was_used = False
        self._dropped: deque[int] = deque()  # Of the default stream's memory.
        self._dropped_bytes = 0
        self._unordered: deque[int] = deque()  # Dropped memory that any stream may be using.

    def _create(self, ordinal: int) -> c_void_p:
        """A pool of our own, so that the settings of the device's default one stay the caller's."""
        pinned, on_device = 1, 1
        properties = _PoolProperties(pinned, 0, on_device, ordinal)
        pool = c_void_p(self._driver.get("cuMemPoolCreate", c_void_p, byref(properties)))
        self._driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(ctypes.c_uint64(_POOL_KEEPS)))
        return pool

    def allocate(self, nbytes: int, stream: int | None) -> Allocation:
        if self._unordered:
            self._free_unordered()
        if stream is None or self._pool is None:
            with self._primary.beside_capture():
                return Allocation(self._driver.get("cuMemAlloc_v2", c_void_p, c_size_t(nbytes)), self._drop_unordered)
        is_default = stream <= LEGACY_STREAM
        with self._context.beside_capture():
            if is_default:
                if self._follower_was_used:  # The driver reuses another stream's memory only after an event.
                    self._follower_was_used = False
                    self._context.order(self._follower, 0)
                self._free_dropped(0)
            address = self._driver.get(
                "cuMemAllocFromPoolAsync", c_void_p, c_size_t(nbytes), self._pool, c_void_p(stream)
            )
        release = functools.partial(self._drop, nbytes) if is_default else functools.partial(self._free, stream)
        return Allocation(address, release)

    def flush(self) -> None:
        """Free whatever has been dropped."""
        with self._following():
            self._free_dropped(self._follower)
        self._free_unordered()

    def _drop(self, nbytes: int, address: int) -> None:
        self._dropped.append(address)
        self._dropped_bytes += nbytes
        if self._dropped_bytes > _DROPPED_WAIT:
            self.flush()

    def _free_dropped(self, stream: int) -> None:
        self._dropped_bytes = 0
        for address in _drained(self._dropped):
            self._driver.call("cuMemFreeAsync", c_void_p(address), c_void_p(stream))

    def _free(self, stream: int, address: int) -> None:
        with self._context.beside_capture():
            self._driver.call("cuMemFreeAsync", c_void_p(address), c_void_p(stream))

    def _drop_unordered(self, address: int) -> None:
        self._unordered.append(address)
        self._free_unordered()

    def _free_unordered(self) -> None:
        if self._unordered and not self._primary.is_capturing(LEGACY_STREAM):
            with self._primary.beside_capture():
                for address in _drained(self._unordered):
                    self._driver.call("cuMemFree_v2", c_void_p(address))  # It waits for the device.

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        """For work on the follower. Only the primary context's default stream is waited for without asking."""
        with self._context.beside_capture():
            if self._context.is_green() and not self._context.is_capturing(LEGACY_STREAM):
                self._context.order(0, self._follower)
            with self._primary:
                yield
        self._follower_was_used = True

    def retire(self, stream: int) -> bool:
        if stream <= LEGACY_STREAM:
            return True
        context = self._context
        with context.beside_capture(), context.made("cuEventCreate", "cuEventDestroy_v2", NO_TIMING) as event:
            if context.is_capturing(stream):
                return False
            self._driver.call("cuEventRecord", event, c_void_p(stream))
            if context.is_capturing(stream):  # Another thread has just begun, and a wait would join its capture.
                return False
            self._driver.call("cuStreamWaitEvent", c_void_p(self._follower), event, 0)
        self._follower_was_used = True
        return True

    def mark(self, stream: int) -> Callable[[], bool]:
        with self._following():
            destroy = functools.partial(self._primary.destroy, "cuEventDestroy_v2")
            event = Allocation(self._driver.get("cuEventCreate", c_void_p, NO_TIMING), destroy)
            place = stream if stream > LEGACY_STREAM else self._follower
            self._driver.call("cuEventRecord", c_void_p(event.address), c_void_p(place))

        def passed() -> bool:
            with self._primary.beside_capture():
                status = self._driver.library.cuEventQuery(c_void_p(event.address))
            if status != _NOT_READY:
                self._driver.check(status, "cuEventQuery")
            return not status

        return passed


def _drained(queue: deque[int]) -> Iterator[int]:
    with contextlib.suppress(IndexError):  # Another thread took the last.
        while queue:
            yield queue.popleft()
