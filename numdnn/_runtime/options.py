"""Per-thread settings."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._errors import ArgumentError, ArgumentTypeError
from ..backend import Problem
from ..backend.problem import PRECISIONS
from . import registry


class Options(NamedTuple):
    backend: str | None = None
    algorithm: str | None = None
    precision: str = "default"
    tune: bool | None = None  # None leaves it to a framework's own flag.
    threads: int | None = None
    pinned: tuple[tuple[Problem, str], ...] = ()  # The exact candidate for each of these problems.
    passes: bool = True  # Whether a graph is fused and laid out anew. Tests turn it off, to compare.


class _Current(threading.local):
    def __init__(self) -> None:
        # These are not class attributes, which PyTorch 2.11's compiler would read in place of the thread's own.
        self.options = Options()
        self.recorder: Any = None  # The capture in progress.


current = _Current()


@contextmanager
def options(
    backend: str | None = None,
    algorithm: str | None = None,
    precision: str | None = None,
    tune: bool | None = None,
    threads: int | None = None,
) -> Iterator[None]:
    """Change how this thread's calls run inside a `with` block. None leaves a setting as it is.

    backend: ask only this backend; "reference" is the float64 NumPy definition.
    algorithm: force the first candidate whose name matches this prefix or glob, such as
        "gemm/mma". It is an error if nothing in a call matches, or if what matches does not fit.
    precision: "default" has float32's accuracy, and allows Winograd and products that are split for tensor cores;
        "strict" forbids both in convolutions and `matmul`; "tf32" allows rounding to TF32.
    tune: True times the candidates of each problem that the tuning record lacks, on scratch buffers,
        and records the fastest. False times nothing, whatever a framework's flag says. The record
        is used either way.
    threads: the most CPU threads to use.
    """
    given: dict[str, Any] = {
        "backend": backend,
        "algorithm": algorithm,
        "precision": precision,
        "tune": tune,
        "threads": threads,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        kind = {"tune": bool, "threads": int}.get(name, str)
        if type(value) is not kind:
            raise ArgumentTypeError(f"{name}={value!r} must be of type {kind.__name__}")
    if precision not in (None, *PRECISIONS):
        raise ArgumentError(f"precision={precision!r} must be one of {PRECISIONS}")
    if threads is not None and threads < 1:
        raise ArgumentError(f"threads={threads!r} must be at least 1")
    if backend is not None:
        registry.backend_named(backend)
    with changed(**changes):
        yield


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """As `options`, for any field of Options and with no checks."""
    outer = current.options
    current.options = outer._replace(**changes)
    try:
        yield
    finally:
        current.options = outer
