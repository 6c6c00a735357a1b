"""PyTorch's conventions for arguments. One that is not usual raises TypeError or ValueError, and is left to PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

Sizes = int | Sequence[int]

MIXED = "its tensors differ in dtype"


def is_channels_last(x: Tensor) -> bool:
    """PyTorch's reading of the strides, in which those of axes of size 1 count."""
    strides = x.stride()
    if not 4 <= len(strides) <= 5 or not 0 < strides[1] < strides[2]:
        return False
    shape, least = x.shape, 0
    for axis in (1, 3, 2, 0) if len(strides) == 4 else (1, 4, 3, 2, 0):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return True


def dense(x: Tensor) -> Tensor:
    return x if is_channels_last(x) else x.contiguous()


def integer(n: Any) -> int:
    if type(n) is int:
        return n
    if not isinstance(n, np.integer):
        raise TypeError(f"{n!r} is not an integer")
    return int(n)


def per_axis(value: Any, spatial: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (integer(value),) * spatial
    return tuple([n if type(n) is int else integer(n) for n in value]) * (spatial if len(value) == 1 else 1)


def flag(value: Any) -> bool:
    if type(value) is not bool:
        raise TypeError(f"{value!r} is not True or False")
    return value


def batched(x: Tensor, spatial: int) -> Tensor:
    if x.ndim - spatial not in (1, 2):
        raise ValueError(f"input has {x.ndim} axes; it must have {spatial + 2} axes, or {spatial + 1}")
    return x if x.ndim == spatial + 2 else x.contiguous().unsqueeze(0)


def unbatch(result: Any) -> Any:
    return tuple([y.squeeze(0) for y in result]) if isinstance(result, tuple) else result.squeeze(0)
