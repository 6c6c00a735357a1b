"""The thread pool's memory and threads. What they do is compiled, from `workers_kernels.py`."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping

from numdnn import DeviceError

from . import loader, system
from .variants import Target

# The pool is an array of records of int64 words: one for the job, and then one for each worker.
# Worker 0 is the calling thread. Words that different threads write are on different cache lines.
RECORD = 48
BUSY, KERNEL, ADDRESSES, CONSTANTS, WORKERS, CHUNK, FLOAT_MODE = range(7)  # The job's words.
SEM_WAIT, SEM_POST, SCHED_YIELD = range(16, 19)  # The job's record also holds these addresses.
CALLER, WORKER, THREAD_NUMBER, TEAM_SIZE = range(19, 23)  # And these, if the threads are OpenMP's.
STATE, POOL, NUMBER, SEMAPHORE, NEXT, END = 0, 1, 2, 8, 32, 33  # A worker's words.
IDLE, ASLEEP, INVITED, WORKING, DISMISSED = range(5)  # A worker's states.

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)

_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


def codes(target: Target) -> list[loader.Code]:
    """The caller's function, the workers', and the one that makes the members of an OpenMP team into those."""
    return [loader.Code(f"workers.{role}", (), target) for role in ("caller", "worker", "member")]


class ThreadPool:
    """Up to `size` workers, of which the caller is one. The others start when a job first needs them.

    `run(address, program, length, buffers)` returns when every launch of the program is done.
    """

    def __init__(self, size: int, target: Target) -> None:
        caller, self._worker = map(loader.entry_point, codes(target)[:2])
        self._size = size
        self.run: Callable[..., None] = _RUN(caller)
        self.address = system.permanent_memory(8 * RECORD * (size + 1))
        self._words = (ctypes.c_int64 * (RECORD * (size + 1))).from_address(self.address)
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Begin with no threads and no job, as is so in the child of a fork."""
        ctypes.memset(self._words, 0, ctypes.sizeof(self._words))
        for word, name in ((SEM_WAIT, "sem_wait"), (SEM_POST, "sem_post"), (SCHED_YIELD, "sched_yield")):
            self._words[word] = system.function_address(name)
        self.started = 1
        self._lock = threading.Lock()

    def start(self, workers: int) -> None:
        with self._lock:
            for number in range(self.started, workers):
                record = self._enrol(number)
                self.started = number + 1  # First, so that Ctrl-C cannot lead to two threads on one record.
                try:
                    system.start_thread(self._worker, record)
                except DeviceError:
                    self.started = number
                    raise

    def lend(self, functions: Mapping[int, int]) -> None:
        """Make ready for threads that another library starts. `functions` gives the addresses that they need."""
        for word, address in functions.items():
            self._words[word] = address
        for number in range(1, self._size):
            self._enrol(number)

    def _enrol(self, number: int) -> int:
        """Fill in a worker's record, and return its address."""
        record = RECORD * (number + 1)
        self._words[record + POOL], self._words[record + NUMBER] = self.address, number
        system.make_semaphore(self.address + 8 * (record + SEMAPHORE))
        return self.address + 8 * record


def _reset_pools() -> None:
    for pool in _pools:
        pool.reset()


os.register_at_fork(after_in_child=_reset_pools)
