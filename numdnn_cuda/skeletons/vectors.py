"""How wide a thread's accesses can be."""

from __future__ import annotations

from dataclasses import replace

from numdnn.backend import ITEMSIZES, Tensor, accumulator_dtype

from ..gpu import Gpu
from ..target import WIDEST

_WORDS = {1: "uint8", 2: "bfloat16", 4: "int32", 8: "int64"}


def full_lanes(*tensors: Tensor) -> int:
    return WIDEST // max(tensor.itemsize for tensor in tensors)


def lanes_along(axis: int, *tensors: Tensor | None, most: int | None = None) -> int:
    """A full vector, half of one, or a single element: each choice is another kernel to compile."""
    present = [tensor for tensor in tensors if tensor is not None]
    full = most or full_lanes(*present)
    choices = (full, full // 2) if full == 8 else (full,)
    return next((lanes for lanes in choices if all(tensor.has_vectors(axis, lanes) for tensor in present)), 1)


def as_bits(tensor: Tensor) -> Tensor:
    """The tensor as one dtype for each size, which copies move without looking at the values."""
    return replace(tensor, dtype=_WORDS[tensor.itemsize])


def packs_tightly(gpu: Gpu) -> bool:
    """Before Hopper, ptxas calls subroutines for shuffles, and spills round them unless it has registers to spare."""
    return gpu.target.level >= 90


def wide_bytes(dtype: str) -> int:
    return ITEMSIZES[accumulator_dtype(dtype)]
