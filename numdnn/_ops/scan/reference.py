"""Definitions of running totals and extremes."""

import numpy as np

from ..._numbers import Values
from .problems import Extreme, Scan


def scan(problem: Scan, values: Values) -> Values:
    return {"y": (np.cumprod if problem.product else np.cumsum)(values["x"], 1)}


def extreme(problem: Extreme, values: Values) -> Values:
    indices = (np.argmin if problem.smallest else np.argmax)(values["x"], 1, keepdims=True)
    return {"y": np.take_along_axis(values["x"], indices, 1), "indices": indices}
