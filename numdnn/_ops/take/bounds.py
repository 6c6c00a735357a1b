"""A copy is exact, and the gradient is a plain sum."""

from ..._numbers import Values
from ...testing._terms import Terms, positive_sum
from .problems import Take
from .reference import take as gathered

take_backward = positive_sum


def take(problem: Take, terms: Terms) -> Values:
    return gathered(problem, terms.values | {"x": terms.errors["x"]})
