"""`bench` for an ONNX file."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays.host import numpy_dtype
from .._errors import ArgumentError
from .models import load_model, read_inputs, split
from .output import table
from .workload import chosen_device

if TYPE_CHECKING:
    from ..onnx import Argument

_SIDE, _LENGTH = 224, 128  # Of a dynamic axis that is not the first: an image's, and any other.
_SIZES = re.compile(r"[\s(\[]*\d+(\s*[x×X,]\s*\d+)*[\s,)\]]*")


def time_model(arguments: argparse.Namespace) -> dict[str, Any]:
    for option in ("network", "dtype"):
        if getattr(arguments, option) is not None:
            raise ArgumentError(f"--{option} does not apply to an ONNX file, which has its layers and types")
    (file, *words), device = arguments.problem, chosen_device(arguments.device)
    model = load_model(file, device.name)
    feed = _feed(model.get_inputs(), words, arguments.batch or 1, arguments.side)
    from .._bench.onnx_timing import time_layers

    inputs = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in feed.items()}
    return {"file": file, "device": device.name, "model": device.model, "inputs": inputs, **time_layers(model, feed)}


def _feed(inputs: Sequence[Argument], words: Sequence[str], batch: int, side: int | None) -> dict[str, Any]:
    """A word is an input's file, its shape as NAME=1x128, or the size of a named axis as AXIS=128."""
    names = [argument.name for argument in inputs]
    axes = list(dict.fromkeys(size for argument in inputs for size in argument.shape or () if isinstance(size, str)))
    sizes, files = {}, []
    for word in words:
        name, value = split(word, [*names, *axes])
        if name is None or not _SIZES.fullmatch(value):
            files.append(word)
            continue
        sizes[name] = [int(size) for size in re.findall(r"\d+", value)]
        if name not in names and (name not in axes or len(sizes[name]) > 1):
            raise ArgumentError(f"{word} is not the shape of an input, of {names}, nor the size of an axis, of {axes}")
    feed = read_inputs(files, names)
    for argument in inputs:
        given = feed[argument.name].shape if argument.name in feed else sizes.get(argument.name, ())
        pairs = zip(argument.shape or (), given, strict=False)
        sizes = {axis: [size] for axis, size in pairs if isinstance(axis, str)} | sizes
    missing = (argument for argument in inputs if argument.name not in feed)
    return dict.fromkeys(names) | feed | {each.name: _made_up(each, sizes, batch, side) for each in missing}


def _made_up(argument: Argument, sizes: Mapping[str, list[int]], batch: int, side: int | None) -> np.ndarray:
    """Floats are random. Anything else is 1, which is a valid token, length or mask."""
    from ..onnx._files import dtype_named

    if (shape := sizes.get(argument.name)) is None:
        if argument.shape is None:
            raise ArgumentError(
                f"the model does not give the shape of {argument.name!r}; add {argument.name}=1x3x224x224"
            )
        usual = [batch] + [side or (_SIDE if len(argument.shape) > 3 else _LENGTH)] * len(argument.shape)
        shape = [n if isinstance(n, int) else sizes.get(n or "", [usual[at]])[0] for at, n in enumerate(argument.shape)]
    dtype = dtype_named(argument.type)
    values = np.random.default_rng(0).standard_normal(shape, np.float32) if "float" in dtype else np.ones(shape)
    return np.asarray(values, numpy_dtype(dtype))


def show_model(found: dict[str, Any]) -> str:
    total = sum(layer["seconds"] * layer["repeats"] for layer in found["layers"])
    rows = [["layer", "shapes", "count", "algorithm", f"{'µs':>9}", "of all", "GFLOP/s"]]
    for layer in found["layers"]:
        seconds, rate = layer["seconds"], f"{layer['flops'] / layer['seconds'] / 1e9:7,.0f}" if layer["flops"] else ""
        figures = f"{seconds * 1e6:9.1f}", f"{seconds * layer['repeats'] / total:6.1%}", rate
        rows.append([layer["name"], layer["shapes"], layer["repeats"], layer["algorithm"], *figures])
    inputs = ", ".join(f"{name} {array['dtype']}{list(array['shape'])}" for name, array in found["inputs"].items())
    return (
        f"{found['file']} on {found['device']} ({found['model']}): {inputs or 'no inputs'}\n\n{table(rows)}\n\n"
        f"{found['seconds'] * 1e3:,.2f} ms a run, from inputs on the device. "
        f"The first took {found['first_seconds']:,.1f} s, to plan and compile."
    )
