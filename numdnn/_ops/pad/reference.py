"""Definitions of padding and its gradient."""

import numpy as np

from ..._numbers import Values
from .problems import Pad, PadBackward, Padding

_NUMPY = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _padded(problem: Padding, x: np.ndarray, value: float) -> np.ndarray:
    sides = [(0, 0), (0, 0), *zip(problem.window.before, problem.window.after, strict=True)]
    if problem.mode == "constant":
        return np.pad(x, sides, constant_values=value)
    return np.pad(x, sides, _NUMPY[problem.mode])  # type: ignore[call-overload]


def pad(problem: Pad, values: Values) -> Values:
    return {"y": _padded(problem, values["x"], problem.value)}


def pad_backward(problem: PadBackward, values: Values) -> Values:
    size, shape = problem.dx.size, problem.dx.shape
    sources = _padded(problem, np.arange(size).reshape(shape), size)
    return {"dx": np.bincount(sources.ravel(), values["dy"].ravel(), size)[:size].reshape(shape)}
