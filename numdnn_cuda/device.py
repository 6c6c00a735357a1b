"""A real GPU: its contexts, streams and loaded kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from numdnn import DeviceError
from numdnn.backend import Recipe, Step

from .arguments import Signature
from .assembler import assemble, assemble_in_driver
from .context import RELAXED_CAPTURE, Context
from .driver import Driver
from .gpu import Fit, Gpu
from .kernel import Kernel
from .launch import Launch, Program
from .pool import Allocation, Pool
from .replay import SHORTEST, Replay
from .target import OLDEST, Target

_MULTIPROCESSORS, _MAJOR, _MINOR, _COOPERATES, _HAS_POOLS = 16, 75, 76, 95, 115  # Device attributes.
_MAX_DYNAMIC_SHARED = 8  # A function attribute.
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # Pointer attributes.
_DEVICE_MEMORY = 2
_FOREIGN_CODE = (200, 209, 222)  # Statuses: an invalid image, no binary for the GPU, and too new a toolchain.
_NON_BLOCKING = 1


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
        """Where the caller's streams are. The frameworks use it too. Listing a device does not create it."""
        return Context(self._driver, self._ordinal)

    @functools.cached_property
    def _primary(self) -> Context:
        """For what must outlast any green context."""
        return Context(self._driver, self._ordinal, whole=True)

    @functools.cached_property
    def _room(self) -> int:
        """The multiprocessors that a cooperative launch can have, which MPS may limit. 0 if there is no such launch."""
        if not self._attribute(_COOPERATES):
            return 0
        affinity = (ctypes.c_uint * 2)()  # A type, of which 0 is a count of multiprocessors, and its value.
        with self._primary.beside_capture():
            unlimited = self._driver.library.cuCtxGetExecAffinity(affinity, 0) or not affinity[1]
        return self.multiprocessors if unlimited else min(self.multiprocessors, affinity[1])

    def bind_resident(self, fit: Fit) -> Launch:
        launch = self.bind(*fit(self._room))
        launch.refit = (lambda room: self.bind(*fit(room))) if self._room else None
        return launch

    def bind(self, kernel: Kernel, signature: Signature, blocks: int, arguments: list[Any]) -> Launch:
        if (kernel, signature) not in self._functions:
            with self._primary.beside_capture():
                module = self._load(kernel, signature)
                function = self._driver.get("cuModuleGetFunction", c_void_p, module, kernel.symbol.encode())
                self._driver.call("cuFuncSetAttribute", c_void_p(function), _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
            self._functions[kernel, signature] = function
        function = self._functions[kernel, signature]
        return Launch(self._context, function, kernel, blocks, arguments, self.target.overlaps_launches)

    def recipes(self, kernel: Kernel, signature: Signature) -> list[Recipe]:
        return [] if (kernel, signature) in self._functions else [kernel.recipe(signature, self.target, self._assemble)]

    def _assemble(self, ptx: str, target: Target) -> bytes:
        with self._primary.beside_capture():  # Any thread may call.
            return assemble(self._driver, ptx, target)

    def _load(self, kernel: Kernel, signature: Signature) -> c_void_p:
        """A cubin may come from a later CUDA than this driver's, which then assembles one of its own."""
        module, load, driver = c_void_p(), self._driver.library.cuModuleLoadData, self._driver
        status = load(byref(module), kernel.recipe(signature, self.target, self._assemble).code())
        if status in _FOREIGN_CODE:
            own = kernel.recipe(signature, self.target, lambda ptx, _: assemble_in_driver(driver, ptx), driver.version)
            status = load(byref(module), own.code())
        self._driver.check(status, "cuModuleLoadData")
        return module

    def run(self, steps: Sequence[Step], addresses: Sequence[int], stream: int) -> None:
        with self._context:
            super().run(steps, addresses, stream)

    def prepare(self, steps: Sequence[Step]) -> Callable[[Sequence[int], int], None]:
        """A plug-in's launch in Python splits the steps into parts."""
        groups = itertools.groupby(steps, lambda step: isinstance(step.launch, Launch))
        parts = [self._prepare_part(list(group)) for _, group in groups]

        def run(addresses: Sequence[int], stream: int) -> None:
            for part in parts:
                part(addresses, stream)

        return parts[0] if len(parts) == 1 else run

    def _prepare_part(self, steps: Sequence[Step]) -> Callable[[Sequence[int], int], None]:
        ours = [(launch, places) for launch, places in steps if isinstance(launch, Launch)]
        if not ours:
            return super().prepare(steps)
        return (
            Program(self._context, ours) if len(ours) < SHORTEST else Replay(self._context, self._primary, ours)
        ).run

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self._context, self._primary, self._ordinal, bool(self._attribute(_HAS_POOLS)))

    def allocate(self, nbytes: int, stream: int | None) -> Allocation:
        return self._pool.allocate(nbytes, stream)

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
        if stream is None:
            self._pool.flush()
            with self._primary:
                self._driver.call("cuCtxSynchronize")
        else:
            with self._context:
                self._driver.call("cuStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        self._context.order(first, then)

    def mark(self, stream: int) -> Callable[[], bool]:
        return self._pool.mark(stream)

    def retire(self, stream: int) -> bool:
        return self._pool.retire(stream)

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
        return self._context.is_capturing(stream)

    def measure(self, work: Callable[[int], None], repeats: int) -> list[float]:
        """By events around replays of a graph, so that the host's time to launch is left out."""
        call, times = self._driver.call, []
        self.synchronize(0)
        with self._primary, contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._primary.made("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING))
            start, end = (
                stack.enter_context(self._primary.made("cuEventCreate", "cuEventDestroy_v2", 0)) for _ in "se"
            )
            graph = c_void_p()
            call("cuStreamBeginCapture_v2", stream, RELAXED_CAPTURE)
            try:
                work(stream.value or 0)
            finally:
                call("cuStreamEndCapture", stream, byref(graph))
            stack.callback(call, "cuGraphDestroy", graph)
            flags = ctypes.c_uint64(0)
            ready = stack.enter_context(
                self._primary.made("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, flags)
            )
            for _ in range(repeats):
                call("cuGraphLaunch", ready, stream)  # It keeps the GPU busy while the rest is queued.
                call("cuEventRecord", start, stream)
                call("cuGraphLaunch", ready, stream)
                call("cuEventRecord", end, stream)
                call("cuEventSynchronize", end)
                times.append(self._driver.get("cuEventElapsedTime", ctypes.c_float, start, end) / 1000)
        return times
