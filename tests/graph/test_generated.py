"""Random graphs give the same results with the passes on, with them off, and op by op in the reference."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime.options import changed

from .drawing import Program


def outcome(program, device=None, **options):
    """The results and the running statistics: of a replay on `device`, or else of the calls one by one."""
    inputs = program.inputs()
    with changed(**options):
        results = numdnn.capture(program, *inputs)(*inputs) if device else program(*inputs)
    return [np.asarray(array) for array in (*results, *program.state)]


def check(program, tolerance, **options):
    expected = outcome(program, backend="reference")
    for passes in (True, False):
        found = outcome(program, "cpu", passes=passes, **options)
        for result, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=tolerance * max(abs(wanted).max(), 1), rtol=0)


@pytest.fixture
def seeds(request, pytestconfig):
    """`seeds(count)` are this test's share of the batches. The long mode has many more."""
    cases, first = pytestconfig.getoption("cases"), (pytestconfig.getoption("seed") * 4 + request.param) * 10**6
    return lambda count: range(first, first + (cases // 40 if cases else count))


@pytest.mark.parametrize("seeds", range(4), indirect=True)
def test_the_passes_change_no_result(seeds):
    for seed in seeds(60):
        check(Program(seed, "float64"), 1e-9, backend="reference")
