"""A real GPU: its primary context, memory, streams and loaded kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from numdnn import DeviceError
from numdnn.backend import Step

from .arguments import Signature
from .assembler import assemble
from .context import RELAXED_CAPTURE, Context
from .driver import Driver
from .gpu import Gpu
from .kernel import Kernel
from .launch import Launch, Program
from .target import OLDEST, Target

_MULTIPROCESSORS, _MAJOR, _MINOR, _HAS_POOLS = 16, 75, 76, 115  # Device attributes.
_MAX_DYNAMIC_SHARED = 8  # A function attribute.
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # Pointer attributes.
_DEVICE_MEMORY = 2
_RELEASE_THRESHOLD = 4  # A pool attribute.
_POOL_KEEPS = 1 << 30  # Bytes that stay in the pool across a synchronisation.
_NOT_READY = 600  # A status.
_FOREIGN_CODE = (200, 209)  # Statuses: an invalid image, and no binary for the GPU.
_NO_TIMING, _NON_BLOCKING = 2, 1


class _PoolProperties(ctypes.Structure):
    _fields_ = (("type", c_int), ("handles", c_int), ("place", c_int), ("ordinal", c_int), ("rest", ctypes.c_char * 72))


class _Allocation:
    def __init__(self, address: int, release: Callable[[int], None]) -> None:
        self.address, self._release = address, release

    def __del__(self) -> None:
        # After a fork, a failed kernel or at exit there is nothing left to release it from.
        with contextlib.suppress(Exception):
            self._release(self.address)


def find_devices(driver: Driver) -> list[CudaDevice]:
    """The GPUs that the kernels can run on. Each keeps the driver's number for it."""
    ordinals = range(driver.get("cuDeviceGetCount", c_int))
    capabilities = [_capability(driver, driver.get("cuDeviceGet", c_int, ordinal)) for ordinal in ordinals]
    if capabilities and max(capabilities) < OLDEST:
        raise DeviceError(f"the newest GPU here is sm_{max(capabilities)}, and numdnn needs sm_{OLDEST} or later")
    return [CudaDevice(driver, ordinal, len(ordinals) > 1) for ordinal in ordinals if capabilities[ordinal] >= OLDEST]


def _capability(driver: Driver, handle: int) -> int:
    major, minor = (driver.get("cuDeviceGetAttribute", c_int, which, handle) for which in (_MAJOR, _MINOR))
    return 10 * major + minor


