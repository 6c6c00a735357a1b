"""Compiling several kernels side by side. Numba compiles under one lock, so that takes processes.

A worker is a new interpreter that imports numdnn and a backend, and nothing of the host program. It lives
no longer than the call that started it. It only saves time: what it fails to do, the caller does.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from . import cache
from ._compiling import has_compiled, interrupt_deferred
from .cache import Recipe

_KERNELS_IN_A_START = 3  # A process that has a compiler loaded makes about so many while a worker starts.

# The packages come from where the caller has them, which need not be on its path.
_PROGRAM = """
import gc, importlib.util, os, select, sys, threading
from multiprocessing.connection import Connection

def end_with_the_caller():
    hangup = select.poll()
    hangup.register(0, select.POLLRDHUP)
    hangup.poll()
    os._exit(0)

threading.Thread(target=end_with_the_caller, daemon=True).start()
gc.set_threshold(200_000)
caller = Connection(0)
sys.path[:], sys.dont_write_bytecode, packages = caller.recv()
for name, origin in packages.items():
    spec = importlib.util.spec_from_file_location(name, origin)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
while True:
    caller.send(caller.recv()())
"""


class _Worker:
    def __init__(self, packages: dict[str, str | None]) -> None:
        import subprocess
        from multiprocessing.connection import Pipe

        self._pipe, theirs = Pipe()
        with theirs:
            # In a session of its own it gets no Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self._greeting = ([os.path.abspath(folder) for folder in sys.path], sys.dont_write_bytecode, packages)
        self._thread: threading.Thread | None = None

    def start(self, pending: deque[Recipe], advance: Callable[[], object]) -> None:
        thread = threading.Thread(target=self._serve, args=(pending, advance), name="numdnn compiler")
        thread.start()
        self._thread = thread

    def _serve(self, pending: deque[Recipe], advance: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):  # The caller compiles that kernel again, and so gets its error.
            self._pipe.send(self._greeting)
            _take_from(pending, self._call, advance)

    def _call(self, build: Callable[[], Any]) -> Any:
        self._pipe.send(build)
        return self._pipe.recv()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.join()
        self._pipe.close()


def compile_together(recipes: Iterable[Recipe], jobs: int, advance: Callable[[], object]) -> None:
    """Make the recipes' code ready for `machine_code` in up to `jobs` processes, of which this is one."""
    every = list({recipe.key: recipe for recipe in recipes}.values())
    pending, workers = deque(every), []
    try:
        with interrupt_deferred(), contextlib.suppress(OSError, RuntimeError):  # There may be no room for more.
            for _ in range(_workers_for(len(every), jobs)):
                workers.append(_Worker(_packages_of(every)))
                workers[-1].start(pending, advance)
        _take_from(pending, lambda build: build(), advance)
        for worker in workers:
            worker.join()
    finally:
        pending.clear()
        with interrupt_deferred():
            for worker in workers:
                worker.end()
    for recipe in every:  # What another program was compiling, or a worker failed at.
        if cache.prepare(recipe, lambda build: build(), wait=True):
            advance()


def _take_from(pending: deque[Recipe], call: Callable[[Callable[[], Any]], Any], advance: Callable[[], object]) -> None:
    while True:
        try:
            recipe = pending.popleft()
        except IndexError:
            return
        if cache.prepare(recipe, call, wait=False):
            advance()


def _workers_for(kernels: int, jobs: int) -> int:
    """In a program that embeds Python, or is frozen, `sys.executable` is the program itself."""
    if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").startswith("python"):
        return 0
    head_start = _KERNELS_IN_A_START if has_compiled() else 0
    return min(jobs - 1, kernels - 1 - head_start)


def _packages_of(recipes: Iterable[Recipe]) -> dict[str, str | None]:
    modules = [__name__, *(getattr(recipe.build, "func", recipe.build).__module__ for recipe in recipes)]
    tops = (module.partition(".")[0] for module in modules)
    return {top: sys.modules[top].__file__ for top in tops if top != "__main__"}
