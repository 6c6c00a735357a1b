"""Kernels with their arguments packed, waiting only for addresses and a stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from numdnn.backend import Tensor

from .arguments import Long, Null, Single, Table, axes_of, items_of
from .context import Context
from .driver import Driver
from .kernel import Kernel
from .tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap

_SLOT = 8  # Bytes for each scalar and pointer. The driver reads as many as the parameter has.
COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_FORMATS = {bool: "i", int: "i", Long: "q", Single: "f", float: "d"}
_MAPS_KEPT = 64

Place = tuple[int, int]  # A buffer's number, and an offset in bytes.


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_OVERLAP, _TOGETHER = (_Attribute(name, (1,)) for name in (_PROGRAMMATIC_STREAM_SERIALIZATION, COOPERATIVE))


class Launch:
    """One kernel. A Program fills in the parameters that depend on addresses."""

    def __init__(
        self, context: Context, function: int, kernel: Kernel, blocks: int, arguments: list[Any], overlap: bool
    ) -> None:
        self._context, self.function = context, ctypes.c_void_p(function)
        self.resident = blocks * kernel.cooperative  # The blocks that must all run at once.
        self.refit: Callable[[int], Launch] | None = None  # Gives its like for fewer multiprocessors.
        self.overlaps = overlap and not kernel.cooperative  # It is scheduled while the kernel before it runs.
        attribute, count = (_TOGETHER, 1) if kernel.cooperative else (_OVERLAP, int(overlap))
        self.configuration = _Configuration(
            axes_of(blocks), axes_of(kernel.threads), kernel.shared_bytes, None, ctypes.pointer(attribute), count
        )
        words = [items_of(argument) for argument in arguments]
        self._scalars = ctypes.create_string_buffer(_SLOT * sum(map(len, words)))
        self._parameters: list[int] = []  # Where each lies: among the scalars, or else among the addresses.
        self._addressed: list[int] = []  # The latter.
        self.pointers, slot = 0, 0  # The addresses that it takes as they are. Those of its maps follow.
        for index, (argument, items) in enumerate(zip(arguments, words, strict=True)):
            if isinstance(items[0], Tensor):
                self._addressed.append(index)
                self._parameters.append(_SLOT * self.pointers)
                self.pointers += len(items)
                continue
            self._parameters.append(ctypes.addressof(self._scalars) + _SLOT * slot)
            if not isinstance(argument, TensorMap | Null):
                form = f"{len(items)}q" if isinstance(argument, Table) else _FORMATS[type(argument)]
                struct.pack_into(form, self._scalars, _SLOT * slot, *items)
            slot += len(items)
        self._maps = [(index, argument) for index, argument in enumerate(arguments) if isinstance(argument, TensorMap)]

    def wired(self, block: int, places: Sequence[Place]) -> tuple[Any, list[tuple[int, Maps, int, int]]]:
        """The driver's array of parameters, with the pointers from `block` on. Then each map, and its index there."""
        parameters = (ctypes.c_void_p * len(self._parameters))(*self._parameters)
        for index in self._addressed:
            parameters[index] = block + self._parameters[index]
        mapped = zip(self._maps, places[self.pointers :], strict=True)
        return parameters, [(index, Maps(self._context.driver, layout), *place) for (index, layout), place in mapped]

    def __call__(self, stream: int, *addresses: int) -> None:
        self._alone.run(addresses, stream)

    @functools.cached_property
    def _alone(self) -> Program:
        return Program(self._context, [(self, [(number, 0) for number in range(self.pointers + len(self._maps))])])


class Maps(dict[int, int]):
    """Where the map of each address is encoded. It holds no values and allocators reuse addresses, so keep a few."""

    def __init__(self, driver: Driver, layout: TensorMap) -> None:
        self._driver, self._layout = driver, layout
        self._blocks: list[Any] = []

    def __missing__(self, address: int) -> int:
        if len(self) >= _MAPS_KEPT:
            self.clear()
            self._blocks.clear()
        block = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
        start = ctypes.addressof(block) + -ctypes.addressof(block) % MAP_ALIGNMENT
        self._layout.encode(self._driver, start, address)
        self._blocks.append(block)
        return self.setdefault(address, start)


class Program:
    """Launches whose pointers share one block, so that one write prepares them all."""

    def __init__(self, context: Context, steps: Sequence[tuple[Launch, Sequence[Place]]]) -> None:
        self._context, self._steps = context, steps  # The parameters point into the launches' scalars.
        self._launch = context.driver.library.cuLaunchKernelEx
        self._lock = threading.Lock()  # The driver has copied the arguments when a launch returns.
        self._block = ctypes.create_string_buffer(_SLOT * sum(len(places) for _, places in steps))
        self._stream = 0
        self._configurations = [_Configuration.from_buffer_copy(launch.configuration) for launch, _ in steps]
        self._maps: list[tuple[Any, int, Maps, int, int]] = []
        self._calls = []
        self._places: list[Place] = []
        for (launch, places), configuration in zip(steps, self._configurations, strict=True):
            parameters, maps = launch.wired(ctypes.addressof(self._block) + _SLOT * len(self._places), places)
            self._places += places[: launch.pointers]
            self._maps += [(parameters, *each) for each in maps]
            self._calls.append((ctypes.byref(configuration), launch.function, ctypes.byref(parameters), None))
        self._write = struct.Struct(f"{len(self._places)}Q").pack_into
        self._resident = max((launch.resident for launch, _ in steps if launch.refit), default=0)
        self._refitted: dict[int, Program] = {}

    def _within(self, room: int) -> Program:
        if room not in self._refitted:
            steps = [(one.refit(room) if one.refit and one.resident > room else one, at) for one, at in self._steps]
            self._refitted[room] = Program(self._context, steps)
        return self._refitted[room]

    def run(self, addresses: Sequence[int], stream: int) -> None:
        if not self._context.is_current():
            with self._context:
                self.run(addresses, stream)
            return
        if self._resident and 0 < (room := self._context.share_of(stream)) < self._resident:
            self._within(room).run(addresses, stream)
            return
        with self._lock:
            self._write(self._block, 0, *[addresses[buffer] + offset for buffer, offset in self._places])
            for parameters, index, maps, buffer, offset in self._maps:
                parameters[index] = maps[addresses[buffer] + offset]
            if stream != self._stream:
                for configuration in self._configurations:
                    configuration.stream = stream
                self._stream = stream
            for arguments in self._calls:
                if status := self._launch(*arguments):
                    self._context.driver.check(status, "cuLaunchKernelEx")
