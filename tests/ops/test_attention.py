"""Attention's known answers, its dropout, and how its memory grows. The case table has its values."""

import math

import numpy as np
import pytest

import numdnn
from numdnn._runtime import registry
from numdnn._runtime.choosing import make_plan
from numdnn.backend import Problem

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOWEST = np.finfo(np.float32).min


def both_ways(device, dy, *arrays, needs=None, **options):
    """The result and the gradients, from float32 arrays of these values."""
    dy, *arrays = (numdnn.asarray(np.array(array, np.float32), device) for array in (dy, *arrays))
    y, saved = numdnn.attention(*arrays, **options, save=True)
    return [
        array if array is None else array.to_numpy("cpu") for array in (y, *numdnn.attention_backward(dy, saved, needs))
    ]


def by_head(*values):
    return np.reshape(values, (-1, 1, 1))


def grouped_queries_share_neighbouring_heads(device):
    y, _, _, dv, _ = both_ways(device, by_head(1, 2, 3, 4), by_head(0, 0, 0, 0), by_head(0, 0), by_head(1, 2))
    assert (y.ravel().tolist(), dv.ravel().tolist()) == ([1, 1, 2, 2], [3, 7])


def the_scale_does_not_reach_the_mask(device):
    y, *others, dmask = both_ways(
        device, [[1]], [[0]], [[0], [0]], [[0], [4]], [[0, math.log(3)]], scale=0.5, needs="mask"
    )
    np.testing.assert_allclose([y.item(), *dmask.ravel()], [3, -0.75, 0.75], rtol=1e-6)
    assert others == [None] * 3


def whole_leading_tiles_may_be_masked(device):
    for hidden in (-np.inf, LOWEST):
        mask = np.where(np.arange(130) < 128, hidden, 0)[None]
        y, _, _, dv, _ = both_ways(device, [[1]], [[0]], np.zeros((130, 1)), np.arange(130)[:, None], mask)
        np.testing.assert_allclose([y.item(), *dv.ravel()], [128.5, *[0] * 128, 0.5, 0.5], rtol=1e-6)


def huge_scores_keep_their_sum(device):
    for size, scale in ((1e4, 1), (1e4, 0.3), (3e15, 0.3)):
        y, _, _, dv, _ = both_ways(device, [[1]], [[size]], [[size], [size]], [[1], [3]], scale=scale)
        np.testing.assert_allclose([y.item(), *dv.ravel()], [2, 0.5, 0.5], rtol=1e-6)


def a_masked_row_gives_zeros_and_a_lowest_one_the_mean(device):
    mask = [[-np.inf, -np.inf], [LOWEST, LOWEST]]
    y, dq, _, dv, _ = both_ways(device, [[1], [1]], [[1], [1]], [[1], [2]], [[1], [3]], mask)
    np.testing.assert_allclose([*y.ravel(), dq[0, 0], *dv.ravel()], [0, 2, 0, 0.5, 0.5], rtol=1e-6)


def a_nan_passes_a_mask_but_not_a_band(device):
    arrays = [[1], [1]], [[1], [1]], [[1], [np.nan]], [[5], [np.inf]]
    y, dq, *_ = both_ways(device, *arrays, causal=True)
    np.testing.assert_array_equal([y.ravel(), dq.ravel()], [[5, np.nan], [0, np.nan]])
    assert np.isnan(both_ways(device, *arrays, [[0, -np.inf], [0, 0]])[0]).all()


def an_infinite_value_stays_one(device):
    """float32 is split for tensor cores, and the rest of an infinity is NaN."""
    y, *_ = both_ways(device, [[1, 1]], [[0]], [[0], [0]], [[np.inf, 1], [1, 3]], [[0, 0]])
    np.testing.assert_array_equal(y, [[np.inf, 2]])


