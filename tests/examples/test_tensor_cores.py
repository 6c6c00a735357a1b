"""examples/tensor_cores.py, as a plug-in: assembled and emulated here, and run on a GPU."""

from pathlib import Path

import numpy as np
import pytest

import numdnn
from numdnn._runtime import registry
from numdnn_cuda.offline import OfflineGpu

from ..cuda.emulator import EmulatedGpu
from ..cuda.running import plan_of

SOURCE = (Path(__file__).parents[2] / "examples" / "tensor_cores.py").read_text("utf-8")


@pytest.mark.parametrize("where", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_it_serves_a_linear_layer_and_a_capture(where, plugin):
    numdnn.add_backend_path(plugin("squares", source=SOURCE))
    if where == "emulated":
        registry._devices["cuda:0"] = EmulatedGpu(80)
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, shape).astype("float16") for shape in ((19, 40), (21, 40)))  # Ragged squares.
    on_device = [numdnn.asarray(array, "cuda") for array in (x, weight)]
    with numdnn.options(algorithm="squares"):
        results = numdnn.linear(*on_device), numdnn.capture(numdnn.linear, *on_device)(*on_device)
    for result in results:
        np.testing.assert_array_equal(result.to_numpy("cpu"), x @ weight.T)


def test_it_assembles():
    from examples.tensor_cores import product

    plan, _ = plan_of(OfflineGpu("sm_80"), product, (1, 1), 32, *np.zeros((3, 16, 16), "float16"))
    assert len(plan.steps) == 1
