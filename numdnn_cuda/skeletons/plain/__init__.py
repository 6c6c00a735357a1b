"""Planning the plain kernels, which are the last candidate for float32 and the only one for float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal, Tensor

from ...arguments import as_numba_would
from ...gpu import launch
from ...kernel import Kernel
from ..blocking import ceil_div

_THREADS = 128
_MOST_BLOCKS = 1 << 20  # Beyond so many, a thread makes several results.


def ending_plainly(problem: Problem, tiled: Proposals, build: Callable[[Any, Planner], None]) -> Proposals:
    """All the proposals of a family, whose faster algorithms are `tiled`."""
    dtype = problem.tensors[problem.outputs[0]].dtype
    if dtype != "float64":
        yield from tiled
    if dtype in ("float32", "float64"):
        yield Candidate("plain", partial(build, problem))
    else:
        yield Refusal("plain", "needs float32 or float64")


def launch_plainly(plan: Planner, name: str, results: Tensor, *arguments: Any) -> None:
    """Give a thread to each of `results`."""
    blocks = min(ceil_div(results.size, _THREADS), _MOST_BLOCKS)
    launch(plan, Kernel(name, (), _THREADS), blocks, *as_numba_would(arguments))
