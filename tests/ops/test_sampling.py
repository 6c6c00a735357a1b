"""Known answers and refusals of the ops that pick or blend pixels."""

import numpy as np
import pytest

import numdnn

X = np.ones((2, 3, 4, 4), np.float32)

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def placed(values, device, *shape):
    return numdnn.asarray(np.array(values, np.float32).reshape(shape), device)


def listed(array):
    return array.to_numpy("cpu").ravel().tolist()


@on_each_device
def test_circular_padding_on_one_side(device):
    y, saved = numdnn.pad(placed([1, 2, 3], device, 1, 1, 3), ((2, 0),), mode="circular", save=True)
    assert listed(y) == [2, 3, 1, 2, 3]
    assert listed(numdnn.pad_backward(placed([1] * 5, device, 1, 1, 5), saved).x) == [1, 2, 2]


@on_each_device
@pytest.mark.parametrize(("antialias", "expected"), [(False, 0.878906), (True, 0.867188)])
def test_each_cubic_has_its_own_coefficient(antialias, expected, device):
    y = numdnn.interpolate(placed([0, 0, 1, 0], device, 1, 1, 4), 8, mode="cubic", antialias=antialias)
    assert listed(y)[4] == pytest.approx(expected, abs=1e-6)


@on_each_device
def test_a_cubic_sample_pads_each_tap(device):
    row, point = placed([0, 1, 2, 3], device, 1, 1, 1, 4), placed([-1, 0], device, 1, 1, 1, 2)
    assert listed(numdnn.grid_sample(row, point, mode="cubic", padding_mode="border")) == [-0.09375]


@on_each_device
def test_a_mirrored_cubic_sample_on_a_pixel_reads_the_mirrored_taps(device):
    """Both points are on pixel 3. One reads pixels 2 to 5, and the one beyond the edge reads 4 to 1."""
    row, points = placed([0, 1, 2, 3, 4, np.nan, 6], device, 1, 1, 1, 7), placed([0, 0, -2, 0], device, 1, 1, 2, 2)
    y = numdnn.grid_sample(row, points, mode="cubic", padding_mode="reflection", align_corners=True)
    np.testing.assert_equal(listed(y), [np.nan, 3])


@on_each_device
def test_a_coordinate_that_is_not_finite_is_far_away(device):
    x, grid = placed([1, 2], device, 1, 1, 1, 2), placed([np.nan, 0, np.inf, 0, -np.inf, 0], device, 1, 1, 3, 2)
    assert listed(numdnn.grid_sample(x, grid)) == [0, 0, 0]
    assert listed(numdnn.grid_sample(x, grid, padding_mode="border")) == [1, 2, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numdnn.pad(X, 4, mode="reflect"), "padding of 4 is too wide for an axis of size 4"),
        (lambda: numdnn.conv(X, X, padding=5, padding_mode="circular"), "'circular' allows at most 4"),
        (lambda: numdnn.conv(X, X, padding_mode="constant"), "padding_mode='constant'"),
        (lambda: numdnn.interpolate(X, 8, scale_factor=2), "either size or scale_factor"),
        (lambda: numdnn.interpolate(X, scale_factor=0.2), "scale_factor=0.2 must give sizes from 1"),
        (lambda: numdnn.interpolate(X, 2, antialias=True), "antialias=True needs"),
        (lambda: numdnn.grid_sample(X, X), r"grid has shape \(2, 3, 4, 4\), and must have \(2, any, any, 2\)"),
        (lambda: numdnn.pad(X, -1), "padding=-1"),
        (lambda: numdnn.pad(X, "same"), "padding='same'"),
        (lambda: numdnn.pad(X, 1, mode="reflect", value=1), "value=1 needs"),
        (lambda: numdnn.pad(X.astype("float16"), 1, value=1e5), "value=100000"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(numdnn.ArgumentError, match=message):
        call()
