"""Compiling what plans lack: how many processes may share that, and its progress on a terminal."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from collections.abc import Sequence

from .._log import is_logging
from ..backend import Recipe
from ..backend._workers import compile_together
from . import registry

_MOST_JOBS = 8  # Each holds Numba and LLVM, in about 200 MB.


def compile_missing(recipes: Sequence[Recipe], threads: int | None = None) -> None:
    """`threads` is the caller's limit, if there is one."""
    total, counts = len({recipe.key for recipe in recipes}), itertools.count()
    shown = total > 1 and sys.stderr is not None and sys.stderr.isatty() and not is_logging()

    def show() -> None:
        if shown:  # The cursor goes back, so that any other line replaces this one.
            print(f"numdnn: compiled {next(counts)} of {total} kernels\x1b[K\r", end="", file=sys.stderr, flush=True)

    try:
        show()
        compile_together(recipes, jobs(threads) if total > 1 else 1, show)
    finally:
        if shown:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def jobs(threads: int | None = None) -> int:
    """NUMDNN_COMPILE_JOBS, or else the CPU's threads, which heed the affinity mask and a container's quota."""
    if text := os.environ.get("NUMDNN_COMPILE_JOBS", "").strip():
        if text.isdecimal() and int(text) > 0:
            return int(text)
        warnings.warn(f"NUMDNN_COMPILE_JOBS={text!r} is ignored, because it is no positive integer", stacklevel=2)
    cores = len(os.sched_getaffinity(0))
    try:
        cores = min(cores, int(registry.backends()["cpu"].describe()["threads"]))
    except Exception:  # There may be no such backend, or it may be a plug-in.
        cores = min(cores, 2)
    return min(cores, threads or cores, _MOST_JOBS)
