"""The adapter for PyTorch. It is imported only once a tensor has been seen."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from .._runtime.registry import device_named
from ..backend import Device
from ..backend.tensor import Shape
from .array import Array
from .dlpack import PER_THREAD_STREAM
from .export import check_writable, lent
from .library import Allocator, Borrowed, Facts, Library, describe, dtype_name
from .lifetime import StreamMemory

_recording = torch.is_grad_enabled


class PyTorch(Library):
    def borrow(self, array: torch.Tensor) -> Borrowed:
        try:
            address = array.data_ptr()
            refused = (array.requires_grad and _recording()) or array.is_neg() or not address
            return address, (array.dtype, array.shape, array.stride(), array.device, address & 15, refused), array
        except RuntimeError:  # It has no storage; `inspect` will say so.
            return 0, PyTorch, array

    def inspect(self, array: torch.Tensor, name: str) -> Facts:
        if array.requires_grad and _recording():
            raise ArgumentError(
                f"{name} requires a gradient, which numdnn's own functions do not record: "
                "use numdnn.torch.functional, or detach it, or call under torch.no_grad()"
            )
        address, signature, _ = self.borrow(array)
        if signature is PyTorch or array.is_neg() or (array.numel() and not address):
            raise ArgumentTypeError(f"{name} is not a plain strided tensor with its values in memory")
        dtype = dtype_name(array.dtype, f"the dtype of {name}")
        return Facts(describe(name, address, array.shape, array.stride(), dtype), str(array.device), True)

    def allocator(self, shape: Shape, strides: Shape, dtype: str, device: Device) -> Allocator:
        empty, kind = _empty_on(torch.device(device.name)), getattr(torch, dtype)

        def allocate() -> tuple[Any, int]:
            try:
                array = empty(shape, strides, kind)
            except RuntimeError as error:
                if "memory" not in str(error):
                    raise
                raise _TorchOutOfMemoryError(f"no room on {device.name} for {dtype}{list(shape)}: {error}") from None
            return array, array.data_ptr()

        return allocate

    def workspace(self, nbytes: int, device: Device) -> Allocator:
        """PyTorch's allocator knows a stream by its handle, so it would pass one thread's scratch to another."""
        cached, current = super().workspace(nbytes, device), self.stream(device)

        def allocate() -> tuple[Any, int]:
            if current() != PER_THREAD_STREAM:
                return cached()
            memory = StreamMemory(nbytes, device, PER_THREAD_STREAM)
            return memory, memory.address

        return cached if device.name == "cpu" else allocate

    def stream(self, device: Device) -> Callable[[], int]:
        if device.name == "cpu":
            return int
        return partial(torch._C._cuda_getCurrentRawStream, torch.device(device.name).index)

    def written(self, array: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(array)  # So that autograd notices a saved tensor going stale.

    def version(self, array: torch.Tensor) -> object:
        """Views share the count. Assigning to `data` leaves it, and moves the address."""
        return None if array.is_inference() else (array._version, array.data_ptr())

    def snapshot(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone()

    def view_of(self, array: Array) -> torch.Tensor:
        check_writable(array, "PyTorch")
        if not array.size:
            return torch.empty(array.shape, dtype=getattr(torch, array.dtype), device=array.device)
        if min(array.strides, default=0) < 0:
            raise ArgumentError(f"to_torch: PyTorch has no negative strides, as in {array!r}; use numdnn.transform")
        return torch.from_dlpack(lent(array, self.stream(device_named(array.device))()))


def _empty_on(place: torch.device) -> Callable[[Shape, Shape, torch.dtype], torch.Tensor]:
    """`torch.empty_strided` as Inductor's code calls it: without the dispatcher, which takes most of its time."""

    def public(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)

    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{place.type}", public)
    if place.type == "cpu" or torch.cuda.device_count() == 1:
        return direct
    current, index = torch._C._cuda_getDevice, place.index

    def empty(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        return (direct if current() == index else public)(shape, strides, dtype)  # `direct` takes no device.

    return empty


class _TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by handlers written for either library."""
