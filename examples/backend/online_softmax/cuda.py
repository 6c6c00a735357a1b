"""The same softmax on a GPU."""

import math

import numpy as np
from numba import cuda

from numdnn.backend import Planner
from numdnn.backend.problems.softmax import Softmax
from numdnn.language.cuda import launch

THREADS = 128


@cuda.jit
def softmax(x: np.ndarray, y: np.ndarray) -> None:
    """A thread has a row. Memory bounds its speed, since neighbours read adjacent elements only if `inner` is wide."""
    row = cuda.grid(1)
    outer, inner = row // x.shape[2], row % x.shape[2]
    if outer >= x.shape[0]:
        return
    peak, total = -math.inf, 0.0
    for index in range(x.shape[1]):
        value = x[outer, index, inner]
        if value > peak:
            peak, total = value, total * math.exp(peak - value)
        if value != -math.inf:
            total += math.exp(value - peak)
    for index in range(x.shape[1]):
        y[outer, index, inner] = math.exp(x[outer, index, inner] - peak) / total


def build(problem: Softmax, planner: Planner) -> None:
    outer, _, inner = problem.x.shape
    launch(planner, softmax, math.ceil(outer * inner / THREADS), THREADS, problem.x, problem.y)
