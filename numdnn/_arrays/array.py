"""Array: numdnn's own container, for callers who have no other on a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._errors import ArgumentError, ArgumentTypeError
from .._numbers import AS_BITS
from .._runtime.registry import device_name, device_named
from ..backend import ITEMSIZES, Device, Memory, Tensor
from ..backend.tensor import Shape, alignment_of
from . import dlpack, lifetime
from .host import exported_strides, numpy_dtype, raw_view
from .library import Allocator, Borrowed, Facts, Library, describe
from .views import Viewable

Packs = dict[str, Memory]


class Versioned(NamedTuple):
    """The owner of a view of an array whose library counts writes."""

    library: Any
    array: Any
    held: object


class Array(Viewable):
    """Strided memory on one device, with view-only `reshape`, `transpose` and slicing, and no arithmetic.

    Make one with `asarray`, `empty`, `zeros` or `constant`. On a GPU its work goes to the default stream.
    """

    __module__ = "numdnn"
    __slots__ = ("__weakref__", "_address", "_device", "_owner", "_packs", "_signature", "_tensor", "_writable")

    _address: int
    _owner: object
    _packs: dict[int, Packs] | None  # A constant's packed forms, by the address of the view they are of.
    _signature: tuple[Any, ...]
    _writable: bool
    # These run ops, so `_runtime.transfer` supplies them.
    _copied: ClassVar[Callable[[Array], Array]]
    _exported: ClassVar[Callable[[Array, str, Any], Any]]

    def __init__(self) -> None:
        raise ArgumentTypeError("make an Array with numdnn.asarray, empty, zeros or constant")

    def _viewed_as(self, tensor: Tensor) -> Any:
        address = self._address + tensor.offset
        view = replace(tensor, offset=0, alignment=alignment_of(address))
        return wrap(view, address, self._device, self._owner, self._writable, self._packs)

    def __repr__(self) -> str:
        notes = ", constant" if self._packs is not None else "" if self._writable else ", read-only"
        strides = "" if self._tensor.is_dense() or not self.size else f", strides={self.strides}"
        return f"numdnn.Array(shape={self.shape}{strides}, dtype={self.dtype}, device={self.device}{notes})"

    def to_numpy(self, device: Any = None) -> np.ndarray:
        """A NumPy view, or a copy if `device` is "cpu" and the array is elsewhere."""
        return self._to("numpy", device, "cpu")

    def to_torch(self, device: Any = None) -> Any:
        """A PyTorch view, or a copy if `device` differs."""
        return self._to("torch", device)

    def to_paddle(self, device: Any = None) -> Any:
        """A Paddle view, or a copy if `device` differs."""
        return self._to("paddle", device)

    def to_jax(self, device: Any = None) -> Any:
        """A JAX view, or a copy if `device` differs. JAX assumes that the memory no longer changes."""
        return self._to("jax", device)

    def to_cupy(self, device: Any = None) -> Any:
        """A CuPy view, or a copy if `device` is a GPU and the array is elsewhere."""
        return self._to("cupy", device, "cuda")

    def _to(self, name: str, device: Any, only_on: str = "") -> Any:
        if not (self._device if device is None else device_name(device)).startswith(only_on):
            raise ArgumentError(
                f'to_{name}: the array is on {self._device} and device={device!r}; {name} needs device="{only_on}"'
            )
        return self._exported(name, device)

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("an Array cannot be pickled or copied as an object; use numdnn.copy")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._device != "cpu":
            raise ArgumentError(f'the array is on {self._device}; copy it with x.to_numpy(device="cpu")')
        view = raw_view(self._tensor, self._address, self, self._writable).view(numpy_dtype(self.dtype))
        return np.array(view, dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface("cpu")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self._address if self.size else 0, not self._writable)
        return self._interface("cuda") | {"data": data, "stream": dlpack.DEFAULT_STREAM}

    def _interface(self, kind: str) -> dict[str, Any]:
        if not self._device.startswith(kind) or self.dtype in AS_BITS:  # Neither interface has those.
            raise AttributeError(f"a {self.dtype} Array on {self._device} has no {kind} array interface")
        return {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(step * self._tensor.itemsize for step in exported_strides(self._tensor)),
            "typestr": np.dtype(self.dtype).str,
            "data": (self._address, not self._writable),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an Array exports views only; copy it with numdnn.asarray or numdnn.copy")
        if self._device != "cpu" and stream not in (None, -1, 0, dlpack.DEFAULT_STREAM):
            device = device_named(self._device)
            if not device.is_capturing(stream):  # A graph waits for nothing outside it.
                device.order(0, stream)
        carrier = raw_view(self._tensor, self._address, self, self._writable)
        return dlpack.export(carrier, self.dtype, self._device, max_version)


def wrap(
    tensor: Tensor,
    address: int,
    device: str,
    owner: object,
    writable: bool = True,
    packs: dict[int, Packs] | None = None,
) -> Array:
    """An Array over memory that `owner` keeps alive. With `packs` it is a constant."""
    array = object.__new__(Array)
    array._tensor, array._address, array._device = tensor, address, device
    array._owner, array._writable, array._packs = owner, writable, packs
    array._signature = (tensor.shape, tensor.strides, tensor.dtype, device, address & 15, writable, packs is None)
    return array


def packs_of(constant: Array) -> Packs:
    assert constant._packs is not None
    return constant._packs.setdefault(constant._address, {})


class Own(Library):
    def borrow(self, array: Array) -> Borrowed:
        return array._address, array._signature, array

    def inspect(self, array: Array, name: str) -> Facts:
        tensor = describe(name, array._address, array.shape, array.strides, array.dtype, array._packs is not None)
        return Facts(tensor, array._device, array._writable)

    def written(self, array: Any) -> None:
        if type(owner := getattr(array, "_owner", None)) is Versioned:
            owner.library.written(owner.array)

    def version(self, array: Any) -> object:
        """That of the array which it views, if that has one."""
        owner = getattr(array, "_owner", None)
        return owner.library.version(owner.array) if type(owner) is Versioned else None

    def snapshot(self, array: Any) -> Any:
        if type(getattr(array, "_owner", None)) is not Versioned:
            return array
        return array._copied()

    def allocator(self, shape: Shape, strides: Shape, dtype: str, device: Device) -> Allocator:
        tensor, nbytes = Tensor(shape, strides, dtype), max(math.prod(shape) * ITEMSIZES[dtype], 1)

        def allocate() -> tuple[Any, int]:
            lifetime.collect()
            memory = device.allocate(nbytes, 0)
            return wrap(tensor, memory.address, device.name, memory), memory.address

        return allocate
