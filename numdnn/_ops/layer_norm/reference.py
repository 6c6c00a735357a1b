"""Definitions of layer and RMS normalisation, and their gradients."""

import numpy as np

from ..._numbers import Values
from ...backend import IDENTITY
from ..norm.reference import Sets
from .problems import LayerNorm, LayerNormBackward

ROWS = Sets(lambda array: array.mean(1), lambda statistic: statistic[:, None])


def layer_norm(problem: LayerNorm, values: Values) -> Values:
    x = values["x"]
    mean, variance = (np.zeros(len(x)), ROWS.means(x**2)) if problem.mean is None else ROWS.moments(x)
    return ROWS.forward(values, mean, variance, problem.eps, IDENTITY)


def layer_norm_backward(problem: LayerNormBackward, values: Values) -> Values:
    return ROWS.backward(values, IDENTITY)
