"""A third-party backend with one op, which works beside numdnn's own. docs/backends.md explains it.

pip install ./examples/backend
numdnn check softmax --backend online
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import ClassVar

from numdnn import backend
from numdnn.backend import Candidate, Device, Planner, Problem, Proposals, Refusal
from numdnn.backend.problems.softmax import Softmax


class Backend(backend.Backend):
    kinds = ("cpu", "cuda")  # It owns no device: numdnn's backends allocate, and run the plans.
    priority = 1  # Ahead of those, which still get whatever is refused here.
    understands: ClassVar[Mapping[str, str]] = {"softmax": "x y"}  # Without `log`, so log_softmax never comes.

    def propose(self, problem: Problem, device: Device) -> Proposals:
        assert isinstance(problem, Softmax)
        if problem.x.dtype not in ("float32", "float64"):
            return [Refusal("online", f"Numba has no arrays of {problem.x.dtype}")]
        return [Candidate("online/scalar", partial(_build, problem))]


def _build(problem: Softmax, planner: Planner) -> None:
    """Every program loads every backend, so a kernel, and Numba with it, is imported only when it is needed."""
    import_module(".cpu" if planner.device.name == "cpu" else ".cuda", __name__).build(problem, planner)
