"""Borrowing the threads of GNU OpenMP, where the program has loaded it, as PyTorch does.

They spin for milliseconds after each of its parallel loops, and workers of our own would have to
share the cores with them.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading

from . import loader, system
from .variants import Target
from .workers import CALLER, TEAM_SIZE, THREAD_NUMBER, WORKER, ThreadPool, codes

_LIBRARY = "libgomp.so.1"
_SOFT_PAUSE = 1

_teams: dict[tuple[int, Target], Team] = {}


class Team:
    """The main thread's team, whose members are a pool's workers for the length of one program."""

    def __init__(self, library: ctypes.CDLL, size: int, target: Target) -> None:
        self.size, self._pool = size, ThreadPool(size, target)
        self._owner = threading.main_thread().ident
        self._parallel, self._max_threads = library.GOMP_parallel, library.omp_get_max_threads
        self._parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        caller, worker, self._member = map(loader.entry_point, codes(target))
        number, count = (system.function_address(f"omp_get_{name}", library) for name in ("thread_num", "num_threads"))
        self._pool.lend({CALLER: caller, WORKER: worker, THREAD_NUMBER: number, TEAM_SIZE: count})
        # In a child, OpenMP would wait for ever for the threads that the parent has started.
        os.register_at_fork(
            before=lambda: self._owner and library.omp_pause_resource_all(_SOFT_PAUSE), after_in_child=self._disown
        )

    def _disown(self) -> None:
        self._owner = None

    def is_available(self) -> bool:
        """Another thread would get a team of its own, and another size would end or start threads."""
        return threading.get_ident() == self._owner and self._max_threads() == self.size

    def header(self, program: bytes) -> bytes:
        """What `run` takes before the buffers. It is valid while `program` lives."""
        address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
        return struct.pack("3Q", self._pool.address, address, len(program) // 8)

    def run(self, header: bytes, buffers: bytes) -> None:
        self._parallel(self._member, header + buffers, self.size, 0)


def team(size: int, target: Target) -> Team | None:
    """The team of this size, if the process has OpenMP and may use it."""
    library = None if (size, target) in _teams else system.loaded_library(_LIBRARY)
    if library and hasattr(library, "omp_pause_resource_all") and system.is_no_fork():
        _teams[size, target] = Team(library, size, target)
    return _teams.get((size, target))
