"""The bytes of a model: its file, its tensors, and the weights that it keeps in other files."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .._arrays.host import numpy_dtype
from .._errors import ArgumentError, ArgumentTypeError
from ..backend import ITEMSIZES, Tensor
from ._folding import known

_ALIASES = {"float": "float32", "double": "float64", "float8e4m3fn": "float8_e4m3fn"}
_LFS_POINTER = b"version https://git-lfs"


def type_name(code: int) -> str:
    """ONNX's name of an element type, such as "float"."""
    types = onnx.TensorProto.DataType
    return types.Name(code).lower() if code in types.values() else f"type {code}"


def dtype_named(name: str) -> str:
    """numdnn's name for "float" or "tensor(float)". It is in ITEMSIZES if it is supported."""
    name = name.removeprefix("tensor(").removesuffix(")")
    return _ALIASES.get(name, name)


def dtype_of(code: int) -> str:
    return dtype_named(type_name(code))


def parse(model: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it has one."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if isinstance(model, onnx.ModelProto):
        proto = model
    elif path or isinstance(model, bytes | bytearray | memoryview):
        content = path.read_bytes() if path else bytes(model)
        if content.startswith(_LFS_POINTER):
            raise ArgumentError("it is a Git LFS pointer, and not the model; run `git lfs pull`")
        try:
            proto = onnx.ModelProto.FromString(content)
        except DecodeError:
            raise ArgumentError("it is truncated, or is no ONNX file") from None
    else:
        raise ArgumentTypeError(f"model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    if not proto.graph.output or not proto.opset_import:
        raise ArgumentError("it is truncated, or is no ONNX file: it has no graph with outputs, or no opset")
    return proto, path


def tensor_of(proto: onnx.TensorProto, path: Path | None) -> Tensor:
    """A constant, of a supported dtype. `path` is the model's."""
    dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"the tensor {proto.name!r} has the shape {shape}")
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        stored = _external(proto, path, math.prod(shape) * ITEMSIZES[dtype])
        return known(stored.view(numpy_dtype(dtype)).reshape(shape))
    try:
        array = onnx.numpy_helper.to_array(proto)
    except ValueError as error:
        raise ArgumentError(f"the data of the tensor {proto.name!r} does not fit its shape {shape}") from error
    # An older `onnx` gives bfloat16 as its bits, or as float32.
    return known((array.view if array.itemsize == ITEMSIZES[dtype] else array.astype)(numpy_dtype(dtype)))


def _external(proto: onnx.TensorProto, path: Path | None, nbytes: int) -> np.ndarray:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    subject = f"the tensor {proto.name!r} is stored in {location!r}"
    if path is None:
        raise ArgumentError(f"{subject}, so load the model by its path")
    if "\0" in location or not offset.isdecimal() or entries.get("length", str(nbytes)) != str(nbytes):
        raise ArgumentError(f"{subject}, at a place that cannot hold its {nbytes} bytes: {entries}")
    # In a download cache, the model and its weights are both links into one other folder.
    file = Path(os.path.realpath(path.parent / location))
    is_inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
    if not is_inside or Path(location).is_absolute():
        raise ArgumentError(f"{subject}, which is outside the model's folder")
    if not file.is_file():
        raise ArgumentError(f"{subject}, and the model's folder has no such file")
    if file.stat().st_size < int(offset) + nbytes:
        raise ArgumentError(f"{subject}, which is truncated: it needs {int(offset) + nbytes} bytes")
    return np.fromfile(file, np.uint8, nbytes, offset=int(offset))
