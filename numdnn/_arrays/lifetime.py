"""Owners that keep device memory from being reused while a queued kernel still needs it.

An Array's work is on the default stream, or is waited for by it. Other libraries reuse memory in
the order of their own streams, so memory that crosses over needs one of these. A finaliser may
run at any moment, so nothing here takes a lock, and a release that would spoil a graph's capture is put off.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from ..backend import Device
from .dlpack import DEFAULT_STREAM, PER_THREAD_STREAM

_IDLE_ANSWER = 50e-6  # Seconds in which an idle GPU passes a mark.

_waiting: deque[tuple[Callable[[], bool], object]] = deque()
_put_off: deque[_OnStream] = deque()
# What each _OnStream holds, by its id. In a cycle of garbage, an owner that it held itself could be finalised first.
_held: dict[int, list[object]] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # A thread's number is reused.


_thread = _Thread()


def collect() -> None:
    """Make the releases that had to wait. It may use the default stream, so it is not for finalisers."""
    if _put_off:
        with contextlib.suppress(IndexError):  # Another thread took the rest.
            for _ in range(len(_put_off)):
                _put_off.popleft().release(may_use_default=True)
    if _waiting:
        _let_go()


def _let_go() -> None:
    """Of the owners whose kernels have finished."""
    with contextlib.suppress(IndexError):  # There are no more.
        while True:
            entry = _waiting.popleft()
            if not entry[0]():
                _waiting.appendleft(entry)
                return


class _Finalised:
    # After a fork, a failed kernel or at exit, nothing is running. At exit the module's names may be gone too.
    _quietly = contextlib.suppress(Exception)


class Lease(_Finalised):
    """Another library's memory under an Array. It goes back once the default stream is past its last use."""

    def __init__(self, owner: object, device: Device, stream: int = 0) -> None:
        self.owner, self.device = owner, device
        self.stream = stream  # The one that the producer named, if any.

    def __del__(self) -> None:
        with self._quietly:
            _waiting.append((self.device.mark(0), self.owner))
            _let_go()
            end = time.perf_counter() + _IDLE_ANSWER
            while len(_waiting) == 1 and time.perf_counter() < end:
                _let_go()


class _OnStream(_Finalised):
    """Memory in use on another library's stream, which `stream_owner` keeps in existence until the release."""

    def __init__(self, owner: object, device: Device, stream: int, stream_owner: object) -> None:
        self.device, self.stream, _held[id(self)] = device, stream, [stream_owner, owner]
        self._thread = _thread.token if stream == PER_THREAD_STREAM else None

    def _is_settled(self) -> bool:
        """Whether the owner can go now, after whatever that takes."""
        raise NotImplementedError

    def _is_in_reach(self, may_use_default: bool) -> bool:
        """Another thread's own stream has no name here, but the default stream waits for it."""
        if self._thread is None or self._thread is _thread.token:
            return True
        if not may_use_default or self.device.is_capturing(DEFAULT_STREAM):
            return False
        self.device.order(0, PER_THREAD_STREAM)
        return True

    def release(self, may_use_default: bool = False) -> None:
        with self._quietly:
            held = _held.pop(id(self))
            if self._is_in_reach(may_use_default) and self._is_settled():
                held.pop()  # The memory, before its stream.
            else:
                _held[id(self)] = held
                _put_off.append(self)

    def __del__(self) -> None:
        self.release()


class Loan(_OnStream):
    """An Array's memory under another library's array. Its release comes after the work on `stream`."""

    def _is_settled(self) -> bool:
        return self.device.retire(self.stream)


class StreamMemory(_OnStream):
    """Pooled memory, which is allocated and freed in the order of `stream`."""

    def __init__(self, nbytes: int, device: Device, stream: int, stream_owner: object = None) -> None:
        if _put_off:
            collect()
        self._is_graphs = device.is_capturing(stream)  # A graph may free only what a graph has allocated.
        memory = device.allocate(max(nbytes, 1), stream)
        super().__init__(memory, device, stream, stream_owner)
        self.address = memory.address

    def _is_settled(self) -> bool:
        return self._is_graphs or not self.device.is_capturing(self.stream)
