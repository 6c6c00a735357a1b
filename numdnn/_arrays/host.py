"""NumPy views of raw memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from .._errors import ArgumentTypeError
from .._numbers import AS_BITS, storage
from ..backend import Tensor


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype not in AS_BITS:
        return np.dtype(dtype)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentTypeError(f"NumPy has no {dtype} without ml_dtypes: `pip install ml_dtypes`") from None
    return np.dtype(getattr(ml_dtypes, dtype))


def raw_view(tensor: Tensor, address: int, owner: object = None, writable: bool = True) -> np.ndarray:
    """An array over `address` that keeps `owner` alive. bfloat16 and float8 appear as bits. Nothing is read."""
    dtype = storage(tensor.dtype)
    if not tensor.size:
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "shape": tensor.shape,
        "strides": tuple(step * tensor.itemsize for step in exported_strides(tensor)),
        "typestr": dtype.str,
        "data": (address, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def exported_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides with those of size-1 axes filled in, as other libraries expect of dense arrays."""
    strides, inner = list(tensor.strides), 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.shape[axis] == 1:
            strides[axis] = inner
        inner = max(inner, strides[axis] * tensor.shape[axis])
    return tuple(strides)
