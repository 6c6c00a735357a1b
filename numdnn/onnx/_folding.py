"""Folding: what does not depend on a model's inputs is computed once, on the host, by the problems' definitions."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.array import Array, wrap
from .._arrays.host import raw_view
from .._errors import UnsupportedError
from .._numbers import storage
from .._ops.memory import constant
from .._runtime import reference
from .._runtime.choosing import Task
from .._runtime.description import moved, relocate
from .._runtime.limits import Limit
from ..backend import Problem, Tensor
from ..backend.planner import Scratch
from ..backend.tensor import dense_strides

_CACHE_LINE = 64
_SMALL = 64  # Elements. No shape is longer.

# By their contents or their recipe, for as long as some plan has them.
_shared: weakref.WeakValueDictionary[Hashable, Known] = weakref.WeakValueDictionary()


class Known:
    """A buffer whose bytes are known when a plan is made. Plans share it, and so its packed forms."""

    def __init__(self, nbytes: int) -> None:
        memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
        self.address = memory.ctypes.data + -memory.ctypes.data % _CACHE_LINE
        self._arrays = {"cpu": wrap(Tensor((nbytes,), (1,), "uint8"), self.address, "cpu", memory, False, {})}

    def on(self, device: str) -> Array:
        if device not in self._arrays:
            self._arrays[device] = constant(self._arrays["cpu"], device)
        return self._arrays[device]


def known(values: Any) -> Tensor:
    """A constant with a copy of an array, a number or a list."""
    array = np.asarray(values)
    tensor = Tensor(array.shape, dense_strides(array.shape), array.dtype.name, constant=True)
    key = array.tobytes() if array.size <= _SMALL else object()
    if (buffer := _shared.get(key)) is None:
        _shared[key] = buffer = Known(array.nbytes)
        raw_view(tensor, buffer.address)[...] = array.view(storage(tensor.dtype))
    return replace(tensor, buffer=buffer)


class Folder:
    """Follows the problems of one graph, in order. `peek(name)` gives the whole of an input, as a constant."""

    def __init__(self, peek: Callable[[Any], Tensor]) -> None:
        self._peek = peek
        self._makers: dict[Hashable, list[Problem]] = defaultdict(list)
        self._varying: set[Hashable] = set()
        self._homes: dict[Hashable, Tensor] = {}

    def note(self, problem: Problem) -> None:
        tensors = problem.tensors
        varies = not all(map(self.is_constant, tensors.values()))
        for buffer in {tensor.buffer for name, tensor in tensors.items() if problem.writes(name)}:
            self._makers[buffer].append(problem)
            if varies:
                self._varying.add(buffer)

    def is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor.buffer, Known | Scratch) and tensor.buffer not in self._varying

    def values(self, tensor: Tensor) -> np.ndarray:
        """Its elements as they are stored. They may depend on inputs, but only through arrays as small as a shape."""
        if not tensor.size:
            return np.empty(tensor.shape, storage(tensor.dtype))
        if not isinstance(tensor.buffer, Known):
            tensor = moved(tensor, self._evaluated(tensor))
        buffer: Any = tensor.buffer
        return raw_view(tensor, buffer.address + tensor.offset, buffer, writable=False)

    def remaining(self, tasks: Iterable[Task]) -> list[Task]:
        """Those that a run needs for the caller's buffers, with constants in place of what the others make."""
        live: set[Hashable] = set()
        kept = []
        for problem, options in reversed(list(tasks)):
            tensors = problem.tensors
            written = [tensor for name, tensor in tensors.items() if problem.writes(name)]
            if any(tensor.buffer in live or not isinstance(tensor.buffer, Scratch) for tensor in written):
                own = {tensor.buffer for tensor in written}
                read = [t for t in tensors.values() if isinstance(t.buffer, Scratch) and t.buffer not in own]
                homes = {tensor.buffer: self._evaluated(tensor) for tensor in read if self.is_constant(tensor)}
                live.update(tensor.buffer for tensor in read if tensor.buffer not in homes)
                kept.append(Task(relocate(problem, homes) if homes else problem, options))
        return kept[::-1]

    def _evaluated(self, tensor: Tensor) -> Tensor:
        """A constant that starts where its buffer does."""
        pending = [tensor]
        while pending:
            last = pending[-1]
            if (buffer := last.buffer) in self._homes:
                pending.pop()
                continue
            problems = self._makers.get(buffer, [])
            if not self.is_constant(last) and any(t.size > _SMALL for t in (last, *_tensors(problems))):
                raise UnsupportedError("it needs values that are computed at run time, where numdnn needs constants")
            if not isinstance(buffer, Scratch):
                self._homes[buffer] = self._peek(buffer)
            elif waiting := [t for t in _read(problems, buffer) if t.buffer not in self._homes]:
                pending += waiting
            else:
                self._homes[buffer] = _home(self._compute(buffer, problems))
        return self._homes[tensor.buffer]

    def _compute(self, buffer: Scratch, problems: list[Problem]) -> Known:
        homes = {tensor.buffer: self._homes[tensor.buffer] for tensor in _read(problems, buffer)}
        problems = [relocate(problem, homes) for problem in problems]
        places = [
            (t.buffer if isinstance(t.buffer, Known) else t.buffer is buffer, t.offset) for t in _tensors(problems)
        ]
        if (result := _shared.get(key := (*problems, *places))) is None:
            memories = {t.buffer: Known(t.buffer.nbytes) for t in _tensors(problems) if isinstance(t.buffer, Scratch)}
            for problem in problems:
                _solve(problem, memories)
            _shared[key] = result = memories[buffer]
        return result


def _solve(problem: Problem, memories: dict[Any, Known]) -> None:
    tensors: dict[str, Any] = problem.tensors
    addresses = {name: memories.get(t.buffer, t.buffer).address + t.offset for name, t in tensors.items()}
    for name, (low, high) in problem.ranges().items():
        Limit(name, tensors[name], low, high, f"from {low} to {high}").check(0, addresses[name])
    reference.launch(problem, 0, *addresses.values())


def _home(buffer: Known) -> Tensor:
    return Tensor((), (), "uint8", constant=True, buffer=buffer)


def _tensors(problems: list[Problem]) -> list[Tensor]:
    return [tensor for problem in problems for tensor in problem.tensors.values()]


def _read(problems: list[Problem], written: Hashable) -> list[Tensor]:
    """What they need first."""
    inputs = (t for problem in problems for name, t in problem.tensors.items() if not problem.writes(name))
    return [tensor for tensor in inputs if tensor.buffer is not written and not isinstance(tensor.buffer, Known)]
