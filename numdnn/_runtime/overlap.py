"""Whether arrays share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays.host import raw_view
from .._errors import ArgumentError
from ..backend import Tensor

_MAX_WORK = 100_000  # Exact overlap is NP-complete. Real views are decided in a few steps.


class Pair(NamedTuple):
    """Two arguments, of which the first is written. Only a distance inside (low, high) can overlap."""

    written: int
    other: int
    low: int
    high: int
    tensors: tuple[Tensor, Tensor]
    may_be_same: bool


def pair(written: int, other: int, tensors: tuple[Tensor, Tensor], may_be_same: bool) -> Pair:
    (low, high), (other_low, other_high) = tensors[0].span, tensors[1].span
    first, second = ((tensor.shape, tensor.strides, tensor.dtype) for tensor in tensors)
    return Pair(written, other, low - other_high, high - other_low, tensors, may_be_same and first == second)


def share(first: Tensor, address: int, second: Tensor, other_address: int) -> bool:
    views = raw_view(first, address), raw_view(second, other_address)
    try:
        return np.shares_memory(*views, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check(pairs: Sequence[Pair], addresses: Sequence[int]) -> None:
    for written, other, low, high, tensors, may_be_same in pairs:
        distance = addresses[other] - addresses[written]
        if not low < distance < high or (may_be_same and not distance):
            continue
        target, source = tensors
        if share(target, addresses[written], source, addresses[other]):
            hint = "; it may be exactly that array, but no other part of it" if may_be_same else ""
            raise ArgumentError(f"{target.buffer} overlaps {source.buffer}{hint}")
