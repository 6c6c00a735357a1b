"""`concat`, which the case table cannot call, and the arguments of the norms and the tensor ops."""

import numpy as np
import pytest

import numdnn

X = np.ones((2, 6, 4, 4), np.float32)


def fetched(array):
    return np.asarray(numdnn.asarray(array, "cpu"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_and_its_gradient(axis, device, normal):
    whole, cuts = normal(7, 7, 7), [1, 1, 5]  # One piece is empty.
    pieces = [numdnn.asarray(piece.copy(), device) for piece in np.split(whole, cuts, axis)]
    y, saved = numdnn.concat(pieces, axis, save=True)
    np.testing.assert_array_equal(fetched(y), whole)
    gradients = numdnn.concat_backward(y, saved).arrays
    numdnn.concat_backward(y, saved, out=gradients, accumulate=True)
    for gradient, expected in zip(gradients, np.split(2 * whole, cuts, axis), strict=True):
        np.testing.assert_array_equal(fetched(gradient), expected, strict=True)
    assert numdnn.concat_backward(y, saved, needs=()).arrays is None


@pytest.mark.usefixtures("reference")
def test_concat_keeps_the_memory_order_and_tells_an_out_from_an_input():
    last = numdnn.transform(X, order="channels_last")
    assert numdnn.concat([X[:, :1], last], 1).strides[1] == X.itemsize
    out = np.zeros_like(X)
    assert numdnn.concat([X], 1, out=out) is out and out.all()
    assert numdnn.concat([X, out], 1).shape == (2, 12, 4, 4)
    assert numdnn.concat([np.arange(2), np.arange(1)], 0).tolist() == [0, 1, 0]


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_a_variance_does_not_cancel(order):
    x = numdnn.transform(np.arange(10000, 10004, dtype=np.float32).reshape(1, 2, 2), order=order)
    for y in (numdnn.group_norm(x, 1), numdnn.layer_norm(x, (2, 2))):
        np.testing.assert_allclose(y.ravel(), [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


@pytest.mark.usefixtures("reference")
def test_nearest_picks_the_pixels_that_pytorch_does(torch):
    for inputs, outputs in np.ndindex(30, 50):
        x = np.arange(inputs + 1, dtype=np.float32).reshape(1, 1, -1)
        expected = torch.nn.functional.interpolate(torch.tensor(x), outputs + 1)
        np.testing.assert_array_equal(numdnn.interpolate(x, outputs + 1), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numdnn.group_norm(X, 4), "num_groups=4 must divide the 6 channels"),
        (lambda: numdnn.group_norm(X, 0), "num_groups=0"),
        (lambda: numdnn.group_norm(X, 2, X[0, :2, 0, 0]), r"weight has shape \(2,\)"),
        (lambda: numdnn.layer_norm(X, 6), "normalized_shape=6 must match the last axes"),
        (lambda: numdnn.layer_norm(X, (4, 4), axis=1), "must match the axes from 1 on"),
        (lambda: numdnn.layer_norm(X, ()), r"normalized_shape=\(\)"),
        (lambda: numdnn.rms_norm(X, 4, np.ones(4)), "weight is float64"),
        (lambda: numdnn.rms_norm(X, 4, eps=-1), "eps=-1"),
        (lambda: numdnn.add(X, X[:, :5]), "do not broadcast"),
        (lambda: numdnn.add(X, X.astype(np.float64)), "b is float64"),
        (lambda: numdnn.add(X, X[:1], out=X), "out overlaps b"),
        (lambda: numdnn.multiply(X, None), "b must be an array"),
        (lambda: numdnn.multiply(X, X.copy(), out=X, save=True), "out overlaps a"),
        (lambda: numdnn.sum(X, (1, -3)), "names an axis twice"),
        (lambda: numdnn.sum(X, 4), "axis=4"),
        (lambda: numdnn.concat(X, 0), "must be a list or tuple"),
        (lambda: numdnn.concat([], 0), "arrays is empty"),
        (lambda: numdnn.concat([X, X[:1]], 1), r"arrays\[1\] has shape"),
        (lambda: numdnn.interpolate(X, (8, 0)), "size=0"),
        (lambda: numdnn.interpolate(X, 8, mode="area"), "mode='area'"),
        (lambda: numdnn.interpolate(X, 8, align_corners=True), "needs mode"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(numdnn.Error, match=message):
        call()
