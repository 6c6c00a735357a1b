"""Library: what the core needs to know of one kind of array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .._errors import ArgumentError, ArgumentTypeError
from ..backend import ITEMSIZES, Device, Tensor
from ..backend.tensor import Shape, alignment_of, is_addressable

# (address, a hashable signature, the array to keep alive). Two arrays with one signature have the same Facts.
Borrowed = tuple[int, Any, Any]
Allocator = Callable[[], tuple[Any, int]]  # Returns a new array and its address.


class Facts(NamedTuple):
    tensor: Tensor
    device: str
    writable: bool


class Library(ABC):
    """`borrow` and the callables returned here run on every call; the rest only when planning."""

    row_major = False  # Whether its arrays have no other memory order.
    finish: Callable[[Any], Any] | None = None  # Turns what was allocated into a result, once its kernels are queued.
    # Reads what changes when an array is written. It gives None for an array that keeps no count.
    version: Callable[[Any], object] | None = None
    named_stream = 0  # A stream besides `stream` on which its arrays are in use.

    @abstractmethod
    def borrow(self, array: Any) -> Borrowed: ...

    @abstractmethod
    def inspect(self, array: Any, name: str) -> Facts:
        """Describe what `borrow` kept, or raise an error that names the argument."""

    def serving(self, array: Any) -> Library:
        """The Library for what `borrow` kept, where each array names its own stream in its signature."""
        return self

    @abstractmethod
    def allocator(self, shape: Shape, strides: Shape, dtype: str, device: Device) -> Allocator:
        """An allocator of dense arrays, ordered on the library's current stream."""

    def workspace(self, nbytes: int, device: Device) -> Allocator:
        """Like `allocator`, for bytes aligned to 64."""
        return self.allocator((nbytes,), (1,), "uint8", device)

    def stream(self, device: Device) -> Callable[[], int]:
        """A getter of the stream on which the library now queues its own work."""
        return int

    def written(self, array: Any) -> None:  # noqa: B027 (most libraries do not track writes)
        """Tell the library that a kernel has changed `array`."""

    def snapshot(self, array: Any) -> Any:
        """What to save for a gradient in place of an array without a `version`."""
        return array

    def view_of(self, array: Any) -> Any:
        """One of the library's arrays over the memory of an Array."""
        raise NotImplementedError


class Refused(NamedTuple):
    """Carries an error from `borrow` to `inspect`, which knows the argument's name."""

    kind: type
    error: Exception

    def report(self, name: str) -> NoReturn:
        raise ArgumentTypeError(f"{name} ({self.kind.__name__}) cannot be used: {self.error}") from self.error


def dtype_name(dtype: object, name: str = "dtype") -> str:
    """The name of a supported dtype, given as a name or as any library's dtype object."""
    text = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    if text not in ITEMSIZES:
        raise ArgumentTypeError(f"{name} is {dtype!s}; the supported dtypes are {', '.join(ITEMSIZES)}")
    return text


def describe(name: str, address: int, shape: Shape, strides: Shape, dtype: str, constant: bool = False) -> Tensor:
    """The Tensor of an argument, in the buffer of its name. Strides count elements."""
    tensor = Tensor(tuple(shape), tuple(strides), dtype, alignment_of(address), constant, buffer=name)
    if tensor.size and tensor.alignment < tensor.itemsize:
        raise ArgumentError(f"{name} is not aligned: its {dtype} data starts at address {address:#x}")
    if not is_addressable(tensor):
        raise ArgumentError(f"{name} is too large to address, or has too many axes: {tensor}")
    return tensor


def element_strides(name: str, shape: Shape, byte_strides: Shape, itemsize: int) -> Shape:
    if any(step % itemsize for size, step in zip(shape, byte_strides, strict=True) if size > 1):
        raise ArgumentError(f"{name} is not aligned: strides {byte_strides} are not multiples of {itemsize} bytes")
    return tuple(step // itemsize for step in byte_strides)
