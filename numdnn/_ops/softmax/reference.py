"""Definitions of softmax, log-softmax and their gradients."""

import numpy as np

from ..._numbers import Values
from .problems import CrossEntropy, Softmax, SoftmaxBackward


def row_sums(array: np.ndarray) -> np.ndarray:
    """The sums over the middle axis. NumPy sums pairwise only along a contiguous one."""
    return np.ascontiguousarray(array.mT).sum(-1)[:, None]


def softmax(problem: Softmax, values: Values) -> Values:
    shifted = values["x"] - values["x"].max(1, keepdims=True)
    total = row_sums(np.exp(shifted))
    return {"y": shifted - np.log(total) if problem.log else np.exp(shifted) / total}


def softmax_backward(problem: SoftmaxBackward, values: Values) -> Values:
    dy, y = values["dy"], values["y"]
    return {"dx": dy - np.exp(y) * row_sums(dy) if problem.log else y * (dy - row_sums(dy * y))}


def cross_entropy(problem: CrossEntropy, values: Values) -> Values:
    x, indices = values["x"], values["indices"].astype(np.int64)
    largest, inside = x.max(1), (indices >= 0) & (indices < x.shape[1])
    logarithm = np.log(row_sums(np.exp(x - largest[:, None])[..., None])).ravel()
    chosen = np.where(inside, x[np.arange(len(x)), indices * inside], np.nan)
    return {"loss": logarithm - (chosen - largest), "largest": largest, "logarithm": logarithm}
