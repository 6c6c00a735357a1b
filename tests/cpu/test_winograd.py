"""Winograd's transforms mix a whole patch, and no result may show it."""

import numpy as np
import pytest

import numdnn

SIZES = pytest.mark.parametrize("size", ["f4", "f2"])
LARGEST = np.finfo(np.float32).max


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def windows(x):
    """`(N, C, H, W, 3, 3)` in float64."""
    return np.lib.stride_tricks.sliding_window_view(
        np.pad(x.astype(float), [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3)
    )


def convolve(x, w, size, bias=None, **keywords):
    with numdnn.options(algorithm=f"winograd/*/{size}"):
        return numdnn.conv(x, w, bias, padding=1, **keywords)


def weight_gradient(dy, x):
    w = np.zeros((dy.shape[1], x.shape[1], 3, 3), np.float32)
    with numdnn.options(algorithm="winograd"):
        _, saved = numdnn.conv(x, w, padding=1, save=True)
        return numdnn.conv_backward(dy, saved, needs=("weight",)).weight


def assert_local(actual, subscripts, x, other, roundings=64):
    """Each result is within the rounding of its own terms, and is not finite exactly where the definition is not."""
    with np.errstate(all="ignore"):
        exact, terms = (np.einsum(subscripts, f(windows(x)), f(other.astype(float))) for f in (np.positive, abs))
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    assert (abs(actual[finite] - exact[finite]) <= roundings * np.finfo(np.float32).eps * terms[finite]).all()


def check(x, w, size, **keywords):
    assert_local(convolve(x, w, size), "nchwij,ocij->nohw", x, w, **keywords)


def check_gradient(dy, x):
    assert_local(weight_gradient(dy, x), "nchwij,nohw->ocij", x, dy, roundings=1024)  # One term may be all.


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_one_pixel_reaches_nine_outputs_by_default(value):
    x, w = normal(1, 64, 56, 56), normal(64, 64, 3, 3, seed=1) / 24
    with numdnn.options(precision="strict"):
        clean = numdnn.conv(x, w, padding=1)
    x[0, 5, 20, 20] = value
    y = numdnn.conv(x, w, padding=1)
    reached = np.s_[..., 19:22, 19:22]
    np.testing.assert_allclose(y[reached][0], w[:, 5, ::-1, ::-1] * np.float32(value), rtol=1e-6)
    y[reached] = clean[reached]
    np.testing.assert_allclose(y, clean, atol=2e-5, rtol=0)


@SIZES
def test_a_hole_of_zeros_gives_exactly_the_bias(size):
    x, w, bias = np.ones((1, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32), normal(64)
    x[:, :, 10:35, 10:35] = 0
    assert (convolve(x, w, size) == 0).sum() == 33_856
    assert (convolve(x, w, size, bias)[:, :, 11:34, 11:34] == bias[:, None, None]).all()


@SIZES
@pytest.mark.parametrize("ignoring", [np.s_[:], np.s_[3:4]], ids=["all filters", "one filter"])
def test_a_large_channel_that_filters_ignore_hides_nothing(size, ignoring):
    x, w = normal(1, 20, 14, 15), normal(21, 20, 3, 3, seed=1)
    x[:, 0], w[ignoring, 0] = 1e8, 0
    x[0, 7, 5, 6] = 1e8
    x[0, 1:, 9:12, 9:12] = 0
    check(x, w, size)


@SIZES
def test_a_filter_that_copies_a_channel_keeps_its_zeros(size):
    x, w = np.maximum(normal(1, 20, 14, 15), 0), np.zeros((20, 20, 3, 3), np.float32)
    w[range(20), range(20), 1, 1] = 1
    np.testing.assert_array_equal(convolve(x, w, size) == 0, x == 0)


@SIZES
def test_large_values_that_cancel_stay_in_their_windows(size):
    x, w = normal(1, 20, 14, 15), normal(21, 20, 3, 3, seed=1)
    x[0, :2, 5, 6], w[:, 1] = 1e20, -w[:, 0]
    check(x, w, size)


@SIZES
def test_values_near_the_largest_do_not_overflow(size):
    x, w = np.sign(normal(1, 20, 14, 15)) * (LARGEST / 2), normal(21, 20, 3, 3, seed=1)
    check(x, w / 1000, size)
    check(normal(1, 20, 14, 15) / 1000, np.sign(w) * (LARGEST / 2), size)


@SIZES
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_filter(size, value):
    x, w = normal(1, 20, 14, 15), normal(21, 20, 3, 3, seed=1)
    w[4, 3, 1, 1] = value
    check(x, w, size)


@SIZES
def test_what_is_redone_is_added_once_and_alike_on_any_threads(size):
    x, w, before = normal(2, 200, 14, 15), normal(40, 200, 3, 3, seed=1), normal(2, 40, 14, 15, seed=2)
    x[0, 7, 5, 6], x[1, :, 3:9, 2:] = 1e20, 0
    w[33, 5, 1, 1] = np.inf
    with numdnn.options(threads=1):
        alone = convolve(x, w, size)
    assert_local(alone, "nchwij,ocij->nohw", x, w)
    x, total = (np.ascontiguousarray(a.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for a in (x, before))
    convolve(x, w, size, out=total, accumulate=True)
    np.testing.assert_array_equal(total, alone + before)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("place", [(0, 0), (7, 9)])
def test_a_pixel_reaches_only_the_taps_that_multiply_it(value, place):
    dy, x = np.maximum(normal(2, 21, 14, 15), 0), np.maximum(normal(2, 20, 14, 15, seed=1), 0)
    x[(1, 3, *place)] = value
    dy[0, 18, 6, 6] = value
    check_gradient(dy, x)


def test_a_tap_with_no_terms_has_a_gradient_of_zero():
    dy, x = normal(2, 21, 14, 15), normal(2, 20, 14, 15, seed=1)
    x[:, 3, :-1] = 0  # The top taps never read the last row.
    x[:, 4, :, 6:], dy[:, 5, :, :7] = 0, 0
    check_gradient(dy, x)


@SIZES
def test_filters_that_are_transformed_by_slabs_give_the_bits_of_a_constant(size):
    x, w = normal(1, 150, 9, 11), normal(70, 150, 3, 3, seed=1)  # A tail of inputs, and one of outputs.
    x[0, 140, 4, 4] = np.inf  # The last slab spoils some patches.
    by_outputs = np.ascontiguousarray(w.transpose(1, 2, 3, 0)).transpose(3, 0, 1, 2)
    check(x, w, size)
    assert len({convolve(x, each, size).tobytes() for each in (w, by_outputs, numdnn.constant(w))}) == 1


@SIZES
@pytest.mark.parametrize("others", [0, 1e-4])
def test_a_filter_of_one_large_weight_keeps_small_results_accurate(size, others):
    """As a layer has when it starts as the identity. Each result is then one term, which may be tiny."""
    w = normal(16, 16, 3, 3, seed=1) * np.float32(others)
    w[range(16), range(16), 1, 1] = normal(16, seed=2)
    check(normal(4, 16, 64, 64), w, size, roundings=1024)


@SIZES
@pytest.mark.parametrize("side", [3, 12], ids=["one", "one in each window"])
def test_a_lone_large_value_keeps_small_results_accurate(size, side):
    """Each result is then nearly one term, whose weight may be tiny."""
    x = normal(1, 8, side, side)
    x[0, 0, 1::3, 1::3] = x[0, :, 4::6, 4::6] = 1e10  # Some windows of a patch have many.
    check(x, normal(4096, 8, 3, 3, seed=1), size, roundings=1024)
