"""Random graphs give the same results with the passes on, with them off, and op by op in the reference."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime.options import changed

from .drawing import Program


def outcome(program, device, captured, **options):
    """The results and the running statistics: of a replay, or else of the calls one by one."""
    inputs = program.inputs(device)
    with changed(**options):
        results = numdnn.capture(program, *inputs)(*inputs) if captured else program(*inputs)
    return [array.to_numpy("cpu") for array in (*results, *program.state)]


def check(program, tolerance, device="cpu", **options):
    expected = outcome(program, "cpu", False, backend="reference")
    for passes in (True, False):
        found = outcome(program, device, True, passes=passes, **options)
        for result, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=tolerance * max(abs(wanted).max(), 1), rtol=0)


@pytest.fixture
def seeds(request, pytestconfig):
    """`seeds(count)` are this test's share of the batches. The long mode has many more."""
    cases, first = pytestconfig.getoption("cases"), (pytestconfig.getoption("seed") * 4 + request.param) * 10**6
    return lambda count: range(first, first + (cases // 40 if cases else count))


@pytest.mark.parametrize("seeds", range(4), indirect=True)
def test_the_passes_change_no_result(seeds):
    for seed in seeds(40):
        check(Program(seed, "float64"), 1e-9, backend="reference")


@pytest.mark.parametrize("seed", [9_000_080, 10_000_024])
def test_a_result_that_was_overwritten_is_not_computed_again(seed):
    """In these a Map has two results, and a later one reads both after one of them has changed."""
    check(Program(seed, "float64"), 1e-9, backend="reference")


@pytest.mark.parametrize("seeds", range(2), indirect=True)
def test_the_kernels_run_what_the_passes_make(seeds, each_device):
    """Each new chain is another kernel, so these are few. A smooth activation has no corner for a rounding to cross."""
    for seed in seeds(3):
        check(Program(seed, "float32", ("silu",)), 1e-4, each_device)
