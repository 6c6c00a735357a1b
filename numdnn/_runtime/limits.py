"""Limits on the values of arrays that stand for numbers, such as scales and lengths."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.host import raw_view
from .._errors import ArgumentError
from ..backend import Device, Tensor

_FEW = 2048  # Bytes of indices. Once a model has swept the caches, Python ends on them before NumPy has begun.


class Limit(NamedTuple):
    """Every element of `tensor` is from `low` to `high`, or else it "must be" as `rule` says."""

    name: str
    tensor: Tensor
    low: float
    high: float
    rule: str
    after: int = 0  # So many of the call's problems have to run first, in a replay that computes the values itself.

    def check(self, stream: int, address: int) -> None:
        """Read the values in the host's memory. As a launch, this can be a step of a plan."""
        start, end = self.tensor.span
        if self.tensor.dtype == "int64" and 0 < end - start <= _FEW:  # With what lies between them.
            few = memoryview(ctypes.string_at(address + start, end - start)).cast("q")
            if self.low <= min(few) and max(few) <= self.high:
                return
        values = raw_view(self.tensor, address).ravel()
        if not (self.low <= values.min() and values.max() <= self.high):  # NaN fails both.
            place = np.argmin((self.low <= values) & (values <= self.high))
            raise ArgumentError(f"{self.name}{f'[{place}]' * self.tensor.ndim}={values[place]} must be {self.rule}")


def checker(
    limit: Limit, number: int, device: Device, stream: Callable[[], int]
) -> Callable[[Sequence[Any], Sequence[int]], None]:
    """A check of argument `number` of a call. A constant is read once for each limit, and another array every time."""
    tensor = limit.tensor

    def check_constant(arrays: Sequence[Any], addresses: Sequence[int]) -> None:
        passed = arrays[number]._packs.setdefault(None, set())  # Beside its packed forms, which are by address.
        key = (addresses[number] + tensor.offset, tensor, limit.low, limit.high)
        if key not in passed and not device.is_capturing(stream()):  # Nothing may wait while a graph is recorded.
            low, high = tensor.span
            copy = np.empty(high - low, np.uint8)
            device.copy(copy.ctypes.data, addresses[number] + tensor.offset + low, copy.size, stream())
            limit.check(0, copy.ctypes.data - low)
            passed.add(key)

    if tensor.constant:
        return check_constant
    return lambda arrays, addresses: limit.check(0, addresses[number] + tensor.offset)
