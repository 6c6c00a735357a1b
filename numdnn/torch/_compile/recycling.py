"""Host memory that is used again in the next step.

PyTorch hands large CPU tensors back to the system when they die. Faulting those pages in again, as zeros, takes up to
half of a training step. Spare pages are offered to the system, which takes them only if it runs short. Even the offer
costs up to a tenth of a step, so while steps follow one another a thread makes it every few seconds.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
import weakref
from collections import deque

import numpy as np
import torch

from ..._arrays.library import Allocator
from ..._runtime import state
from ...backend import ITEMSIZES

HUGE_PAGE = 2 << 20

_SLACK = 2  # A long-lived tensor takes no chunk that is over so many times its size.
_PATIENCE = 2.0  # Seconds between offers.


class Recycler:
    """Chunks of memory, each lent to one tensor at a time. It holds at most twice the most that was in use."""

    def __init__(self) -> None:
        self._returned: deque[mmap.mmap] = deque()  # A tensor may die at any moment, and so takes no lock.
        self._spare: list[mmap.mmap] = []  # The oldest first.
        self._lent = self._peak = 0
        self._watcher: threading.Thread | None = None
        self._was_used = False  # Since the last offer.

    @property
    def nbytes(self) -> int:
        """All that it holds, lent or spare."""
        return self._lent + sum(map(len, self._spare))

    def allocator(self, size: int, dtype: str, otherwise: Allocator, brief: bool = False) -> Allocator:
        """Of a vector. One that is `brief` may take a chunk of any size, since it soon gives that back."""
        nbytes, kind = size * ITEMSIZES[dtype], getattr(torch, dtype)

        def allocate() -> tuple[torch.Tensor, int]:
            try:
                chunk = self._take(nbytes + -nbytes % HUGE_PAGE, brief)
            except OSError:
                return otherwise()  # It finds the room that the spare chunks had, or raises PyTorch's error.
            lease = np.frombuffer(chunk, np.uint8, nbytes)
            weakref.finalize(lease, _give_back, chunk, weakref.ref(self)).atexit = False
            tensor = torch.frombuffer(lease, dtype=kind)
            return tensor, tensor.data_ptr()

        return allocate if nbytes >= HUGE_PAGE // _SLACK else otherwise

    def _take(self, nbytes: int, brief: bool) -> mmap.mmap:
        with state.lock:
            self._collect()
            self._keep_watch()
            fitting = [one for one in self._spare if nbytes <= len(one) and (brief or len(one) <= _SLACK * nbytes)]
            if fitting:
                self._spare.remove(chunk := min(reversed(fitting), key=len))
            else:
                chunk = self._mapped(nbytes)
            self._lent += len(chunk)
            self._peak = max(self._peak, self._lent)
            return chunk

    def _collect(self) -> None:
        while self._returned:
            self._spare.append(self._returned.popleft())
            self._lent -= len(self._spare[-1])

    @property
    def _is_watched(self) -> bool:
        return (watcher := self._watcher) is not None and watcher.is_alive()  # A forked child has no such thread.

    def _keep_watch(self) -> None:
        self._was_used = True
        if not self._is_watched:
            self._watcher = threading.Thread(target=_watch, args=[weakref.ref(self)], name="numdnn memory", daemon=True)
            with contextlib.suppress(RuntimeError):  # Without it, each chunk is offered as it comes back.
                self._watcher.start()

    def _offer(self) -> bool:
        """Returns whether the watch goes on."""
        with state.lock:
            was_used, self._was_used = self._was_used, False
            self._watcher = self._watcher if was_used else None
            self._collect()
            for chunk in self._spare:
                _advise(chunk, mmap.MADV_FREE)
            return was_used

    def _mapped(self, nbytes: int) -> mmap.mmap:
        while self.nbytes + nbytes > 2 * max(self._peak, self._lent + nbytes):
            del self._spare[0]
        try:
            chunk = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        except OSError:
            self._spare.clear()
            raise
        _advise(chunk, mmap.MADV_HUGEPAGE)
        return chunk


def _advise(chunk: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # It is only a hint.
        chunk.madvise(advice)


def _give_back(chunk: mmap.mmap, home: weakref.ref[Recycler]) -> None:
    if pool := home():
        if not pool._is_watched:
            _advise(chunk, mmap.MADV_FREE)
        pool._returned.append(chunk)


def _watch(home: weakref.ref[Recycler]) -> None:
    while True:
        time.sleep(_PATIENCE)
        if not ((pool := home()) and pool._offer()):
            return
        del pool  # Or it would live on.


_shared: weakref.WeakValueDictionary[None, Recycler] = weakref.WeakValueDictionary()


def recycler() -> Recycler:
    """The one that all programs share. It goes, with its memory, when the last of them does."""
    return _shared.setdefault(None, Recycler())
