"""Arrays as views of any library's, as new memory, and as copies on another device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._arrays import lifetime
from .._arrays.adapters import LIBRARIES, adapter
from .._arrays.array import Array, Versioned, wrap
from .._errors import ArgumentError
from .._ops.elementwise.problems import Transform
from ..backend import Order, Tensor
from ..backend.tensor import Shape, dense_strides, is_addressable
from .calling import execute
from .description import Description, Op
from .options import changed, current
from .registry import device_name, device_named


def device_of(x: Any, name: str) -> str:
    library = LIBRARIES[type(x)]
    return library.inspect(library.borrow(x)[2], name).device


def view(x: Any, name: str) -> Array:
    """An Array over `x`, whose default stream waits for the work that `x`'s library has queued."""
    library = LIBRARIES[type(x)]
    address, _, held = library.borrow(x)
    tensor, place, writable = library.inspect(held, name)
    if isinstance(held, Array):
        return held
    if place != "cpu":
        device = device_named(place)
        if (stream := library.serving(held).stream(device)()) and not device.is_capturing(stream):
            device.order(stream, 0)
        held = lifetime.Lease(held, device)
    owner = held if library.version is None else Versioned(library, x, held)
    return wrap(replace(tensor, buffer=None), address, place, owner, writable)


def allocate(shape: Shape, dtype: str, device: Any, order: Order | None = None, stream: int | None = 0) -> Array:
    tensor, place = Tensor(shape, dense_strides(shape, order), dtype), device_named(device_name(device))
    if min(shape, default=0) < 0 or not is_addressable(tensor):
        raise ArgumentError(f"shape={shape} has a negative size, or is too large to address, or has too many axes")
    lifetime.collect()
    memory = place.allocate(max(tensor.nbytes, 1), stream)
    return wrap(tensor, memory.address, place.name, memory)


def moved(array: Array, device: Any, row_major: bool = False) -> Array:
    """`array` if it is on `device` already, and otherwise a dense copy there."""
    if device is None or device_name(device) == array.device:
        return array
    return transfer(array, allocate(array.shape, array.dtype, device, None if row_major else array._tensor.order))


def _exported(array: Array, name: str, device: Any) -> Any:
    library = adapter(name)
    return library.view_of(moved(array, device, library.row_major))


def transfer(source: Array, target: Array) -> Array:
    """Copy to a dense Array on another device, and wait for it."""
    if current.recorder is not None:
        raise ArgumentError("a copy between devices cannot be captured; make it before calling capture")
    order = target._tensor.order
    if not source._tensor.is_dense(order):
        source = run_unforced(COPY, source, allocate(source.shape, source.dtype, source.device, order))
    mover = device_named(source.device if target.device == "cpu" else target.device)
    if source.device not in ("cpu", mover.name):
        device_named(source.device).synchronize(0)
    if source.size:
        mover.copy(target._address, source._address, source._tensor.nbytes, 0)
    lifetime.collect()
    return target


def run_unforced(op: Op, x: Any, out: Any = None) -> Any:
    """Copy or fill. A forced algorithm is meant for the ops, and would not match."""
    if current.options.algorithm is None:
        return execute(op, (x,), (), out)
    with changed(algorithm=None):
        return execute(op, (x,), (), out)


def _describe_copy(call: Description, x: Tensor) -> None:
    call.run(Transform(x=x, y=call.result(x.shape, x.dtype, may_be=("x",))))


COPY = Op("copy", _describe_copy, ("x",))

Array._copied = lambda array: run_unforced(COPY, array)
Array._exported = _exported
