"""Graph: problems over buffers, in the order in which they run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from .._ops.chain.problems import Chain
from .._runtime.choosing import Task
from ..backend import Device, Problem

_FUSED = ("residual", "activation", "epilogue", "accumulate")


class Stage(NamedTuple):
    """Tasks that run together. Between two stages something else does, such as a framework's own op."""

    tasks: Sequence[Task]
    readable: Collection[Hashable] = frozenset()  # The caller's buffers that it may read, beyond those it does.


class Graph(NamedTuple):
    """A Scratch buffer is the graph's own: a pass may remove it, lay it out anew, or put it inside another.

    Any other buffer is the caller's. It keeps its layout, and each write to it stays in its stage.
    """

    stages: Sequence[Stage]
    device: Device
    aliases: Sequence[Collection[Hashable]] = ()  # Sets of the caller's buffers that may share memory.


def title_of(problem: Problem) -> str:
    """Its op, and what is fused into it."""
    if isinstance(problem, Chain):
        return f"{title_of(problem.first)} + {problem.then.op}"
    fused = [str(value) if name == "activation" else name for name, value in problem.used_fields() if name in _FUSED]
    return " + ".join([problem.op, *fused])
