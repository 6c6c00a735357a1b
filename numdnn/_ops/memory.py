"""Making Arrays, and copying between arrays and devices."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays import lifetime
from .._arrays.adapters import LIBRARIES
from .._arrays.array import Array, wrap
from .._arrays.library import dtype_name
from .._arrays.views import integers
from .._errors import ArgumentError, ArgumentTypeError
from .._runtime.description import Description, Op
from .._runtime.options import current
from .._runtime.registry import device_name, device_named
from .._runtime.transfer import COPY, allocate, device_of, moved, run_unforced, transfer, view
from ..backend import Tensor
from .arguments import check_matches, integer
from .elementwise.problems import Zero

_KEPT_LISTS = 64  # Of lengths, whose copy on the device is kept for the next call.


def asarray(x: Any, device: Any = None) -> Array:
    """An Array that views `x`, or that holds a copy of it on another device.

    x: an array of any library.
    device: "cpu", "cuda" or "cuda:1"; by default, that of `x`.
    """
    return moved(view(x, "x"), device)


def empty(shape: Any, dtype: Any = "float32", device: Any = "cpu") -> Array:
    """A contiguous Array with arbitrary contents.

    shape: a size, or a tuple of sizes.
    dtype: a float type, bool, int8, uint8, int32 or int64, by name or as any library's dtype.
    device: "cpu", "cuda" or "cuda:1".
    """
    return allocate(integers("shape", shape), dtype_name(dtype), device)


def zeros(shape: Any, dtype: Any = "float32", device: Any = "cpu") -> Array:
    """A contiguous Array of zeros.

    shape, dtype, device: as in `empty`.
    """
    return run_unforced(_ZERO, empty(shape, dtype, device))


def constant(weight: Any, device: Any = None) -> Array:
    """An immutable Array with a copy of `weight`, on which backends keep their packed forms.

    weight: an array of any library. A constant that is on the device already is returned as it is.
    device: "cpu", "cuda" or "cuda:1"; by default, that of `weight`.
    """
    source = view(weight, "weight")
    place = source.device if device is None else device_name(device)
    if source._packs is not None and place == source.device:
        return source
    held = allocate(source.shape, source.dtype, place, source._tensor.order, stream=None)
    outer, current.recorder = current.recorder, None  # The values are taken now, even inside a capture.
    try:
        copy(source, held)
    finally:
        current.recorder = outer
    device_named(place).synchronize(0)
    return wrap(held._tensor, held._address, place, held._owner, writable=False, packs={})


@functools.lru_cache(_KEPT_LISTS)
def listed(integers: tuple[int, ...], device: str) -> Array:
    return constant(np.array(integers, np.int64), device)


def listed_beside(op: str, name: str, lengths: Any, most: int, subject: str, x: Any) -> Any:
    """A list of lengths, as an array on the device of the argument `subject`, which is `x`."""
    sizes = tuple(integer(f"{op}: {name}[{n}]", size, 0, most) for n, size in enumerate(lengths))
    if current.recorder is not None:
        return current.recorder.beside(x, sizes)
    return listed(sizes, device_of(x, f"{op}: {subject}"))


def copy(x: Any, out: Any) -> Any:
    """Copy between any libraries, strides and devices. Returns `out`.

    x: the source.
    out: an array of its shape and dtype.
    """
    if out is None:
        raise ArgumentTypeError("copy: out must be an array, not None")
    if current.recorder is not None or device_of(x, "x") == device_of(out, "out"):
        return run_unforced(COPY, x, out)
    source, target = view(x, "x"), view(out, "out")
    check_matches(replace(target._tensor, buffer="copy: out"), source.shape, source.dtype)
    if not target._writable:
        raise ArgumentError("copy: out is read-only")
    order = target._tensor.order
    if target._tensor.is_dense(order):
        transfer(source, target)
        LIBRARIES[type(out)].written(out)
        return out
    return run_unforced(COPY, transfer(source, allocate(source.shape, source.dtype, target.device, order)), out)


def synchronize(device: Any = "cpu") -> None:
    """Wait until a device has finished the work on all its streams.

    device: "cpu", "cuda" or "cuda:1".
    """
    device_named(device_name(device)).synchronize()
    lifetime.collect()


def _describe_zero(call: Description, x: Tensor) -> None:
    call.results.append(call.updates(x).buffer)
    call.run(Zero(y=x))


_ZERO = Op("zeros", _describe_zero, ("x",))
