"""The definition of a Chain: its two problems in turn."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values, rounded
from ...backend import Problem
from .. import part
from .problems import LINKS, Chain


def chain(problem: Chain, values: Values) -> Values:
    others, link = parted(problem, solve(problem.first, of_first(values)))
    return others | solve(problem.then, of_then(problem, values, rounded(link, problem.link.dtype)))


def solve(problem: Problem, values: Values) -> Values:
    results = getattr(part(problem.family, "reference"), problem.op)(problem, values)
    return {name: value for name, value in results.items() if name in problem.tensors}


def of_first(values: Values) -> Values:
    return {name.removeprefix("first."): value for name, value in values.items() if name.startswith("first.")}


def of_then(problem: Chain, values: Values, link: np.ndarray) -> Values:
    inputs = [link, *(values[f"inputs.{place}"] for place in range(len(problem.inputs)))]
    return {f"inputs.{place}": value for place, value in enumerate(inputs)}


def parted(problem: Chain, outputs: Values) -> tuple[Values, np.ndarray]:
    """The outputs of `first`: the others by their names in the Chain, and the link."""
    link = LINKS[problem.first.op]
    others = {f"first.{name}": value for name, value in outputs.items() if name != link}
    return others, outputs[link].reshape(problem.shape)
