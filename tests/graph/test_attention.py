"""Attention that is written out as products and a softmax."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime import choosing


def written_out(q, k, v, mask, axis=-1, guarded=False):
    q = numdnn.elementwise(lambda q: q * 0.5, q)
    scores = numdnn.elementwise(lambda s: s / 3, numdnn.matmul(q, k.transpose(0, 1, 3, 2)))
    weights = numdnn.softmax(numdnn.elementwise(lambda s, m: s + m, scores, mask), axis)
    if guarded:
        is_nan = numdnn.elementwise(lambda p: p != p, weights)
        weights = numdnn.elementwise(lambda test, p: np.where(test, 0.0, p), is_nan, weights)
    return numdnn.matmul(weights, v)


@pytest.mark.parametrize("options", [{}, {"guarded": True}, {"axis": 2}], ids=str)
def test_it_is_fused_along_the_keys_with_the_same_nans(options, normal, monkeypatch):
    q, k, v, mask = normal(3, 2, 5, 4), normal(3, 2, 5, 4), normal(3, 2, 5, 6), normal(3, 1, 5, 5)
    q[0, 0, 1, 0], v[0, 0, 2, 3], k[1, 1, 0, 0], mask[2, 0, 3] = np.nan, np.inf, np.nan, -np.inf
    with numdnn.options(backend="reference"):
        expected, choices = written_out(q, k, v, mask, **options), []
        monkeypatch.setattr(choosing, "_log_choice", choices.append)
        replay = numdnn.capture(lambda *arrays: written_out(*arrays, **options), q, k, v, mask)
        np.testing.assert_allclose(replay(q, k, v, mask), expected, atol=1e-5)
    ops = {choice.problem.op for choice in choices}
    assert ("attention" in ops, "softmax" in ops) == ("axis" not in options, "axis" in options)
