"""Pooling kernels on planes of several blocks."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime import choosing
from numdnn.backend import Problem


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("shape", [(1, 2, 131, 77), (2, 1, 9001), (1, 2, 5, 40, 37)])
def test_both_orders_give_the_same_values_and_winners(name, shape):
    # Small integers tie, and a window of -inf must not name its padding.
    x = np.random.default_rng(0).choice(np.float32([-np.inf] * 9 + [0, 1, 2]), shape)
    x = x if name == "max_pool" else np.maximum(x, -1)
    results = []
    for algorithm in ("pool/nchw/staged", "pool/nhwc"):
        with numdnn.options(algorithm=algorithm):
            y, saved = getattr(numdnn, name)(x, 3, stride=2, padding=1, ceil_mode=True, save=True)
        results.append((y, getattr(numdnn, f"{name}_backward")(np.ones_like(y), saved).x))
    for staged, transposed in zip(*results, strict=True):
        np.testing.assert_array_equal(staged, transposed)


@pytest.mark.parametrize("side", [1, 70])  # Nothing to add up, and enough to split.
def test_a_global_average_includes_only_problems_that_parse(side, monkeypatch):
    chosen = []
    monkeypatch.setattr(choosing, "log", chosen.append)
    x = np.random.default_rng(0).standard_normal((3, side, side, 19), np.float32).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(numdnn.adaptive_avg_pool(x, 1), x.mean((2, 3), float, keepdims=True), atol=1e-7)
    assert chosen[0].endswith("pool/nhwc/global")
    assert all(Problem.parse(line.partition(" -> ")[0].strip()) for line in chosen)
