"""The CPU as a device: its variant, its threads and its memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from numdnn import OutOfMemoryError
from numdnn.backend import Device, Step

from . import processor, program, system, variants
from .encoding import CACHE_LINE
from .loader import Code
from .variants import Variant
from .workers import ThreadPool


class _Block:
    __slots__ = ("_bytes", "address")

    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + CACHE_LINE, np.uint8)  # NumPy asks for huge pages, but aligns to only 16.
        start = self._bytes.ctypes.data
        self.address = start + -start % CACHE_LINE


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, variant: Variant, threads: int) -> None:
        self.model = processor.host().model
        self.variant, self.threads = variant, threads

    @property
    def identity(self) -> str:
        """Without the thread count, which must not change the algorithm, and with it the bits."""
        return f"{self.model}, {self.variant.name}"

    @functools.cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads, self.variant.target)

    def allocate(self, nbytes: int, stream: int | None) -> _Block:
        try:
            return _Block(nbytes)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes on the cpu") from None

    def prepare(self, steps: Sequence[Step]) -> program.Run:
        return program.prepare(steps, self.run)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)


class ForeignDevice(CpuDevice):
    """A device of any variant, whose plans run nothing. It only calls `need` with the code that they would run."""

    def __init__(self, variant: Variant, need: Callable[[Code], object]) -> None:
        super().__init__(variant, threads=1)
        self.model = variant.target.architecture + " target"  # Not the host's, whose tuning must not apply.
        self.need = need


def make_device(variant: str | None = None, threads: int | None = None) -> CpuDevice:
    """A device that runs here. What is not given comes from the environment and the machine."""
    architecture, _, features = processor.host()
    return CpuDevice(variants.choose(architecture, features, variant), threads or system.default_threads())


@functools.cache
def host_device() -> CpuDevice:
    return make_device()


def as_cpu(device: Device) -> CpuDevice:
    """Another backend may own the CPU, and then this one still has its own variant and threads."""
    return device if isinstance(device, CpuDevice) else host_device()
