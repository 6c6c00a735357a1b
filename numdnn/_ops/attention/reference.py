"""Definitions of attention and its gradients, on the whole matrix of scores."""

import math

import numpy as np

from ..._numbers import Values
from .problems import DRAW_BITS, KEY_MIXING, KEY_RUN, KEY_STEP, ROW_MIXING, ROW_STEP, Attention, AttentionBackward

Either = Attention | AttentionBackward


def seen(problem: Either) -> np.ndarray:
    """Whether each query sees each key."""
    (left, right), (queries, keys) = problem.band, problem.scores[3:]
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    return (-left <= ahead) & (ahead <= right)


def for_each_head(problem: Either, array: np.ndarray) -> np.ndarray:
    return np.repeat(array, problem.group, 2)


def for_each_key_head(problem: Either, array: np.ndarray) -> np.ndarray:
    return array.reshape(*problem.k.shape[:3], problem.group, *array.shape[3:]).sum(3)


def as_mask(problem: Either, array: np.ndarray) -> np.ndarray:
    shape = problem.mask.shape if problem.mask else ()
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def added(problem: Either, values: Values) -> np.ndarray:
    if problem.mask is None:
        return np.zeros(())
    return np.where(values["mask"], 0.0, -np.inf) if problem.mask.dtype == "bool" else values["mask"]


def scores(problem: Either, values: Values) -> np.ndarray:
    products = values["q"] @ for_each_head(problem, values["k"]).mT
    return np.where(seen(problem), problem.scale * products + added(problem, values), -np.inf)


def dropped(problem: Either, values: Values) -> np.ndarray:
    """What dropout multiplies each weight by."""
    if not problem.dropout:
        return np.ones(())
    *rows, keys = problem.scores
    seed = (problem.seed_offset + (int(values["seed"][0]) if problem.seed else 0)) % 2**64
    wide = np.arange(1, math.prod(rows) + 1, dtype=np.uint64) * ROW_STEP + seed
    for shift, factor in ROW_MIXING:
        wide = (wide ^ wide >> shift) * factor
    run, place = np.divmod(np.arange(keys, dtype=np.uint32), KEY_RUN)
    pair = np.stack([run + KEY_RUN, place]) * KEY_STEP
    for shift, factor in KEY_MIXING:
        pair = (pair ^ pair >> shift) * factor
    words = (wide >> 32 | 1).astype(np.uint32).reshape(*rows, 1) * (pair[0] | 1) * (pair[1] | 1)
    return (words >> 32 - DRAW_BITS >= problem.threshold) * problem.boost


def _product(weights: np.ndarray, rows: np.ndarray, takes_part: np.ndarray) -> np.ndarray:
    """`weights @ rows`, of only the pairs that take part."""
    is_finite = np.isfinite(rows).all((0, 1, 2, 4))
    total = np.where(takes_part, weights, 0.0)[..., is_finite] @ rows[..., is_finite, :]
    for row in np.flatnonzero(~is_finite):
        total += np.where(takes_part[:, row, None], weights[..., row, None] * rows[..., row, None, :], 0.0)
    return total


def statistics(problem: Either, score: np.ndarray) -> np.ndarray:
    largest = score.max(-1, keepdims=True)
    largest[largest == -np.inf] = 0
    total = np.exp(score - largest).sum(-1, keepdims=True)
    total[total == 0] = not problem.unguarded
    return np.concatenate([largest, np.log(total)], -1)


def attention(problem: Attention, values: Values) -> Values:
    stats = statistics(problem, score := scores(problem, values))
    weights = np.exp(score - stats[..., :1] - stats[..., 1:]) * dropped(problem, values)
    y = _product(weights, for_each_head(problem, values["v"]), seen(problem))
    return {"y": np.where(stats[..., 1:] == -np.inf, np.nan, y), "stats": stats}


def attention_backward(problem: AttentionBackward, values: Values) -> Values:
    dy, stats, band, factors = values["dy"], values["stats"], seen(problem), dropped(problem, values)
    k, v = (for_each_head(problem, values[name]) for name in "kv")
    weights = np.exp(scores(problem, values) - stats[..., :1] - stats[..., 1:])
    dscore = np.where(band, weights * (dy @ v.mT * factors - (dy * values["y"]).sum(-1, keepdims=True)), 0.0)
    return {
        "dq": problem.scale * _product(dscore, k, band),
        "dk": problem.scale * for_each_key_head(problem, _product(dscore.mT, values["q"], band.T)),
        "dv": for_each_key_head(problem, _product((weights * factors).mT, dy, band.T)),
        "dmask": as_mask(problem, dscore),
    }
