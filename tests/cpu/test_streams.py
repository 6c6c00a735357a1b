"""A few rows by large constant weights."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime import registry, state
from numdnn_cpu.device import make_device

DEPTH, COLUMNS = 333, 250  # Each leaves a tail.


@pytest.fixture(autouse=True)
def wide_tiles(monkeypatch):
    registry.device_named("cpu")  # The other tests' is opened first.
    monkeypatch.setitem(registry._devices, "cpu", make_device("icelake-tiles"))
    state.calls.clear()
    yield
    state.calls.clear()


@pytest.mark.parametrize("rows", [1, 7, 18])
def test_the_values(rows, normal):
    x, weight, bias, residual = normal(DEPTH, rows).T, normal(COLUMNS, DEPTH), normal(COLUMNS), normal(rows, COLUMNS)
    with numdnn.options(algorithm="stream"):
        y = numdnn.linear(x, numdnn.constant(weight), bias, residual=residual, activation="relu")
    np.testing.assert_allclose(y, np.maximum(x.astype(float) @ weight.T + bias + residual, 0), rtol=0, atol=1e-4)


def test_a_long_sum_is_still_shared_out(normal):
    x, weight = normal(2, 20_000), normal(20_000, 64)
    np.testing.assert_allclose(numdnn.matmul(x, numdnn.constant(weight)), x.astype(float) @ weight, rtol=0, atol=1e-3)


def test_more_rows_share_the_packed_weights(normal):
    weight = numdnn.constant(normal(DEPTH, COLUMNS))
    with numdnn.options(algorithm="stream"):
        numdnn.matmul(normal(18, DEPTH), weight)
        with pytest.raises(numdnn.UnsupportedError, match="stream"):
            numdnn.matmul(normal(19, DEPTH), weight)
    numdnn.matmul(normal(19, DEPTH), weight)
    assert [len(packs) for packs in weight._packs.values()] == [1]
