"""Handing an Array's memory to a library."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._runtime.registry import device_named
from . import dlpack
from .array import Array, wrap
from .host import raw_view
from .lifetime import Loan

_CALLER = 6  # The stack level of whoever called `Array.to_<library>`.


class Export(NamedTuple):
    """A DLPack producer for any consumer, with no read-only flag. `stream` holds the work that fills it."""

    array: Array
    stream: int = 0

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, max_version: Any = None, **_: Any) -> Any:
        array = self.array
        if array.device != "cpu" and stream != -1:
            consumer = 0 if stream is None or stream == dlpack.DEFAULT_STREAM else stream
            device = device_named(array.device)
            if consumer != self.stream and not device.is_capturing(consumer):  # A graph waits for nothing outside it.
                device.order(self.stream, consumer)
        return dlpack.export(raw_view(array._tensor, array._address, array), array.dtype, array.device, max_version)


def lent(array: Array, stream: int, stream_owner: object = None) -> Export:
    """`array` for a library that will use it on `stream`."""
    if not stream:
        return Export(array)
    loan = Loan(array, device_named(array.device), stream, stream_owner)
    return Export(wrap(array._tensor, array._address, array.device, loan))


def check_writable(array: Array, library: str) -> None:
    """For a library whose arrays are always writable."""
    if array._packs is not None:
        raise ArgumentError(f"a constant must not change, and {library} has no read-only arrays; use numdnn.copy")
    if not array._writable:
        message = f"the array is read-only, and {library} has no read-only arrays: do not write to this view"
        warnings.warn(message, stacklevel=_CALLER)
