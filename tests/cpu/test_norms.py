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
