"""What the case table cannot say of `matmul` and `take`."""

import numpy as np
import pytest

import numdnn

from .test_attention import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_inner_axis_gives_zeros(device):
    a, b, out = (
        numdnn.asarray(np.full(shape, np.nan, "float32"), device) for shape in ((2, 1, 0), (2, 0, 2), (2, 1, 2))
    )
    numdnn.matmul(a, b, out=out)
    assert not out.to_numpy("cpu").any()


@pytest.mark.parametrize("device", DEVICES)
def test_an_infinity_stays_one_in_float32(device):
    """Split for tensor cores, it leaves a rest of inf - inf, and meets the rests of exact numbers, which are 0."""
    a, b = np.random.default_rng(0).choice(np.float32([-2, 1, 3]), (2, 512, 512))
    a[5, 7], b[9, 11], b[7, 11], a[5, 9] = np.inf, -np.inf, -2, 1
    y = numdnn.matmul(*(numdnn.asarray(x, device) for x in (a, b))).to_numpy("cpu")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, a @ b)
    assert np.isinf(y).sum() == 1023


def test_a_batch_folds_into_the_rows_in_any_order(normal):
    def shapes(a, b, out):
        (problem,) = numdnn.capture(lambda a, b, out: numdnn.matmul(a, b, out=out), a, b, out)._problems
        return problem.y.shape

    assert shapes(normal(2, 3, 4, 5), normal(5, 6), normal(2, 3, 4, 6)) == (24, 6)
    assert shapes(normal(4, 3, 5).swapaxes(0, 1), normal(5, 6), normal(4, 3, 6).swapaxes(0, 1)) == (12, 6)
    assert shapes(normal(2, 3, 4, 5), normal(2, 1, 5, 6), normal(2, 3, 4, 6)) == (2, 12, 6)


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_is_refused_before_anything_is_written(index, normal):
    table, out = normal(3, 4), np.zeros((2, 4), "float32")
    replay = numdnn.capture(lambda table, indices: numdnn.take(table, indices), table, np.array([0, 0]))
    for call in (lambda indices: numdnn.take(table, indices, out=out), lambda indices: replay(table, indices)):
        with pytest.raises(numdnn.ArgumentError, match=rf"take: indices\[1\]={index} must be from -3 to 2"):
            call(np.array([2, index]))
    assert not out.any()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_take_keeps_every_bit(backend):
    x = np.array([2**63 - 1, -(2**62) - 1])
    with numdnn.options(backend=backend):
        assert numdnn.take(x, np.array([1, 0, -1])).tolist() == x[[1, 0, 1]].tolist()