ANSWERS = [
    an_infinite_value_stays_one,
    grouped_queries_share_neighbouring_heads,
    the_scale_does_not_reach_the_mask,
    whole_leading_tiles_may_be_masked,
    huge_scores_keep_their_sum,
    a_masked_row_gives_zeros_and_a_lowest_one_the_mean,
    a_nan_passes_a_mask_but_not_a_band,
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("check", ANSWERS)
def test_known_answer(check, device):
    check(device)


def kept_by(seed, dropout=0.25, rows=(2, 2, 100), keys=128):
    """With the identity for values, the result is the weights."""
    q, k = np.zeros((*rows, 1), np.float32), np.zeros((keys, 1), np.float32)
    weights = numdnn.attention(q, k, np.eye(keys, dtype=np.float32), dropout=dropout, seed=seed)
    np.testing.assert_allclose(weights[weights != 0], 1 / (keys * (1 - dropout)), rtol=1e-6)
    return weights != 0


def test_dropout_is_fair_and_follows_its_seed():
    kept, following = kept_by(7), kept_by(8)
    assert (kept == kept_by(np.array([7]))).all() and (kept == kept_by(np.array(7, np.int32))).all()
    centred, limit = (kept - 0.75) / math.sqrt(0.75 * 0.25), 4 / math.sqrt(kept.size)
    assert abs(centred.mean()) < limit and abs((centred * (following - 0.75)).mean()) < limit
    for axis in range(kept.ndim):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < 2 * limit


def test_a_replay_reads_its_seed_again(normal):
    x, seed = normal(2, 9, 4), np.array([1])
    replay = numdnn.capture(lambda x, seed: numdnn.attention(x, x, x, dropout=0.5, seed=seed), x, seed)
    for seed[0] in (2, 2**62 + 1):
        with numdnn.options(backend="reference"):
            expected = numdnn.attention(x, x, x, dropout=0.5, seed=seed)
        np.testing.assert_allclose(replay(x, seed), expected, atol=1e-5)


def test_long_gradients_are_split_alike_for_any_threads(normal):
    x, results = normal(1, 1100, 8), []
    for choice in ({"threads": 1}, {"threads": 2}, {"backend": "reference"}):
        with numdnn.options(**choice):
            y, saved = numdnn.attention(x, x, x, causal=True, save=True)
            results.append([y, *numdnn.attention_backward(x, saved)[:3]])
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_allclose(results[0], results[2], atol=1e-4)


def memory_of(length, device, dtype="float32"):
    """The bytes of a step's saved arrays and workspace, found without running it."""

    def step(q, k, v, mask):
        y, saved = numdnn.attention(q, k, v, mask, causal=True, dropout=0.1, seed=1, save=True)
        return numdnn.attention_backward(y, saved)

    tasks = numdnn.capture(step, *np.empty((3, 2, length, 64), dtype), np.empty(length, dtype))._tasks
    buffers = {t.buffer for task in tasks for t in task.problem.tensors.values() if isinstance(t.buffer, str)}
    return make_plan(tasks, device, list(buffers)).workspace


def test_memory_grows_linearly():
    short, long = (memory_of(length, registry.device_named("cpu")) for length in (4096, 40960))
    assert short > 4096 * 2 * 64 * 4 and long < 11 * short


@pytest.mark.parametrize(("left", "right"), [(None, None), (None, 0), (2, 1), (-3, 9), (4, -2), (0, -20)])
def test_only_the_band_counts_as_work(left, right):
    sides = "".join(f" {name}={side}" for name, side in (("left", left), ("right", right)) if side is not None)
    for queries, keys in ((5, 8), (8, 5)):
        rows, others = (f"float32[1,1,1,{length},1]:[0,0,0,1,0]" for length in (queries, keys))
        problem = Problem.parse(f"attention q={rows} k={others} v={others} y={rows} scale=1{sides}")
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        assert problem.flops == 4 * np.sum(
            (ahead >= -(99 if left is None else left)) & (ahead <= (99 if right is None else right))
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": (2, 5, 3)}, "the last axes of q and k"),
        ({"v": (2, 6, 4)}, "the same heads and length"),
        ({"k": (3, 5, 4), "v": (3, 5, 4)}, "must divide"),
        ({"q": (2, 4, 3, 4), "k": (3, 2, 5, 4)}, "do not broadcast"),
        ({"q": (4,)}, r"must be \(..., heads, length, size\)"),
        ({"mask": (5, 3)}, r"mask has shape \(5, 3\)"),
        ({"mask": (2, 4, 3, 5)}, "does not broadcast"),
        ({"causal": "lower"}, "causal='lower' must be"),
        ({"window": 3}, r"must be None or \(left, right\)"),
        ({"window": [1, -1]}, "window=-1"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"dropout": 1.5, "seed": 0}, "from 0 to 1"),
        ({"dropout": 0.5, "seed": 0.5}, "seed=0.5 must be an integer"),
        ({"dropout": 0.5, "seed": (1,)}, "seed is float32"),
        ({"scale": math.nan}, "must be finite"),
    ],
)
def test_a_wrong_call_names_its_cause(changes, message):
    given = {"q": (4, 3, 4), "k": (2, 5, 4), "v": (2, 5, 4)} | changes
    with pytest.raises(numdnn.Error, match=message):
        numdnn.attention(**{k: np.zeros(v, np.float32) if isinstance(v, tuple) else v for k, v in given.items()})
