"""The oracle, which finds each problem's float64 definition, and a backend over it that is used only when named."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import numpy as np

from .. import backend as contract
from .._arrays.host import raw_view
from .._numbers import Values, decode, encode
from .._ops import part
from ..backend import Candidate, Device, Problem, Proposals
from ..backend.families import FEATURES
from ..backend.problem import fields_of, problem_kinds


def solve(problem: Problem, values: Values) -> Values:
    """The exact outputs of `problem`, from the values of its tensors by field name."""
    definition = getattr(part(problem.family, "reference"), problem.op)
    with np.errstate(all="ignore"):
        return {name: value for name, value in definition(problem, values).items() if name in problem.tensors}


class Backend(contract.Backend):
    kinds = ("cpu",)
    understands: ClassVar[Mapping[str, str]] = {
        op: fields_of(kind) + FEATURES.get(op, "") for op, kind in problem_kinds().items()
    }

    def propose(self, problem: Problem, device: Device) -> Proposals:
        step = partial(launch, problem)
        return [Candidate("reference", lambda planner: planner.launch(step, *problem.tensors.values()))]


def launch(problem: Problem, stream: int, *addresses: int) -> None:
    tensors = problem.tensors
    views = {name: raw_view(tensors[name], address) for name, address in zip(tensors, addresses, strict=True)}
    if getattr(problem, "is_copy", False):  # Float64 would lose a NaN's payload and the low bits of an int64.
        views["y"][...] = views["x"]
        return
    with np.errstate(all="ignore"):
        values = {name: decode(view, tensors[name].dtype) for name, view in views.items()}
        values |= {name: view.copy() for name, view in views.items() if view.dtype == np.int64}  # With all their bits.
        for name, result in solve(problem, values).items():
            total = result + values[name] if getattr(problem, "accumulate", False) else result
            views[name][...] = encode(total, tensors[name].dtype)