class CudaDevice(Gpu):
    def __init__(self, driver: Driver, ordinal: int, has_peers: bool) -> None:
        self._driver, self._ordinal, self._has_peers = driver, ordinal, has_peers
        self._handle = driver.get("cuDeviceGet", c_int, ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._handle)
        self.name, self.model = f"cuda:{ordinal}", name.value.decode()
        self.multiprocessors = self._attribute(_MULTIPROCESSORS)
        self.driver_version = driver.version
        self.target = Target.of(_capability(driver, self._handle))
        self._functions: dict[tuple[Kernel, Signature], int] = {}

    @property
    def identity(self) -> str:
        """A slice of a card has fewer multiprocessors, and a ceiling takes kernels away."""
        return f"{self.model}, {self.multiprocessors} SMs, {self.target.virtual}"

    def _attribute(self, which: int) -> int:
        return self._driver.get("cuDeviceGetAttribute", c_int, which, self._handle)

    @functools.cached_property
    def _context(self) -> Context:
        """The primary context, which the frameworks use too. Listing a device does not create it."""
        return Context(self._driver, self._driver.primary_context(self._ordinal), is_first=self._ordinal == 0)

    def bind(self, kernel: Kernel, signature: Signature, blocks: int, arguments: list[Any]) -> Launch:
        if (kernel, signature) not in self._functions:
            with self._context.beside_capture():
                module = self._load(kernel, signature)
                function = self._driver.get("cuModuleGetFunction", c_void_p, module, kernel.symbol.encode())
                self._driver.call("cuFuncSetAttribute", c_void_p(function), _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
            self._functions[kernel, signature] = function
        function = self._functions[kernel, signature]
        return Launch(self._context, function, kernel, blocks, arguments, self.target.overlaps_launches)

    def _load(self, kernel: Kernel, signature: Signature) -> c_void_p:
        """A cached cubin may come from a later CUDA than this driver's, which then gets one of its own."""
        cubin = functools.partial(kernel.cubin, signature, self.target, functools.partial(assemble, self._driver))
        module, load = c_void_p(), self._driver.library.cuModuleLoadData
        status = load(byref(module), cubin())
        if status in _FOREIGN_CODE:
            status = load(byref(module), cubin(driver_version=self._driver.version))
        self._driver.check(status, "cuModuleLoadData")
        return module

    def run(self, steps: Sequence[Step], addresses: Sequence[int], stream: int) -> None:
        with self._context:
            super().run(steps, addresses, stream)

    def prepare(self, steps: Sequence[Step]) -> Callable[[Sequence[int], int], None]:
        ours = [(launch, places) for launch, places in steps if isinstance(launch, Launch)]
        return Program(self._context, ours).run if len(ours) == len(steps) else super().prepare(steps)

    @functools.cached_property
    def _pool(self) -> c_void_p | None:
        """A pool of our own, so that the settings of the device's default one stay the caller's."""
        if not self._attribute(_HAS_POOLS):
            return None
        pinned, on_device = 1, 1
        properties = _PoolProperties(pinned, 0, on_device, self._ordinal)
        pool = c_void_p(self._driver.get("cuMemPoolCreate", c_void_p, byref(properties)))
        self._driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(ctypes.c_uint64(_POOL_KEEPS)))
        return pool

    def allocate(self, nbytes: int, stream: int | None) -> _Allocation:
        with self._context.beside_capture():
            if stream is None or self._pool is None:
                return _Allocation(self._driver.get("cuMemAlloc_v2", c_void_p, c_size_t(nbytes)), self._free_when_idle)
            address = self._driver.get(
                "cuMemAllocFromPoolAsync", c_void_p, c_size_t(nbytes), self._pool, c_void_p(stream)
            )
        return _Allocation(address, functools.partial(self._free_in_order, stream))

    def _free_when_idle(self, address: int) -> None:
        with self._context.beside_capture():
            self._driver.call("cuMemFree_v2", c_void_p(address))  # It waits for the device.

    def _free_in_order(self, stream: int, address: int) -> None:
        with self._context.beside_capture():
            self._driver.call("cuMemFreeAsync", c_void_p(address), c_void_p(stream))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Pooled memory is mapped on its own GPU alone, so a copy between two must name their contexts."""
        rest = c_size_t(nbytes), c_void_p(stream)
        with self._context:
            to, from_ = map(self._context_holding, (target, source)) if self._has_peers else (0, 0)
            if to and from_ and to != from_:
                self._driver.call("cuMemcpyPeerAsync", *map(c_void_p, (target, to, source, from_)), *rest)
            else:
                self._driver.call("cuMemcpyAsync", c_void_p(target), c_void_p(source), *rest)
        self.synchronize(stream)

    def _context_holding(self, address: int) -> int:
        """That of the GPU whose memory it is, or 0 for the host's, which the driver may know nothing of."""
        kind = c_int()
        unknown = self._driver.library.cuPointerGetAttribute(byref(kind), _MEMORY_TYPE, c_void_p(address))
        on_device = not unknown and kind.value == _DEVICE_MEMORY
        return self._driver.primary_context(self._ordinal_holding(address)) if on_device else 0

    def synchronize(self, stream: int | None = None) -> None:
        with self._context:
            if stream is None:
                self._driver.call("cuCtxSynchronize")
            else:
                self._driver.call("cuStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        with self._context, self._handle_of("cuEventCreate", "cuEventDestroy_v2", _NO_TIMING) as event:
            self._driver.call("cuEventRecord", event, c_void_p(first))
            self._driver.call("cuStreamWaitEvent", c_void_p(then), event, 0)

    def mark(self, stream: int) -> Callable[[], bool]:
        with self._context.beside_capture():
            if self._has_finished("cuStreamQuery", stream):
                return lambda: True
            event = _Allocation(self._driver.get("cuEventCreate", c_void_p, _NO_TIMING), self._destroy_event)
            self._driver.call("cuEventRecord", c_void_p(event.address), c_void_p(stream))

        def passed() -> bool:
            with self._context.beside_capture():
                return self._has_finished("cuEventQuery", event.address)

        return passed

    def _has_finished(self, query: str, handle: int) -> bool:
        status = getattr(self._driver.library, query)(c_void_p(handle))
        if status != _NOT_READY:
            self._driver.check(status, query)
        return not status

    def _destroy_event(self, event: int) -> None:
        with self._context:
            self._driver.call("cuEventDestroy_v2", c_void_p(event))

    def stream_identity(self, stream: int) -> int:
        identity = ctypes.c_uint64()
        with self._context:
            self._driver.call("cuStreamGetId", c_void_p(stream), byref(identity))
        return identity.value

    def owner_of(self, address: int) -> str:
        return f"cuda:{self._ordinal_holding(address)}"

    def _ordinal_holding(self, address: int) -> int:
        return self._driver.get("cuPointerGetAttribute", c_int, _DEVICE_ORDINAL, c_void_p(address))

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if stream:  # The default stream cannot be captured.
            with self._context:
                self._driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def measure(self, work: Callable[[int], None], repeats: int) -> list[float]:
        """By events around replays of a graph, so that the host's time to launch is left out."""
        call, times = self._driver.call, []
        self.synchronize(0)
        with self._context, contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._handle_of("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING))
            start, end = (stack.enter_context(self._handle_of("cuEventCreate", "cuEventDestroy_v2", 0)) for _ in "se")
            graph = c_void_p()
            call("cuStreamBeginCapture_v2", stream, RELAXED_CAPTURE)
            try:
                work(stream.value or 0)
            finally:
                call("cuStreamEndCapture", stream, byref(graph))
            stack.callback(call, "cuGraphDestroy", graph)
            flags = ctypes.c_uint64(0)
            ready = stack.enter_context(
                self._handle_of("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, flags)
            )
            for _ in range(repeats):
                call("cuGraphLaunch", ready, stream)  # It keeps the GPU busy while the rest is queued.
                call("cuEventRecord", start, stream)
                call("cuGraphLaunch", ready, stream)
                call("cuEventRecord", end, stream)
                call("cuEventSynchronize", end)
                times.append(self._driver.get("cuEventElapsedTime", ctypes.c_float, start, end) / 1000)
        return times

    @contextlib.contextmanager
    def _handle_of(self, create: str, destroy: str, *arguments: Any) -> Iterator[c_void_p]:
        handle = c_void_p(self._driver.get(create, c_void_p, *arguments))
        try:
            yield handle
        finally:
            self._driver.call(destroy, handle)
