"""Offsets that 32 bits cannot hold, and counts that an axis of a grid cannot, in every op."""

import tempfile

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._arrays.array import wrap
from numdnn._runtime import registry
from numdnn._runtime.choosing import Offers
from numdnn._runtime.options import changed
from numdnn.backend import Tensor

from .catalogue import DENSE, FLOAT_OPS, OPS, backward, fetch, images, step

IMAGES, CHANNELS, WIDTH = 2**18 + 1, 8, 1024  # The last image starts at element 2³¹.


def assert_close(actual, expected):
    """Two algorithms may differ by their rounding, and a wrong address gives something else altogether."""
    actual, expected = fetch(actual), fetch(expected)
    assert expected.any()
    unit = 0 if expected.dtype.kind == "i" else 2e-3 if expected.dtype == "float16" else 1e-5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=unit * float(abs(expected).max()))


def ending_with(last, count, device, order="last"):
    """`count` images, which are zero before `last`. On the CPU, zeros that are only read take no memory."""
    swapped = order == "last" and last.ndim == 3
    shape, dtype = (count, *(last.shape[:0:-1] if swapped else last.shape[1:])), last.dtype.name
    x = numdnn.asarray(np.zeros(shape, dtype)) if device == "cpu" else numdnn.zeros(shape, dtype, device)
    x = x.transpose(0, 2, 1) if swapped else x
    numdnn.copy(numdnn.asarray(last, device), x[-len(last) :])
    return x


