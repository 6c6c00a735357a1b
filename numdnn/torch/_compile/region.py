"""Region: what AOTAutograd calls in place of a graph. It finds or makes the Program for a call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._runtime import state
from .lowering import Lowering
from .program import Program
from .settings import Settings
from .sizes import Sizes
from .traced import Traced

MOST_PROGRAMS = 64  # For one graph. Those that were used least lately go first.
_TOP_LEVEL = 63  # Of PyTorch's old `vmap`, which does not tell those of a tensor.


class _Witness(threading.local):
    calls: list[Any] | None = None  # While `explain` listens: each program, and copies of the inputs that it updates.


witness = _Witness()


def _boxed(function: Callable[..., Any]) -> Any:
    """Tell AOTAutograd to pass one list, which the function may empty."""
    vars(function)["_boxed_call"] = True
    return function


def _is_batched(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(value)


def _in_turn(run: Callable[[list[Any]], list[Any]], inputs: list[Any], level: int = _TOP_LEVEL) -> list[Any]:
    """Under `is_grads_batched`, a backward pass for each item. At a level that it lacks, a tensor's batch is empty."""
    batches = {at: torch._remove_batch_dim(x, level, 0, 0) for at, x in enumerate(inputs) if _is_batched(x)}
    if not batches:
        return run(inputs)
    if not (batches := {at: batch for at, batch in batches.items() if len(batch)}):
        return _in_turn(run, inputs, level - 1)
    items = (dict(zip(batches, item, strict=True)) for item in zip(*batches.values(), strict=True))
    passes = [_in_turn(run, [item.get(at, x) for at, x in enumerate(inputs)], level - 1) for item in items]
    columns = zip(*passes, strict=True)
    return [None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level) for each in columns]


class Region:
    def __init__(self, traced: Traced, fixed: Mapping[str, Any]) -> None:
        self._traced, self._fixed = traced, fixed
        self._readers = list(traced.symbols.values())
        self._program = functools.lru_cache(MOST_PROGRAMS)(self._plan)

    @_boxed
    def forward(self, inputs: list[Any]) -> list[Any]:
        program = self._program(Settings.now(), *[read(inputs) for read in self._readers])
        if witness.calls is not None:
            witness.calls.append((program, [(inputs[at], inputs[at].detach().clone()) for at in self._traced.updated]))
        return program.forward(inputs)

    @_boxed
    def backward(self, inputs: list[Any]) -> list[Any]:
        """Of a joined Region, or of one whose only graph is a backward one."""
        if self._traced.backward is None:
            return _in_turn(self.forward, inputs)
        if any(map(_is_batched, inputs[len(inputs) - len(self._traced.tangents) :])):
            return _in_turn(Program.backward, inputs)
        return Program.backward(inputs)

    def _plan(self, settings: Settings, *values: int) -> Program:
        traced, settings = self._traced, settings.resolved(self._fixed, self._traced.device)
        sizes = Sizes(dict(zip(traced.symbols, values, strict=True)), traced.device)
        if traced.device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # Nothing can be timed.
            settings = settings._replace(options=settings.options._replace(tune=False))
        with state.lock, _disable_current_modes():
            return Program(Lowering(traced, sizes, settings), traced.guarded)
