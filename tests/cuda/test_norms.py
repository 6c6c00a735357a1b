"""The norms' statistics on awkward values, emulated."""

import numpy as np
import pytest

import numdnn

from .emulator import EmulatedGpu

LEVELS = np.array([0.7, 1234.567, 1e7 / 3, 1e10 / 7, 1e30], np.float32)  # No sum of many is exact.


@pytest.fixture(autouse=True)
def emulated(as_cuda):
    as_cuda(EmulatedGpu(75))


@pytest.mark.parametrize("length", [100, 1001, 9001], ids=["a part of a warp", "a block", "pieces"])
def test_a_constant_row_normalises_to_zero(length):
    x = numdnn.asarray(np.repeat(LEVELS[:, None], length, 1), "cuda")
    assert not numdnn.layer_norm(x, length).to_numpy("cpu").any()


NORMS = {
    "batch_norm/*/whole": lambda x: numdnn.batch_norm(x, None, None, training=True, channel_axis=-1),
    "batch_norm/*/split": lambda x: numdnn.batch_norm(x, None, None, training=True, channel_axis=-1),
    "group_norm": lambda x: numdnn.group_norm(x, x.shape[-1], channel_axis=-1),
}


@pytest.mark.parametrize("algorithm", NORMS)
def test_a_constant_channel_normalises_to_zero(algorithm):
    x = numdnn.asarray(np.tile(LEVELS, (3, 77, 1)), "cuda")
    with numdnn.options(algorithm=algorithm):
        y = NORMS[algorithm](x)
    assert not y.to_numpy("cpu").any()


@pytest.mark.parametrize("algorithm", [*NORMS, "layer_norm"])
def test_squares_do_not_overflow(algorithm):
    signs = np.where(np.indices((3, 10, 5 if algorithm in NORMS else 100)).sum(0) % 2, 1, -1).astype(np.float32)
    x = numdnn.asarray(signs * np.float32(1e25), "cuda")
    with numdnn.options(algorithm=algorithm):
        y = NORMS[algorithm](x) if algorithm in NORMS else numdnn.layer_norm(x, 100)
    np.testing.assert_allclose(y.to_numpy("cpu"), signs, rtol=1e-6)


def test_a_constant_row_of_halves_normalises_to_zero():
    x = numdnn.asarray(np.full((1, 8184), 65504, np.float16), "cuda")
    assert not numdnn.layer_norm(x, 8184).to_numpy("cpu").any()


@pytest.mark.parametrize("length", [100, 1001])
def test_a_row_that_differs_in_its_last_bits_keeps_its_shape(length):
    x = np.float32(1e10 / 7) + np.arange(length, dtype=np.float32)[None] % 3 * 128
    exact = x.astype(np.float64)
    y = numdnn.layer_norm(numdnn.asarray(x, "cuda"), length).to_numpy("cpu")
    np.testing.assert_allclose(y, (exact - exact.mean()) / exact.std(), atol=1e-5)


def test_a_running_variance_takes_its_share_of_one_that_overflows():
    x, mean, variance = (numdnn.asarray(np.float32(a), "cuda") for a in ([[2e19], [-2e19]], [0], [1]))
    numdnn.batch_norm(x, mean, variance, training=True)
    np.testing.assert_allclose(variance.to_numpy("cpu"), [8e37], rtol=1e-6)
