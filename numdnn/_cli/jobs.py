"""Sharing work that compiles among processes."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .._errors import ArgumentError, DeviceError

R = TypeVar("R")


def check_jobs(jobs: int) -> None:
    if jobs < 1:
        raise ArgumentError(f"--jobs {jobs} must be at least 1")


def share(function: Callable[..., R], work: Sequence[tuple[Any, ...]], jobs: int) -> Iterator[R]:
    """`function(*item)` for each item of `work`, as they finish."""
    if jobs == 1:
        yield from (function(*item) for item in work)
        return
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    # The reference's matrix products would take every core, and so would compiling.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMDNN_COMPILE_JOBS"):
        os.environ.setdefault(name, "1")
    # Neighbouring items share kernels, so the jobs start far apart, and seldom wait for the same one.
    part = -(-len(work) // jobs)
    spread = [item for start in range(part) for item in work[start::part]]
    # A GPU's context does not survive a fork. Ctrl-C ends the jobs at once, with no traceback from each.
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        for future in as_completed([pool.submit(function, *item) for item in spread]):
            yield future.result()
    except BrokenExecutor:
        raise DeviceError("a job crashed; run again with --jobs 1 and NUMDNN_LOG=1 to see on which problem") from None
    finally:
        pool.shutdown(cancel_futures=True)
