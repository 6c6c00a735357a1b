"""Definitions of group normalisation and its gradients."""

import numpy as np

from ..._numbers import Values
from ..norm.reference import Sets
from .problems import GroupNorm, GroupNormBackward


def groups_of(problem: GroupNorm | GroupNormBackward) -> Sets:
    (batch, groups), channels = problem.mean.shape, problem.x.shape[1]
    return Sets(
        lambda array: np.ascontiguousarray(array).reshape(batch, groups, -1).mean(-1),
        lambda statistic: np.repeat(statistic, channels // groups, 1)[..., None, None, None],
    )


def group_norm(problem: GroupNorm, values: Values) -> Values:
    groups = groups_of(problem)
    return groups.forward(values, *groups.moments(values["x"]), problem.eps, problem.activation)


def group_norm_backward(problem: GroupNormBackward, values: Values) -> Values:
    return groups_of(problem).backward(values, problem.activation)
