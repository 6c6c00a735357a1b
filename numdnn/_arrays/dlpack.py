"""Reading and writing DLPack capsules, versioned and legacy."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .._errors import ArgumentTypeError
from ..backend import Tensor
from ..backend.tensor import alignment_of, dense_strides
from .library import Facts

DEFAULT_STREAM = 1  # CUDA's legacy default stream, as both DLPack and the CUDA array interface write it.
PER_THREAD_STREAM = 2  # It names another stream in each thread.

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPY = 1, 2
_DTYPES = {  # By (code, bits).
    (2, 64): "float64", (2, 32): "float32", (2, 16): "float16", (4, 16): "bfloat16", (10, 8): "float8_e4m3fn",
    (0, 64): "int64", (0, 32): "int32", (0, 8): "int8", (1, 8): "uint8", (6, 8): "bool",
}  # fmt: skip


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_code(device: str) -> tuple[int, int]:
    return (_CPU, 0) if device == "cpu" else (_CUDA, int(device.partition(":")[2]))


def device_name(kind: int, index: int) -> str:
    if kind in (_CPU, _CUDA_HOST):
        return "cpu"
    if kind in (_CUDA, _CUDA_MANAGED):
        return f"cuda:{index}"
    raise ArgumentTypeError(f"it is on a device of DLPack type {kind}, and only CPU and CUDA memory can be used")


def _open(capsule: Any) -> tuple[_DLTensor, int]:
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise ArgumentTypeError(f"it exports DLPack version {managed.major}, and only version 1 can be read")
        return managed.tensor, managed.flags
    if _is_named(capsule, b"dltensor"):
        return _DLTensor.from_address(_contents(capsule, b"dltensor")), 0
    raise ArgumentTypeError("its __dlpack__ did not return an unused DLPack capsule")


def address_in(capsule: Any) -> int:
    view, _ = _open(capsule)
    return int(view.data + view.byte_offset)


def borrow(producer: Any, ready_on: int = 0) -> tuple[Facts, int, object]:
    """A producer's facts, its address, and a capsule that holds the memory, ready on a stream.

    The capsule is left unconsumed, so that its own destructor releases the memory.
    """
    on_host = device_name(*producer.__dlpack_device__()) == "cpu"
    stream = {} if on_host else {"stream": ready_on or DEFAULT_STREAM}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # A producer from before versioned capsules.
        capsule = producer.__dlpack__(**stream)
    view, flags = _open(capsule)
    dtype = _DTYPES.get((view.code, view.bits))
    if dtype is None or view.lanes != 1:
        raise ArgumentTypeError(f"its DLPack dtype (code {view.code}, {view.bits} bits) is not supported")
    shape, address = tuple(view.shape[: view.ndim]), view.data + view.byte_offset
    strides = tuple(view.strides[: view.ndim]) if view.strides else dense_strides(shape)
    tensor = Tensor(shape, strides, dtype, alignment_of(address))
    writable = not flags & (_READ_ONLY | _IS_COPY)
    return Facts(tensor, device_name(view.device_type, view.device_id), writable), address, capsule


def export(carrier: np.ndarray, dtype: str, device: str, max_version: tuple[int, int] | None) -> Any:
    """A capsule for the memory that `carrier` points at, which may be on another device or of another dtype.

    NumPy makes the capsule, so that its deleter is C code, which is safe to run at any moment.
    """
    versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = carrier.__dlpack__(max_version=max_version) if versioned else carrier.__dlpack__()
    view, _ = _open(capsule)
    view.device_type, view.device_id = device_code(device)
    if device != "cpu" and not carrier.size:
        view.data = 0  # In place of an address on the host.
    view.code = next(code for (code, _), name in _DTYPES.items() if name == dtype)
    return capsule
