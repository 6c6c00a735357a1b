"""Definitions of gathering by indices, and of its gradient."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values
from ...backend import FLOATS
from .problems import Take, TakeBackward


def _places(problem: Take | TakeBackward, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """Each index counted from the start, and whether it is in range."""
    (low, high), indices = problem.ranges()["indices"], values["indices"]
    inside = (low <= indices) & (indices <= high)
    return np.where(inside, indices, 0).astype(np.int64) % (high + 1), inside


def take(problem: Take, values: Values) -> Values:
    places, inside = _places(problem, values)
    return {"y": np.where(inside[:, None], values["x"][:, places], np.nan if problem.y.dtype in FLOATS else 0)}


def take_backward(problem: TakeBackward, values: Values) -> Values:
    (places, inside), dx = _places(problem, values), np.zeros(problem.dx.shape)
    counted = inside & (places != problem.frozen)
    np.add.at(dx.swapaxes(0, 1), places[counted], values["dy"].swapaxes(0, 1)[counted])
    return {"dx": dx}
