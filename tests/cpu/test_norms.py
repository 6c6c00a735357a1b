"""Norms subtract the mean before they scale."""

import numpy as np
import pytest

import numdnn


@pytest.mark.parametrize("value", [0.1, 1e3, 1e5 + 0.3, -3e38])
def test_a_constant_gives_exactly_the_bias(value):
    x = np.full((3, 6, 37), value, np.float32)
    weight, bias = np.random.default_rng(0).standard_normal((2, 37), np.float32)
    mean, variance = np.full(6, value, np.float32), np.zeros(6, np.float32)
    by_channel = [
        numdnn.batch_norm(x, None, None, weight[:6], bias[:6], training=True),
        numdnn.batch_norm(x, mean, variance, weight[:6], bias[:6], training=False),
        numdnn.group_norm(x, 2, weight[:6], bias[:6]),
    ]
    assert all((y == bias[:6, None]).all() for y in by_channel)
    assert (numdnn.layer_norm(x, 37, weight, bias) == bias).all()


@pytest.mark.parametrize("training", [False, True])
def test_parts_of_concatenations_are_normalised_where_they_lie(training):
    whole = np.random.default_rng(0).standard_normal((2, 9, 31, 50), np.float32).transpose(0, 3, 1, 2)
    x, room = whole[:, 4:39], np.full((2, 9, 31, 41), np.nan, np.float32).transpose(0, 3, 1, 2)
    results = [
        numdnn.batch_norm(each, np.zeros(35, np.float32), np.full(35, 4, np.float32), training=training, out=out)
        for each, out in ((x.copy("K"), None), (x, room[:, 3:38]))
    ]
    np.testing.assert_array_equal(*results)
    assert np.isnan(room).sum() == room.size - x.size
