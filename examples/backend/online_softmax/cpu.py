"""Softmax in two passes: the first finds the maximum and the sum together."""

import math

import numpy as np
from numba import njit

from numdnn.backend import Planner
from numdnn.backend.problems.softmax import Softmax
from numdnn.language.cpu import launch


@njit(error_model="numpy")
def softmax(item: int, x: np.ndarray, y: np.ndarray) -> None:
    """Over the middle of three axes, with an item for each row. `y` may be `x`. The calls of `exp` bound its speed."""
    outer, inner = divmod(item, x.shape[2])
    row, peak, total = x[outer, :, inner], -math.inf, 0.0
    for value in row:
        if value > peak:  # The sum so far was relative to the old maximum.
            peak, total = value, total * math.exp(peak - value)
        if value != -math.inf:  # A masked element adds nothing, and -inf less -inf is NaN.
            total += math.exp(value - peak)
    for index, value in enumerate(row):
        y[outer, index, inner] = math.exp(value - peak) / total


def build(problem: Softmax, planner: Planner) -> None:
    outer, _, inner = problem.x.shape
    launch(planner, softmax, problem.x, problem.y, items=outer * inner)
