"""Products and lookups: which kernels they get, and those kernels in the emulator."""

from dataclasses import replace

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._runtime.choosing import choices_of
from numdnn_cuda.offline import OfflineGpu

from .checks import assert_no_local_memory
from .emulator import EmulatedGpu
from .test_assembly import Inspector


def half(*shape):
    return np.empty(shape, "float16")


class Unbuilt(OfflineGpu):
    def recipes(self, kernel, signature):
        return []

    def bind(self, kernel, signature, blocks, arguments):
        """Nothing is compiled."""


def algorithms(a, b, architecture="sm_90a"):
    """For the product and each gradient, its algorithm and then those of what it includes."""

    def both_passes(a, b):
        y, saved = numdnn.matmul(a, b, save=True)
        return y, numdnn.matmul_backward(y, saved)[:2]

    gpu, tasks = Unbuilt(architecture), numdnn.capture(both_passes, a, b)._tasks
    return [[choice.algorithm for choice in choices_of(problem, gpu, options)] for problem, options in tasks]


@pytest.mark.parametrize("b", [half(768, 3072), half(3072, 768).T], ids=["rows", "columns"])
def test_a_batch_that_folds_reaches_wgmma_with_no_copies(b):
    found = algorithms(half(8, 512, 768), b)
    assert len(found) == 3 and all(len(names) == 1 and names[0].startswith(("duet/", "choir/")) for names in found)


@pytest.mark.parametrize(("architecture", "tier"), [("sm_80", "/mma/"), ("sm_90a", "/wgmma/")])
def test_sizes_that_are_no_multiple_of_eight_stay_on_tensor_cores(architecture, tier):
    assert all(tier in names[0] for names in algorithms(half(4096, 768), half(50257, 768).T, architecture))


def test_few_rows_fill_the_gpu():
    assert algorithms(half(1, 768), half(50257, 768).T)[0] == ["dots/1"]
    assert "/split/" in algorithms(half(8, 3072), half(3072, 768), "sm_80")[0][0]


@pytest.mark.parametrize(
    ("pattern", "capability", "candidates"),
    [
        ("matmul/2x1x2x1x3x4,*", 75, "gemm/portable/batch/16x128"),
        ("matmul/6x600,*", 75, "gemm/portable/split"),
        ("matmul/3x3100,*", 75, "dots"),
        ("matmul/3x7x5,*", 75, "plain"),
        ("matmul/2x21x35,*", 80, "gemm/mma/batch"),
        ("matmul/70x45,*", 80, "padded"),
        ("take/3x132,*", 75, "take"),
    ],
)
def test_emulated(pattern, capability, candidates, as_cuda):
    """A product's gradients are further products, which a GPU runs."""
    as_cuda(gpu := EmulatedGpu(capability))
    gpu.multiprocessors = 4
    (case,) = testing.cases(pattern)
    case = replace(case, gradients=case.op == "take")
    testing.verify(case, "cuda", backend="cuda", candidates=candidates, first=True)


def test_the_kernels_assemble_without_local_memory():
    def calls(x, columns, rows, indices):
        gradient = numdnn.take_backward(*numdnn.take(rows, indices, save=True))
        return numdnn.matmul(x, columns), numdnn.matmul(x, rows), gradient.x

    tasks = numdnn.capture(calls, half(2, 4096), half(768, 4096).T, half(4096, 768), np.empty(4096, "int64"))._tasks
    gpu = Inspector("sm_80")
    for problem, options in tasks:
        choices_of(problem, gpu, options)
    assert {"matmul.dots", "matmul.add_parts", "take.add_up"} <= {kernel.factory for kernel in gpu.kernels}
    assert_no_local_memory(gpu.kernels)


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_index_out_of_range_gives_nan_and_no_gradient(where, request):
    if where == "emulated":
        request.getfixturevalue("as_cuda")(EmulatedGpu(75))
    table, indices = np.arange(12, dtype="float32").reshape(3, 4), np.array([-4, -3, 2, 3, 2**32, -(2**63)])
    y, saved = numdnn.take(numdnn.asarray(table, "cuda"), numdnn.asarray(indices, "cuda"), save=True)
    np.testing.assert_array_equal(y.to_numpy("cpu")[:, 1], [np.nan, 1, 9, np.nan, np.nan, np.nan])
    dx = numdnn.take_backward(y, saved).x
    np.testing.assert_array_equal(dx.to_numpy("cpu"), table * [[1], [0], [1]])
