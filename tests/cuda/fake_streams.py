"""The fake driver's streams, events and graph captures, with the rules that cuda.h gives them."""

import ctypes
import itertools
import threading
from ctypes import c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

INVALID_VALUE, NOT_READY, UNSUPPORTED, INVALIDATED, UNJOINED = 1, 600, 900, 901, 904
ISOLATION, IMPLICIT, CAPTURED_EVENT = 905, 906, 907
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
LEGACY, PER_THREAD = 1, 2


class Refused(Exception):
    pass


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def takes(*kinds, in_context=True):
    def declare(function):
        function.kinds, function.in_context = kinds, in_context
        return function

    return declare


@dataclass
class Capture:
    mode: int
    thread: threading.Thread
    error: int = 0


@dataclass
class Stream:
    blocking: bool
    green: int = 0
    is_legacy: bool = False
    identity: int = field(default_factory=itertools.count(1).__next__)
    after: frozenset = frozenset()  # The numbers of the launches that its next work follows.
    capture: Capture | None = None


class Streams:
    """A launch is finished unless its number is in `running`, where those made while `busy` go."""

    def __init__(self):
        self.busy, self.running, self.legacy_uses = False, set(), 0
        self._streams, self._events, self._modes, self._event_handles = {}, {}, {}, itertools.count(1 << 41)

    def new_stream(self, blocking=False, green=0):
        """Handles are reused as soon as they are free."""
        handle = next(number for number in itertools.count(1 << 42) if number not in self._streams)
        self._streams[handle] = Stream(blocking, green)
        return handle

    def _stream(self, handle):
        context, green = self.thread_context, self.thread_green
        if handle > PER_THREAD:
            return self._streams.setdefault(handle, Stream(False))
        if handle == PER_THREAD:
            return self._streams.setdefault((context, threading.current_thread()), Stream(True, green))
        return self._streams.setdefault((context, LEGACY), Stream(False, green, is_legacy=not green))

    def _captures(self, blocking=False):
        return [s.capture for s in self._streams.values() if s.capture and (s.blocking or not blocking)]

    @staticmethod
    def _spoil(captures, status):
        for capture in captures:
            capture.error = status
        require(not captures, status)

    def _unsafe(self):
        """A call that the modes of the thread and of the captures may forbid."""
        thread = threading.current_thread()
        mode = self._modes.get(thread, GLOBAL)
        own = [c for c in self._captures() if c.thread is thread and RELAXED not in (mode, c.mode)]
        self._spoil(own + [c for c in self._captures() if c.mode == mode == GLOBAL], UNSUPPORTED)

    def _queue(self, handle):
        """The stream, once it has waited for what it does without being told."""
        stream, streams = self._stream(handle), list(self._streams.values())
        if stream.is_legacy:
            self.legacy_uses += 1
            self._spoil(self._captures(blocking=True), IMPLICIT)
        for other in streams:
            if (stream.is_legacy and other.blocking) or (stream.blocking and other.is_legacy):
                stream.after |= other.after
        return stream

    def _launched(self, handle, number):
        if not (stream := self._queue(handle)).capture:
            stream.after |= {number}
            self.running |= {number} if self.busy else set()

    @takes(c_void_p, in_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread, wanted = threading.current_thread(), c_int.from_address(mode).value
        put(mode, self._modes.get(thread, GLOBAL), c_int)
        self._modes[thread] = wanted

    @takes(c_void_p, c_uint)
    def cuStreamCreate(self, result, flags):
        put(result, self.new_stream(not flags, self.thread_green))

    @takes(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        del self._streams[stream]

    @takes(c_void_p, c_void_p)
    def cuStreamGetId(self, stream, result):
        put(result, self._stream(stream).identity)

    @takes(c_void_p, c_void_p)
    def cuStreamGetGreenCtx(self, stream, result):
        require(self.version >= 12040)
        put(result, self._stream(stream).green)

    @takes(c_void_p)
    def cuStreamSynchronize(self, handle):
        self._unsafe()
        stream = self._queue(handle)
        self._spoil([stream.capture] if stream.capture else [], UNSUPPORTED)
        self.running -= stream.after

    @takes()
    def cuCtxSynchronize(self):
        self._spoil(self._captures(), UNSUPPORTED)
        self.running.clear()

    @takes(c_void_p, c_int)
    def cuStreamBeginCapture_v2(self, stream, mode):
        require(stream > LEGACY, UNSUPPORTED)
        self._stream(stream).capture = Capture(mode, threading.current_thread())

    @takes(c_void_p, c_void_p)
    def cuStreamEndCapture(self, handle, result):
        stream = self._stream(handle)
        capture, stream.capture = stream.capture, None
        require(not capture.error, INVALIDATED)

    @takes(c_void_p, c_void_p)
    def cuStreamIsCapturing(self, handle, result):
        stream = self._stream(handle)
        require(not (stream.is_legacy and self._captures(blocking=True)), IMPLICIT)
        put(result, bool(stream.capture), c_int)

    @takes(c_void_p, c_uint)
    def cuEventCreate(self, result, flags):
        put(result, handle := next(self._event_handles))
        self._events[handle] = frozenset(), None

    @takes(c_void_p)
    def cuEventDestroy_v2(self, event):
        del self._events[event]

    @takes(c_void_p, c_void_p)
    def cuEventRecord(self, event, handle):
        stream = self._queue(handle)
        self._events[event] = stream.after, stream.capture

    @takes(c_void_p)
    def cuEventQuery(self, event):
        self._unsafe()
        after, capture = self._events[event]
        self._spoil([capture] if capture else [], CAPTURED_EVENT)
        require(not after & self.running, NOT_READY)

    @takes(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, handle, event, flags):
        stream, (after, capture) = self._queue(handle), self._events[event]
        if capture is not stream.capture:
            self._spoil([stream.capture or capture], ISOLATION if stream.capture else UNJOINED)
        stream.after |= after

    def capture(self, stream, mode):
        """Begin one, and return a function that ends it and says whether it is whole."""
        assert not self.cuStreamBeginCapture_v2(stream, mode)
        return lambda: not self.cuStreamEndCapture(stream, ctypes.byref(c_void_p()))
