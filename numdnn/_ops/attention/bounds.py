"""The bounds of attention and its gradients.

A score's error is a relative one in its weight. Tensor cores take the weights, and the scores' gradients, rounded to
the type of the data.
"""

from __future__ import annotations

import numpy as np

from ..._numbers import FORMATS, Values, magnitude
from ...testing._terms import Terms
from .problems import Attention, AttentionBackward
from .reference import Either, added, as_mask, dropped, for_each_head, for_each_key_head, scores, seen, statistics


def _weights(problem: Either, terms: Terms, stats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Them, and their relative errors."""
    values = terms.values
    sizes = magnitude(values["q"]) @ for_each_head(problem, magnitude(values["k"])).mT
    logarithm = scores(problem, values) - stats[..., :1] - stats[..., 1:]
    doubt = 1 + abs(problem.scale) * sizes + magnitude(added(problem, values)) + magnitude(logarithm)
    return magnitude(np.exp(logarithm)), terms.unit * doubt


def _narrowed(problem: Either, terms: Terms, sizes: np.ndarray) -> np.ndarray:
    """The error of these as the factors of a product."""
    form = FORMATS[problem.q.dtype]
    rounding = form.spacing(sizes) if problem.q.itemsize == 2 else 0.0
    return (terms.unit * sizes + rounding + terms.underflow) * seen(problem)


def attention(problem: Attention, terms: Terms) -> Values:
    weights, doubt = _weights(problem, terms, statistics(problem, scores(problem, terms.values)))
    of_total = (weights * doubt).sum(-1, keepdims=True)
    error = (weights * (doubt + of_total) + _narrowed(problem, terms, weights)) * dropped(problem, terms.values)
    of_largest = np.where(weights > 0, doubt, 0).max(-1, keepdims=True)
    return {
        "y": error @ for_each_head(problem, magnitude(terms.values["v"])),
        "stats": np.concatenate([of_largest, of_largest + of_total], -1),
    }


def attention_backward(problem: AttentionBackward, terms: Terms) -> Values:
    values, factors = terms.values, dropped(problem, terms.values)
    q, dy, y = (magnitude(values[name]) for name in ("q", "dy", "y"))
    k, v = (for_each_head(problem, magnitude(values[name])) for name in "kv")
    weights, doubt = _weights(problem, terms, values["stats"])
    slope = values["dy"] @ for_each_head(problem, values["v"]).mT * factors
    slope = magnitude(slope - (values["dy"] * values["y"]).sum(-1, keepdims=True))
    of_slope = terms.unit * (dy @ v.mT * factors + (dy * y).sum(-1, keepdims=True))
    of_dscore = weights * (doubt * slope + of_slope) + terms.underflow * slope
    narrowed = abs(problem.scale) * (of_dscore + _narrowed(problem, terms, weights * slope))
    of_weights = weights * doubt * factors + _narrowed(problem, terms, weights * factors)
    return {
        "dq": narrowed @ k,
        "dk": for_each_key_head(problem, narrowed.mT @ q),
        "dv": for_each_key_head(problem, of_weights.mT @ dy),
        "dmask": as_mask(problem, of_dscore),
    }


def left_open(problem: Either, values: Values) -> Values:
    """Beside a sum that is NaN, the largest score may be anything."""
    if isinstance(problem, AttentionBackward) or problem.stats is None:
        return {}
    return {"stats": np.isnan(statistics(problem, scores(problem, values))[..., 1:]) & np.array([True, False])}
