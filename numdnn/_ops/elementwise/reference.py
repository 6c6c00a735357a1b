"""Definitions of the problems that treat each element alone."""

import numpy as np

from ..._numbers import Values
from . import activations
from .problems import Activate, ActivateBackward, Transform, Zero


def transform(problem: Transform, values: Values) -> Values:
    return {"y": values["x"] * problem.scale}


def zero(problem: Zero, values: Values) -> Values:
    return {"y": np.zeros(problem.y.shape)}


def activate(problem: Activate, values: Values) -> Values:
    return {"y": activations.value(problem.activation, values["x"])}


def activate_backward(problem: ActivateBackward, values: Values) -> Values:
    return {"dx": activations.gradient(problem.activation, values["dy"], values["x"])}
