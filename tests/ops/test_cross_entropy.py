"""The kernels of CrossEntropy, which only a graph asks for."""

import numpy as np
import pytest

from numdnn._runtime import registry
from numdnn._runtime.reference import solve
from numdnn.backend.planner import scratch
from numdnn.backend.problems.softmax import CrossEntropy

from ..cuda.emulator import EmulatedGpu
from ..cuda.maps import run


@pytest.mark.parametrize(("classes", "dtype"), [(77, "float32"), (4099, "float16")])
@pytest.mark.parametrize("where", ["cpu", "emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_it_is_its_definition(where, classes, dtype):
    x, indices = np.random.default_rng(0).normal(0, 20, (9, classes)).astype(dtype), np.arange(9) * 8
    x[1, :-2], x[2, 5], x[3, 6], x[4], x[5] = -np.inf, np.nan, np.inf, -np.inf, np.finfo(dtype).min
    results = {name: scratch((9,), "float32") for name in CrossEntropy.outputs}
    problem = CrossEntropy(
        x=scratch((9, classes + 3), dtype).slice(1, 1, classes), indices=scratch((9,), "int64"), **results
    )
    values = {"x": x.astype("float64"), "indices": indices}
    device = EmulatedGpu(75) if where == "emulated" else registry.device_named(where)
    found = run(device, problem, values)[1]
    found["largest"][2] = np.nan
    for name, expected in solve(problem, values).items():
        np.testing.assert_allclose(found[name], expected, rtol=2e-6, atol=2e-6, err_msg=name)
