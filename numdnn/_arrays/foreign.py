"""The adapter for any other producer of DLPack or the CUDA array interface. Its results are Arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._errors import ArgumentTypeError
from .._runtime import registry
from ..backend import Device, Tensor
from ..backend.tensor import alignment_of, dense_strides
from . import dlpack
from .array import Array, Own, wrap
from .library import Borrowed, Facts, Library, Refused, dtype_name, element_strides
from .lifetime import Lease


class Foreign(Own):
    def __init__(self, named_stream: int = 0) -> None:
        self.named_stream = named_stream

    def borrow(self, array: Any) -> Borrowed:
        try:
            view = _adopt(array)
        except Exception as error:  # A producer may raise anything, or describe itself wrongly.
            return 0, Foreign, Refused(type(array), error)
        stream = _named_stream(view)
        return view._address, (view._signature, stream) if stream else view._signature, view

    def inspect(self, array: Any, name: str) -> Facts:
        if isinstance(array, Refused):
            array.report(name)
        return super().inspect(array, name)

    def serving(self, array: Any) -> Library:
        return Foreign(stream) if (stream := _named_stream(array)) else self


def _named_stream(view: Array) -> int:
    return view._owner.stream if isinstance(view._owner, Lease) else 0


def gpu_holding(address: int) -> Device:
    """The CUDA array interface names no device, so the driver is asked."""
    first = registry.device_named(registry.device_name("cuda"))
    return registry.device_named(first.owner_of(address)) if address else first


def _adopt(producer: Any) -> Array:
    # DLPack goes first: the CUDA array interface has no bfloat16, and some libraries mislabel it there.
    if hasattr(producer, "__dlpack__"):
        (tensor, place, writable), address, capsule = dlpack.borrow(producer)
        owner = (producer, capsule)
        lease = owner if place == "cpu" else Lease(owner, registry.device_named(place))
        return wrap(tensor, address, place, lease, writable)
    interface = getattr(producer, "__cuda_array_interface__", None)
    if interface is None:
        raise ArgumentTypeError("it is not an array: it has neither __dlpack__ nor __cuda_array_interface__")
    if interface.get("mask") is not None:
        raise ArgumentTypeError("it has a mask, which would be ignored")
    if interface.get("stream") == 0:
        raise ArgumentTypeError("it names stream 0, which the CUDA array interface forbids as ambiguous")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    (address, read_only), strides = interface["data"], interface.get("strides")
    strides = element_strides("it", shape, strides, dtype.itemsize) if strides else dense_strides(shape)
    tensor = Tensor(shape, strides, dtype_name(dtype, "its dtype"), alignment_of(address))
    device = gpu_holding(address)
    stream = 0 if interface.get("stream") in (None, dlpack.DEFAULT_STREAM) else interface["stream"]
    if stream and not device.is_capturing(stream):
        device.order(stream, 0)
    return wrap(tensor, address, device.name, Lease(producer, device, stream), not read_only)
