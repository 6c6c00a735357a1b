"""Definitions of the CTC loss and its gradient, over the labels with a blank on each side of each."""

from collections.abc import Iterator

import numpy as np

from ..._numbers import Values
from .problems import Alignment, CtcLoss, CtcLossBackward


def _prefixes(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    """For each step, and one more: the logarithm of the probability of reaching each state, before its own score."""
    may_skip = (np.arange(len(states)) % 2 == 1) & (states != np.roll(states, 2))
    rows, row = [], np.where(np.arange(len(states)) == 0, 0.0, -np.inf)
    for step in range(len(scores) + 1):
        wide = np.concatenate([[-np.inf] * 2, row])
        rows.append(np.logaddexp.reduce([row, wide[1:-1], np.where(may_skip, wide[:-2], -np.inf)]))
        row = rows[-1] + scores[step, states] if step < len(scores) else row
    return np.array(rows)


def sequences(problem: Alignment, values: Values) -> Iterator[tuple[np.ndarray, float, np.ndarray]]:
    """For each: its scores, its loss, and the share of the alignments that pass through each class at each step."""
    (steps, _, classes), start = problem.log_probs.shape, 0
    targets = values.get("targets", np.zeros(0)).ravel().astype(np.int64)
    for n, count in enumerate(values["target_lengths"].astype(np.int64).clip(0, problem.pitch or len(targets))):
        scores = values["log_probs"][: int(np.clip(values["input_lengths"][n], 0, steps)), n]
        labels, shares, start = targets[start : start + count], np.zeros_like(scores), start + (problem.pitch or count)
        if len(labels) < count or not ((labels >= 0) & (labels < classes)).all():
            yield scores, np.nan, shares
            continue
        states = np.insert(labels, range(count + 1), problem.blank)
        early, late = _prefixes(scores, states), _prefixes(scores[::-1], states[::-1])[:-1][::-1, ::-1]
        np.add.at(shares.T, states, np.exp(early[:-1] + scores[:, states] + late - early[-1, -1]).T)
        yield scores, -early[-1, -1], shares


def ctc_loss(problem: CtcLoss, values: Values) -> Values:
    losses = np.array([loss for _, loss, _ in sequences(problem, values)])
    return {"loss": np.where(problem.zero_infinity & (losses == np.inf), 0.0, losses)}


def ctc_loss_backward(problem: CtcLossBackward, values: Values) -> Values:
    result = np.zeros(problem.log_probs.shape)
    for n, (scores, loss, shares) in enumerate(sequences(problem, values)):
        if not (problem.zero_infinity and loss == np.inf):
            result[: len(scores), n] = (np.exp(scores) - shares) * values["dy"][n] if np.isfinite(loss) else np.nan
    return {"dlog_probs": result}
