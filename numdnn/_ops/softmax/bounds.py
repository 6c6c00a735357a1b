"""The bounds of softmax, log-softmax and their gradients."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values
from ...testing._terms import Terms
from .problems import CrossEntropy, Softmax, SoftmaxBackward
from .reference import row_sums


def softmax(problem: Softmax, terms: Terms) -> Values:
    x, y = terms.values["x"], terms.results["y"]
    logarithm = terms.unit * (1 + abs(x) + abs(x.max(1, keepdims=True)))
    return {"y": logarithm + terms.unit * abs(y) if problem.log else logarithm * y + terms.underflow}


def softmax_backward(problem: SoftmaxBackward, terms: Terms) -> Values:
    dy, y = terms.doubt("dy"), abs(terms.values["y"])
    error = dy + np.exp(-y) * (1 + y) * row_sums(dy) if problem.log else y * (dy + row_sums(dy * y))
    return {"dx": error + terms.underflow}


def cross_entropy(problem: CrossEntropy, terms: Terms) -> Values:
    return {name: terms.unit * (1 + abs(result)) * (name != "largest") for name, result in terms.results.items()}
