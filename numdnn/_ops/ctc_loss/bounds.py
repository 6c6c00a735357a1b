"""The bounds of the CTC loss. Each step rounds logarithms that may be as large as the scores of a whole path."""

import numpy as np

from ..._numbers import Values, magnitude
from ...testing._terms import Terms
from .problems import CtcLoss, CtcLossBackward
from .reference import sequences

_ROUNDINGS = 1 / 8  # In each step, as a share of those that `unit` allows.


def _drift(scores: np.ndarray, errors: np.ndarray, unit: float) -> float:
    path = (1 + magnitude(scores).max(1)).sum()
    return unit * path * (1 + _ROUNDINGS * len(scores)) + errors[: len(scores)].max(1).sum()


def ctc_loss(problem: CtcLoss, terms: Terms) -> Values:
    each = zip(sequences(problem, terms.values), terms.errors["log_probs"].swapaxes(0, 1), strict=True)
    return {"loss": np.array([_drift(scores, errors, terms.unit) for (scores, _, _), errors in each])}


def ctc_loss_backward(problem: CtcLossBackward, terms: Terms) -> Values:
    bound = np.zeros(problem.log_probs.shape)
    for n, (scores, _, shares) in enumerate(sequences(problem, terms.values)):
        errors = terms.errors["log_probs"][: len(scores), n]
        own = np.exp(scores) * (terms.unit + errors) + magnitude(shares) * 2 * _drift(scores, errors, terms.unit)
        bound[: len(scores), n] = (own + terms.underflow) * abs(terms.values["dy"][n])
    return {"dlog_probs": bound}
