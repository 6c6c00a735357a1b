"""An op as an XLA custom call, on the buffers and the stream that XLA hands to a callback."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental.buffer_callback import buffer_callback

from .._arrays import dlpack
from .._arrays.adapters import LIBRARIES
from .._arrays.library import Allocator, Borrowed, Facts, Library, describe
from .._arrays.lifetime import StreamMemory
from .._integration import Call, Layout, execute_with
from .._integration import describe as describe_call
from .._runtime.description import Description
from .._runtime.transfer import COPY
from ..backend import Device
from ..backend.tensor import Shape
from ._sharding import placed_like

Layouts = tuple[Layout | None, ...]


class _Buffer(NamedTuple):
    address: int
    layout: Layout
    device: str
    writable: bool


class _Running(threading.local):
    """The callback in progress."""

    stream: int
    outputs: Iterator[_Buffer]


_running = _Running()


class _Xla(Library):
    """XLA has allocated the call's new arrays already, so they are handed out in order."""

    row_major = True

    def borrow(self, array: _Buffer) -> Borrowed:
        return array.address, (_Xla, array[1:], array.address & 15), array

    def inspect(self, array: _Buffer, name: str) -> Facts:
        return Facts(describe(name, array.address, *array.layout), array.device, array.writable)

    def allocator(self, shape: Shape, strides: Shape, dtype: str, device: Device) -> Allocator:
        def take() -> tuple[Any, int]:
            buffer = next(_running.outputs)
            assert buffer.layout == (shape, strides, dtype)
            return buffer, buffer.address

        return take

    def workspace(self, nbytes: int, device: Device) -> Allocator:
        def allocate() -> tuple[Any, int]:
            memory = StreamMemory(nbytes, device, _running.stream)
            return memory, memory.address

        return allocate

    def stream(self, device: Device) -> Callable[[], int]:
        return lambda: _running.stream


LIBRARIES[_Buffer] = _Xla()


def _carrier(layout: Layout) -> jax.ShapeDtypeStruct:
    """Indices travel as pairs of int32, because JAX may have 64-bit types switched off."""
    if layout.dtype == "int64":
        return jax.ShapeDtypeStruct((*layout.shape, 2), "int32")
    return jax.ShapeDtypeStruct(layout.shape, layout.dtype)


class CustomCall:
    """Making one validates the call, so that errors come while tracing, and not wrapped from inside XLA."""

    def __init__(self, call: Call, inputs: Layouts, save: bool) -> None:
        self.description: Description = describe_call(call.op, inputs, call.attributes, save, True)
        self._call, self._save = call, save
        self._inputs = {name: layout for name, layout in zip(call.op.inputs, inputs, strict=True) if layout}
        self._outputs: dict[Hashable, Layout] = {fresh.buffer: Layout(*fresh[1:]) for fresh in self.description.fresh}
        self._outputs |= {name: layout for name, layout in self._inputs.items() if name in self.description.written}
        self.layouts: dict[Hashable, Layout] = {**self._outputs}
        self.layouts.update(self._inputs.items())
        self.returned = [*filter(None, self.description.results), *self.description.written]
        carriers = [_carrier(layout) for layout in self._outputs.values()]
        launch = buffer_callback(self._run, carriers, vmap_method="sequential")
        # One step, or outside `jit` a `shard_map` would take the first device's results for those of all.
        self._launch = jax.jit(lambda *arrays: placed_like(launch(*arrays), arrays))

    def __call__(self, *inputs: Any) -> dict[Hashable, Any]:
        """The arrays by buffer: the inputs, with new values for those that the op updates, and the new ones."""
        arrays: dict[Hashable, Any] = dict(zip(self._call.op.inputs, inputs, strict=True))
        with jax.named_scope(f"numdnn.{self._call.op.name}"), jax.disable_jit(False):
            arrays.update(zip(self._outputs, self._launch(*[arrays[name] for name in self._inputs]), strict=True))
        return arrays

    def _run(self, context: Any, outputs: list[Any], *inputs: Any) -> None:
        op, attributes, options = self._call
        device = dlpack.device_name(*inputs[0].__dlpack_device__())
        given, made = (
            {
                name: _Buffer(dlpack.address_in(buffer.__dlpack__()), layout, device, writable)
                for (name, layout), buffer in zip(layouts.items(), buffers, strict=True)
            }
            for layouts, buffers, writable in ((self._inputs, inputs, False), (self._outputs, outputs, True))
        )
        _running.stream = 0 if device == "cpu" else context.stream
        for name in self.description.written:  # XLA's inputs are immutable, so the op updates a copy.
            _running.outputs = iter([made[name]])
            given[name] = execute_with(options._replace(algorithm=None), COPY, (given[name],), ())
        _running.outputs = iter(made.values())
        execute_with(options, op, tuple(map(given.get, op.inputs)), attributes, self._save)


# Outside `jit`, JAX compiles once for each callback object.
custom_call = functools.lru_cache(maxsize=1024)(CustomCall)
