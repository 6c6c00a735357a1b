"""How a plug-in's kernel gets into a plan."""

from __future__ import annotations

import ctypes
import numbers
import struct
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from numdnn import ArgumentError, ArgumentTypeError, DeviceError, UnsupportedError
from numdnn.backend import Launch, Planner, Tensor, kernel_key, machine_code

from ..compiler import ordinary
from ..device import ForeignDevice
from ..launch import job_of, threads_of
from ..program import MOST_POINTERS, Job

_RAISER = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)

_loaded: dict[str, ordinary.Loaded] = {}


def launch(planner: Planner, kernel: Any, *arguments: Any, items: int | None = None) -> None:
    """Add `kernel(*arguments)` to the plan, for an `@njit` function.

    A Tensor arrives as an array of its shape and strides. Numbers, None and tuples of all these arrive as under Numba.
    With `items`, numdnn's threads share the calls `kernel(item, *arguments)` for each item in `range(items)`.
    The machine code is cached under the kernel's source, and all that it captures or calls.
    """
    if not ordinary.is_kernel(kernel):
        raise ArgumentTypeError(f"kernel must be an @njit function, not {type(kernel).__name__}")
    if planner.device.name != "cpu":
        raise UnsupportedError(f"an @njit kernel runs on the cpu, not on {planner.device.name}")
    if items is not None and not isinstance(items, numbers.Integral):
        raise ArgumentTypeError(f"items={items!r} must be an integer")
    if items is not None and items < 0:
        raise ArgumentError(f"items={items} must not be negative")
    kinds, leaves = tuple(map(_type_of, arguments)), list(_leaves(arguments))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not 0 < len(tensors) < MOST_POINTERS:
        raise ArgumentError(f"a kernel takes from 1 to {MOST_POINTERS - 1} Tensors, and this has {len(tensors)}")
    if items == 0 or isinstance(planner.device, ForeignDevice):  # Stock Numba compiles only for the host.
        return

    numbered, count = items is not None, int(items or 1)
    options = kernel.targetoptions, kernel.locals, [_signature(kind) for kind in kinds], numbered, ordinary.host()
    key = kernel_key([__package__, ordinary.__name__], kernel, *options)
    if key not in _loaded:
        name = "cpu-" + kernel.__name__.strip("<>")
        _loaded[key] = ordinary.load(
            machine_code(name, key, lambda: ordinary.compile_ordinary(kernel, kinds, numbered))
        )
    entry, raiser = _loaded[key]
    given, constants = (*[True] * len(tensors), bool(raiser)), b"".join(map(_encoded, leaves))
    job = job_of(planner, entry, count, 1, min(threads_of(planner), count), given, constants)
    planner.launch(_watched(job, _RAISER(raiser)) if raiser else job, *tensors)


def _watched(job: Job, raiser: Any) -> Launch:
    """The calling thread raises what the kernel did on any."""

    def run(stream: int, *addresses: int) -> None:
        failure = (ctypes.c_int64 * 2)()
        job(stream, *addresses, ctypes.addressof(failure))
        if failure[0]:
            raiser(*failure)
            raise DeviceError("a kernel that needs the interpreter failed on one of numdnn's threads")

    return run


def _leaves(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else [value]


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.dtype in ("float16", "bfloat16"):
            raise UnsupportedError(f"Numba has no arrays of {value.dtype} on the cpu")
        element, aligned = numba.from_dtype(np.dtype(value.dtype)), value.alignment >= value.itemsize
        return numba.types.Array(element, value.ndim, "C" if value.is_dense() else "A", value.constant, aligned=aligned)
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types(list(map(_type_of, value)), type(value))
    if value is None or isinstance(value, int | float | np.bool_ | np.integer | np.float32):
        return numba.typeof(value)
    raise ArgumentTypeError(f"a kernel takes Tensors, numbers, None and tuples of those, not {type(value).__name__}")


def _signature(kind: Any) -> Any:
    """The name of a named tuple's type leaves out its fields."""
    if hasattr(kind, "types"):
        return getattr(kind, "fields", None), [_signature(part) for part in kind.types]
    return str(kind)


def _encoded(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor):
        strides = np.cumprod((1, *leaf.shape[:0:-1]))[::-1][: leaf.ndim] if leaf.is_dense() else leaf.strides
        return struct.pack(f"{2 * leaf.ndim}q", *leaf.shape, *(stride * leaf.itemsize for stride in strides))
    if leaf is None:
        return b""
    return struct.pack("d", leaf) if isinstance(leaf, float | np.floating) else struct.pack("Q", int(leaf) % 2**64)
