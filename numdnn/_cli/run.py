"""Run an ONNX file on arrays that NumPy has saved.

    numdnn run model.onnx input_ids=tokens.npy attention_mask=mask.npy --output results.npz

A model's only input needs no NAME, and nor does a .npz file whose arrays have the inputs' names.
The output has each result under its name. bfloat16 is written as float32.
"""

from __future__ import annotations

import argparse
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .._config import typed_path
from .._errors import ArgumentError
from .models import load_model, read_inputs, split
from .output import table
from .workload import chosen_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add("inputs", nargs="*", metavar="NAME=FILE.npy")
    add("--output", required=True, metavar="FILE.npz", help="it is replaced once the run has succeeded")
    add("--device", help="cpu, cuda or cuda:1 (default: a GPU if there is one)")


def run(arguments: argparse.Namespace) -> int:
    output = Path(os.path.realpath(typed_path(arguments.output)))
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ArgumentError(f"--output {arguments.output} must be a file, in a folder that exists")
    model = load_model(arguments.model, chosen_device(arguments.device).name)
    names = [argument.name for argument in model.get_inputs()]
    feed = read_inputs(arguments.inputs, names)
    for file in (arguments.model, *(split(word, names)[1] for word in arguments.inputs)):
        if output.exists() and output.samefile(typed_path(file)):
            raise ArgumentError(f"--output {arguments.output} would overwrite {file}")
    results = dict(zip((argument.name for argument in model.get_outputs()), model.run(None, feed), strict=True))
    _save(results, output)
    print(table([[name, result.dtype, result.shape] for name, result in results.items()]))
    return 0


def _save(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """`np.savez` has keywords of its own, which an output might be named as."""
    part = path.with_name(f".numdnn-{os.getpid()}.part")
    try:
        with zipfile.ZipFile(part, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
        part.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        part.unlink(missing_ok=True)