def page_to_files(monkeypatch, folder):
    """Put huge results and workspaces in files, so that the system may write them out to make room."""
    in_memory = np.empty

    def empty(shape, dtype=float):
        if np.prod(shape) < 2**30:
            return in_memory(shape, dtype)
        with tempfile.TemporaryFile(dir=folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    monkeypatch.setattr(np, "empty", empty)


def check_forward(name, last, count, device, order):
    """The last images of a batch come out as they do alone."""
    alone, batch = (ending_with(last, n, device, order) for n in (len(last), count))
    assert_close(OPS[name](batch)[-len(last) :], OPS[name](alone))


def check_backward(name, last, count, device):
    """So do their gradients. The other images have no `dy`, and add nothing to those of the parameters."""

    def gradients(count):
        y, saved = OPS[name](ending_with(last, count, device), save=True)
        dy = np.random.default_rng(1).standard_normal((len(last), *y.shape[1:])).astype(last.dtype)
        del y
        return backward(name, ending_with(dy, count, device), saved)

    for actual, expected in zip(gradients(count), gradients(len(last)), strict=True):
        assert_close(actual[-len(expected) :], expected)


def test_the_catalogue_has_every_op():
    differentiable = {name.removesuffix("_backward") for name in numdnn.__all__ if name.endswith("_backward")}
    assert {name.partition(",")[0] for name in FLOAT_OPS} == differentiable
    quantized, tabled = {name for name in numdnn.__all__ if "quantize" in name}, {case.op for case in testing.cases()}
    assert {name.partition(",")[0] for name in OPS} == differentiable | quantized | tabled


@pytest.mark.parametrize("name", OPS)
def test_more_images_than_a_grid_axis_counts(name, each_device):
    last = images(name, (2, 4, 3))
    check_forward(name, last, 66000, each_device, "last")
    if name in FLOAT_OPS:
        check_backward(name, last, 66000, each_device)


@pytest.mark.parametrize("name", [name for name in OPS if name not in DENSE])
def test_more_channels_and_groups_than_a_grid_axis_counts(name, each_device):
    x = images(name, (1, 2 * 66000, 2))
    with numdnn.options(backend="reference"):
        expected = step(name, numdnn.asarray(x))
    for pair in zip(step(name, numdnn.asarray(x, each_device)), expected, strict=True):
        assert_close(*map(numdnn.asarray, pair))


@pytest.mark.parametrize("name", OPS)
def test_images_more_than_2_to_the_31_elements_apart(name, tmp_path):
    def apart(like, file):
        pitch = (2**31 + 64) * like.itemsize
        memory = np.memmap(tmp_path / file, "uint8", "w+", shape=pitch + like.nbytes)  # A hole takes no space.
        (tmp_path / file).unlink()
        array = np.ndarray(like.shape, like.dtype, memory, strides=(pitch, *like.strides[1:]))
        return numdnn.asarray(array)

    x = images(name, (2, 8, 16))
    expected = OPS[name](numdnn.asarray(x))
    assert_close(OPS[name](numdnn.copy(x, apart(x, "x")), out=apart(fetch(expected), "out")), expected)


# The catalogue's images have one axis. These layers have algorithms for two: the weight's shape, the groups,
# whether the channels are last, and the dtype on a GPU.
PLANAR_LAYERS = {
    "dense": ((16, 16, 3, 3), 1, True, "float32"),
    "narrow groups": ((16, 8, 3, 3), 2, True, "float16"),
    "depthwise": ((16, 1, 3, 3), 16, True, "float16"),
    "wide depthwise": ((16, 1, 9, 9), 16, False, "float16"),
}


def spread(arrays, axis, device, folder):
    """Copies of arrays of one layout, whose ends on `axis` are over 2³¹ elements apart. They share the gaps."""
    like = arrays[0]
    strides = [stride // like.itemsize for stride in like.strides]
    strides[axis] = 2**31 // (like.shape[axis] - 1) // 64 * 64 + 64
    tensor = Tensor(like.shape, tuple(strides), like.dtype.name)
    nbytes = tensor.span[1] + len(arrays) * like.nbytes
    if device == "cpu":
        memory = numdnn.asarray(np.memmap(folder / "hole", "uint8", "w+", shape=nbytes))
        (folder / "hole").unlink()
    else:
        memory = numdnn.empty(nbytes, "uint8", device)
    views = (wrap(tensor, memory._address + i * like.nbytes, memory.device, memory) for i in range(len(arrays)))
    return [numdnn.copy(numdnn.asarray(array, device), view) for array, view in zip(arrays, views, strict=True)]


@pytest.mark.parametrize("axis", [0, 2], ids=["images", "rows"])
@pytest.mark.parametrize("layer", PLANAR_LAYERS)
def test_every_candidate_for_planes_that_span_more_than_2_to_the_31_elements(layer, axis, each_device, tmp_path):
    (shape, groups, last, dtype), random = PLANAR_LAYERS[layer], np.random.default_rng(0)
    dtype = "float32" if each_device == "cpu" else dtype
    weight, *planes = (random.integers(-1, 2, size).astype(dtype) for size in (shape, *[(2, 16, 16, 16)] * 3))
    planes = [np.moveaxis(plane, -1, 1) if last else plane for plane in planes]
    x, dy, out = spread(planes, axis, each_device, tmp_path)
    weight, window = numdnn.asarray(weight, each_device), {"padding": shape[2] // 2, "groups": groups}
    passes = (
        (lambda a, b, out: numdnn.conv(a, b, **window, out=out), x, weight, out),
        (lambda a, b, out: numdnn.conv_backward_input(a, b, x.shape, **window, out=out), dy, weight, out),
        (lambda a, b: numdnn.conv_backward_weight(a, b, shape, **window), dy, x),
    )
    for function, *arrays in passes:
        copies = [numdnn.asarray(fetch(array).copy()) for array in arrays]
        with numdnn.options(backend="reference"):
            expected = function(*copies)
        with numdnn.options(precision="tf32"):
            (problem,) = numdnn.capture(function, *arrays)._problems
            for name in Offers(problem, registry.device_named(x.device)).candidates:
                numdnn.copy(numdnn.zeros(out.shape, dtype, each_device), out)
                with changed(algorithm=name):
                    assert_close(function(*arrays), expected)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("order", ["last", "first"])
@pytest.mark.parametrize("name", OPS)
def test_more_than_2_to_the_31_elements(name, order, each_device):
    check_forward(name, images(name, (2, CHANNELS, WIDTH), "float16"), IMAGES, each_device, order)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("name", FLOAT_OPS)
def test_gradients_of_more_than_2_to_the_31_elements(name, each_device, monkeypatch, tmp_path):
    if each_device == "cpu" and name in ("lstm", "gru", "rnn"):  # They hold up to 24 GiB.
        page_to_files(monkeypatch, tmp_path)
    check_backward(name, images(name, (2, CHANNELS, WIDTH), "float16"), IMAGES, each_device)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("order", ["last", "first"])
def test_statistics_of_more_than_2_to_the_31_elements(order, each_device):
    last = images("batch_norm", (2, CHANNELS, WIDTH), "float16")
    values, count = last.astype("float64"), IMAGES * WIDTH
    mean, square = (np.sum(terms, (0, 2), keepdims=True) / count for terms in (values, values**2))
    expected = (values - mean) / np.sqrt(square - mean**2 + 1e-5)
    y = numdnn.batch_norm(ending_with(last, IMAGES, each_device, order), None, None, training=True)
    assert_close(y[-2:], numdnn.asarray(expected.astype("float16")))


@pytest.mark.usefixtures("large")
def test_the_last_of_many_long_rows(each_device):
    y = numdnn.softmax(numdnn.asarray(np.zeros((2**21 + 1, 1024), "float16"), each_device))
    assert (fetch(y[-1]) == 1 / 1024).all()
