"""The kernels of ArgMax, ReduceMax and CumSum, on each device and in the emulator."""

import numpy as np
import pytest

import numdnn

from ..cuda.conftest import as_cuda  # noqa: F401
from ..cuda.emulator import EmulatedGpu
from .models import written


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, as_cuda):  # noqa: F811
    if request.param == "emulated":
        as_cuda(EmulatedGpu(75))
    return "cpu" if request.param == "cpu" else "cuda"


def run(node, x, device):
    kind = {"float32": "float", "int64": "int64"}[x.dtype.name]
    model = written(f"({kind}[a,b,c] x) => ({'int64' if 'Arg' in node else kind}[] y) {{ y = {node} }}", one=1)
    return numdnn.onnx.load(model, device).run(None, {"x": x})[0]


@pytest.mark.parametrize(("size", "order"), [(1, "C"), (7, "C"), (150, "C"), (150, "lines")])
def test_the_first_extreme_wins_and_a_nan_before_all(size, order, device):
    x = np.random.default_rng(0).integers(-9, 9, (3, size, 4)).astype("float32")
    x[0, size // 2 :, 0], x[1, :, 1], x[2, -1, 2] = np.nan, -np.inf, np.inf
    x[1, size // 2, 0], x[1, size // 2, 3] = 10, -10
    x = x if order == "C" else x.mT.copy().mT
    np.testing.assert_array_equal(run("ArgMax<axis=1, keepdims=0>(x)", x, device), x.argmax(1))
    np.testing.assert_array_equal(run("ArgMin<axis=1, keepdims=0>(x)", x, device), x.argmin(1))
    np.testing.assert_array_equal(run("ReduceMax<axes=[1], keepdims=0>(x)", x, device), x.max(1))


def test_integers_keep_all_their_bits(device):
    x = 2**60 + np.random.default_rng(0).integers(0, 99, (2, 50, 1))
    np.testing.assert_array_equal(run("ReduceMin<axes=[1], keepdims=0>(x)", x, device), x.min(1))
    np.testing.assert_array_equal(run("CumSum(x, one)", x, device), x.cumsum(1))


def test_a_long_sum_does_not_drift(device):
    x = np.full((1, 100_000, 2), 0.1, "float32")
    np.testing.assert_allclose(run("CumSum(x, one)", x, device), x.cumsum(1, float), rtol=2**-23)
    np.testing.assert_allclose(run("ReduceProd<axes=[1]>(x)", x[:, :9].copy(), device), 1e-9, rtol=1e-6)
