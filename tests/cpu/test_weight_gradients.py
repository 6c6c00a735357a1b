"""Weight gradients at sizes where their blocking has several blocks and a tail on every axis."""

import numpy as np
import pytest

import numdnn


def image(generator, *shape):
    """Channels last."""
    return np.moveaxis(generator.standard_normal((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)


def weight_gradient(algorithm, x, weight, dy, **attributes):
    _, saved = numdnn.conv(x, weight, padding=1, save=True, **attributes)
    with numdnn.options(algorithm=algorithm):
        return numdnn.conv_backward(dy, saved, needs=("weight",)).weight


@pytest.mark.parametrize(("batch", "inputs", "outputs", "side"), [(11, 70, 53, 18), (5, 20, 301, 7)])
def test_winograd_agrees_with_the_direct_product(batch, inputs, outputs, side):
    generator = np.random.default_rng(0)
    x, dy = image(generator, batch, inputs, side, side + 1), image(generator, batch, outputs, side, side + 1)
    weight = image(generator, outputs, inputs, 3, 3)
    fast, direct = (weight_gradient(name, x, weight, dy) for name in ("winograd", "gemm"))
    np.testing.assert_allclose(fast, direct, atol=1e-5 * abs(direct).max())


@pytest.mark.parametrize("stride", [1, 2])
def test_a_ragged_patch_does_not_spread_an_infinite_input(stride):
    generator, channels, side = np.random.default_rng(0), 528, 9
    x, weight = image(generator, 7, channels, side, side), image(generator, channels, 1, 3, 3)
    dy = image(generator, 7, channels, *[(side - 1) // stride + 1] * 2)
    x[0, 0, -1, -1] = np.inf
    names = "depthwise/nhwc/patch", "depthwise/nhwc/3x*"
    patches, rows = (weight_gradient(name, x, weight, dy, stride=stride, groups=channels) for name in names)
    assert np.isfinite(patches[0, 0, 0]).all()
    np.testing.assert_allclose(patches, rows, atol=1e-3)
