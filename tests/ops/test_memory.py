"""asarray, empty, zeros, constant and copy."""

import numpy as np
import pytest

import numdnn

pytestmark = pytest.mark.usefixtures("reference")

PACKING = """
    understands = {"conv": "x weight y window"}
    packed = 0

    def propose(self, problem, device):
        def count(stream):
            Backend.packed += 1

        def run(part, planner):
            Reference().propose(part, device)[0].build(planner)

        def build(planner):
            def fill(target):
                planner.launch(count)
                run(backend.problems.elementwise.Transform(x=problem.weight, y=target), planner)

            room = planner.scratch(problem.weight.shape, "float32", (5, 4, 3, 2, 1, 0))
            weight = planner.pack(problem.weight, "reversed", room, fill)
            run(type(problem)(x=problem.x, weight=weight, y=problem.y, window=problem.window), planner)

        return [backend.Candidate("packing", build)]
"""


def test_asarray_is_a_view(normal):
    x = normal(3, 4)[::-1, ::2]
    array = numdnn.asarray(x, "cpu")
    assert (array.shape, array.strides, array.dtype, array.device) == ((3, 2), (-4, 2), "float32", "cpu")
    assert np.shares_memory(np.asarray(array), x) and np.array_equal(array, x)
    assert numdnn.asarray(array) is array


@pytest.mark.parametrize("dtype", ["float16", np.float64, np.dtype("uint8")])
@pytest.mark.parametrize("shape", [(), 5, (2, 0), [2, 3]])
def test_zeros(shape, dtype):
    np.testing.assert_array_equal(np.asarray(numdnn.zeros(shape, dtype)), np.zeros(shape, dtype), strict=True)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (((2, -1),), numdnn.ArgumentError, "negative size"),
        (((2**40, 2**40),), numdnn.ArgumentError, "too large"),
        (((2**29, 2**29),), numdnn.OutOfMemoryError, "cannot allocate"),
        ((2.5,), numdnn.ArgumentTypeError, "shape=2.5"),
        ((2, "int16"), numdnn.ArgumentTypeError, "dtype is int16"),
        ((2, "float32", "GPU 0"), numdnn.ArgumentError, "device='GPU 0'"),
        ((2, "float32", "cpu:1"), numdnn.DeviceError, "no device 'cpu:1'"),
        ((2, "float32", "tpu"), numdnn.DeviceError, "no backend for device 'tpu:0'"),
    ],
)
def test_empty_refuses(arguments, kind, message):
    with pytest.raises(kind, match=message):
        numdnn.empty(*arguments)


def test_copy_keeps_every_bit_between_any_strides():
    x = (np.arange(12).reshape(3, 4) + 2**62)[::-1]
    out = np.zeros((4, 6), np.int64)[:, ::2].T
    assert numdnn.copy(x, out) is out and np.array_equal(out, x)
    with pytest.raises(numdnn.ArgumentTypeError, match="out is float32"):
        numdnn.copy(x, numdnn.empty((3, 4)))


def test_a_constant_is_an_immutable_copy(normal):
    weight = normal(3, 4)
    values, held = weight.copy(), numdnn.constant(weight)
    weight[:] = 0
    assert np.array_equal(held, values) and numdnn.constant(held) is held
    assert not np.asarray(held).flags.writeable
    for out in (held, held[:]):
        with pytest.raises(numdnn.ArgumentError, match="read-only"):
            numdnn.copy(weight, out)


@pytest.fixture
def packing(plugin):
    numdnn.add_backend_path(plugin("packing", PACKING))
    return numdnn.backends()["packing"]


def test_a_constant_is_packed_once_for_each_view(packing, normal):
    weight = normal(8, 4)
    held = numdnn.constant(weight)
    for rows in (3, 3, 5):
        for half in (slice(4), slice(4, None)):
            x = normal(rows, 4)
            with numdnn.options(backend="packing"):
                np.testing.assert_allclose(numdnn.linear(x, held[half]), x @ weight[half].T, atol=1e-5)
    assert packing.packed == 2


def test_other_weights_are_never_cached_by_address(packing, normal):
    x, weight = normal(3, 4), normal(2, 4)
    with numdnn.options(backend="packing"):
        replay = numdnn.capture(lambda x: numdnn.linear(x, weight), x)
        for _ in range(2):
            weight += 1
            np.testing.assert_allclose(numdnn.linear(x, weight), x @ weight.T, atol=1e-5)
            np.testing.assert_allclose(replay(x), x @ weight.T, atol=1e-5)
    assert packing.packed == 4


def test_making_arrays_ignores_a_forced_algorithm():
    with numdnn.options(algorithm="gemm"):
        assert np.array_equal(numdnn.copy(numdnn.constant(np.ones(3, np.float32)), numdnn.zeros(3)), [1, 1, 1])
