"""What `bench` and `tune` work on: problems from a log, or else a network."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from .._bench.networks import NETWORKS
from .._errors import ArgumentError, Error
from .._runtime.registry import device_name, device_named, devices
from ..backend import Device, Problem
from .logs import read_words

_GPU_BATCH, _SIDE = 32, 224


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_workload(parser: argparse.ArgumentParser, default_network: str, others: str = "") -> None:
    add = parser.add_argument
    logs = "a line of NUMDNN_LOG, a file of them, or - for standard input"
    add("problem", nargs="*", metavar="LINE|FILE", help=logs + others)
    add("--network", choices=NETWORKS, help=f"default: {default_network}")
    add("--device", help="cpu, cuda or cuda:1 (default: the line's, else a GPU if there is one)")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: float32 on the CPU, float16 on a GPU")
    add("--batch", type=_positive, help=f"default: 1 on the CPU, {_GPU_BATCH} on a GPU")
    add("--side", type=_positive, help=f"of the images (default: {_SIDE})")
    add("--json", action="store_true", help="print JSON, with times in seconds")


def network_settings(arguments: argparse.Namespace) -> tuple[Device, str, int, int]:
    """The device, dtype, batch and side."""
    device = chosen_device(arguments.device)
    dtype, batch = ("float32", 1) if device.name == "cpu" else ("float16", _GPU_BATCH)
    return device, arguments.dtype or dtype, arguments.batch or batch, arguments.side or _SIDE


def logged_problems(arguments: argparse.Namespace) -> list[tuple[Problem, Device]]:
    for option in ("network", "dtype", "batch", "side"):
        if getattr(arguments, option) is not None:
            raise ArgumentError(f"--{option} does not apply to NUMDNN_LOG's lines, which have their shapes and types")
    lines = read_words(arguments.problem)
    return list(dict.fromkeys((line.problem, chosen_device(arguments.device or line.device)) for line in lines))


@contextlib.contextmanager
def blaming(deed: str) -> Iterator[None]:
    """A line may have been edited, or a size be beyond memory, and a backend or NumPy may then raise anything."""
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:
        raise Error(f"cannot {deed}: {type(error).__name__}: {error}") from error


def chosen_device(name: str | None) -> Device:
    return device_named(device_name(name or next((name for name in devices() if name != "cpu"), "cpu")))
