"""The bound of a Chain: the error of its link, with that one's rounding, passes through the Expr."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values, rounded
from ...backend import Problem
from ...testing._terms import Terms
from .. import part
from .problems import Chain
from .reference import of_first, of_then, parted, solve


def chain(problem: Chain, terms: Terms) -> Values:
    def solved(own: Problem, values: Values, errors: Values) -> tuple[Values, Values]:
        results = solve(own, values)
        bound = getattr(part(own.family, "bounds"), own.op)
        return results, bound(own, terms._replace(values=values, errors=errors, results=results))

    first = solved(problem.first, of_first(terms.values), of_first(terms.errors))
    (_, link), (others, error) = (parted(problem, outputs) for outputs in first)
    low, link, high = (rounded(link + side * error, problem.link.dtype) for side in (-1, 0, 1))
    error = np.maximum(high - link, link - low)
    return others | solved(problem.then, of_then(problem, terms.values, link), of_then(problem, terms.errors, error))[1]
