"""Cutting work into blocks, and describing tensors to kernels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from numdnn.backend import CHANNELS_LAST, Order, Planner, Problem, Tensor, accumulator_dtype

from ..launch import Absent
from .geometry import Cut, Strides

P = TypeVar("P", bound=Problem)

ITEM_ELEMENTS = 8192  # Of a memory-bound kernel: enough to hide an item's set-up, and still a fine grain.


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def cut(size: int, limit: int, multiple: int = 1) -> Cut:
    """Blocks of nearly equal length, a multiple of `multiple`, and as far as that allows at most `limit`."""
    units = ceil_div(size, multiple)
    return cut_into(size, ceil_div(units, max(limit // multiple, 1)), multiple)


def cut_into(size: int, blocks: int, multiple: int = 1) -> Cut:
    """At most `blocks` blocks, of a multiple of `multiple`."""
    block = round_up(ceil_div(size, max(blocks, 1)), multiple)
    return Cut(size, block, ceil_div(size, block))


def strides_of(tensor: Tensor | None) -> Strides:
    return Strides(*tensor.strides) if tensor else Strides(0, 0, 0, 0, 0)


def tap_offsets(size: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
    """The offset of each tap of a window, in order, given the step from one tap to the next on each axis."""
    return tuple(sum(map(operator.mul, tap, steps)) for tap in itertools.product(*map(range, size)))


def all_in(order: Order, names: Iterable[str]) -> dict[str, Any]:
    """Keywords for `Planner.dense` and `Planner.staged`."""
    return dict.fromkeys(names, order)


def channels_adjacent(plan: Planner, problem: P, *names: str) -> AbstractContextManager[P]:
    """The problem with a channels-last copy in place of each named tensor whose channels are not contiguous."""
    apart = [name for name, t in problem.tensors.items() if name in names and t.shape[1] > 1 and t.strides[1] != 1]
    return plan.staged(problem, **all_in(CHANNELS_LAST, apart))


def channel_vector(plan: Planner, vector: Tensor | None, data: Tensor) -> Tensor | Absent:
    """An optional value per channel, contiguous and in the accumulator's dtype, so that one kernel serves all."""
    dtype = accumulator_dtype(data.dtype)
    if vector is None:
        return Absent(dtype)
    return vector if vector.dtype == dtype and vector.is_dense() else plan.copy(vector, dtype=dtype)
