"""The bounds of group norm and its gradient."""

from ..._numbers import Values
from ...testing._terms import Terms
from ..norm.bounds import forward_errors, gradient_errors
from .problems import GroupNorm, GroupNormBackward
from .reference import groups_of


def group_norm(problem: GroupNorm, terms: Terms) -> Values:
    return forward_errors(groups_of(problem), terms, problem.activation)


def group_norm_backward(problem: GroupNormBackward, terms: Terms) -> Values:
    return gradient_errors(groups_of(problem), terms, problem.activation)
