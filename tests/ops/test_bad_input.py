"""Every argument of every public function, given what it cannot take and what it barely can.

An op that CALLS does not name gets its plain case. test_errors.py checks the words of messages.
"""

import copy
import inspect
import math

import numpy as np
import pytest

import numdnn
from numdnn._arrays.array import wrap
from numdnn._runtime import calling
from numdnn._runtime.nesting import form_of, leaves_of, rebuild
from numdnn.backend import Problem, Tensor
from numdnn.backend.tensor import dense_strides

from ..plain import by_name, ops_beyond, plain_case

pytestmark = pytest.mark.usefixtures("reference")


def ramp(*shape, dtype="float32"):
    return (np.arange(math.prod(shape)) % 5 + 1).reshape(shape).astype(dtype)


def arguments_of(case):
    return {name: ramp(*entry.shape, dtype=entry.dtype) for name, entry in case.inputs.items()} | case.attributes


def recurrent(gates, state):
    weights = [(ramp(gates * 2, 3), ramp(gates * 2, 2), ramp(gates * 2), ramp(gates * 2))]
    return {"x": ramp(4, 2, 3), "weights": weights, "state": state, "lengths": np.array([4, 2])}


X, W, BYTES = ramp(2, 2, 4, 4), ramp(2, 2, 3, 3), ramp(2, 2, 4, 4, dtype="int8")
SLIDE = {"stride": (1, 1), "padding": 1}
AFFINE = {"weight": ramp(2), "bias": ramp(2)}
SCALED = {"x": BYTES, "bias": ramp(2), "x_scale": 1.0, "weight_scale": ramp(2), "y_scale": 1.0}

CALLS = {
    "activation": {"x": X, "kind": ("leaky_relu", 0.5)},
    "adaptive_avg_pool": {"x": X, "output_size": (3, 2)},
    "adaptive_max_pool": {"x": X, "output_size": 3, "return_indices": True},
    "add": {"a": X, "b": ramp(2, 1, 4)},
    "add_backend_path": {"path": "."},
    "asarray": {"x": X},
    "avg_pool": {"x": X, "kernel_size": 3, **SLIDE},
    "backends": {},
    "batch_norm": {"x": X, "running_mean": ramp(2), "running_var": ramp(2), **AFFINE, "residual": -X, "training": True},
    "capture": {"function": numdnn.softmax, "inputs": X},
    "concat": {"arrays": [X, ramp(2, 3, 4, 4)], "axis": 1},
    "constant": {"weight": W},
    "conv": {"x": X, "weight": W, "bias": ramp(2), "residual": -X, "activation": "silu", **SLIDE},
    "conv_backward_input": {"dy": X, "weight": W, "input_shape": X.shape, **SLIDE},
    "conv_backward_weight": {"dy": X, "x": -X, "weight_shape": W.shape, **SLIDE},
    "conv_transpose": {"x": X, "weight": W, "bias": ramp(2), **SLIDE},
    "copy": {"x": X, "out": -X},
    "dequantize": {"x": BYTES, "scale": ramp(2), "zero_point": ramp(2, dtype="int32"), "axis": 1},
    "devices": {},
    "elementwise": {"function": np.multiply, "arrays": [X, ramp(4)]},
    "empty": {"shape": (2, 3)},
    "group_norm": {"x": X, "num_groups": 2, **AFFINE},
    "gru": recurrent(3, ramp(1, 2, 2)),
    "interpolate": {"x": X, "size": (3, 5)},
    "layer_norm": {"x": X, "normalized_shape": (2,), **AFFINE, "axis": 1},
    "linear": {"x": X, "weight": ramp(4, 4), "bias": ramp(4), "residual": -X},
    "lstm": recurrent(4, (ramp(1, 2, 2), ramp(1, 2, 2))),
    "matmul": {"a": X, "b": ramp(2, 4, 4), "bias": ramp(4), "residual": -X},
    "max_pool": {"x": X, "kernel_size": (3, 3), **SLIDE},
    "multiply": {"a": X, "b": ramp(4)},
    "options": {"threads": 1},
    "quantize": {"x": X, "scale": 0.5},
    "quantized_conv": {"weight": W.astype("int8"), **SCALED, **SLIDE},
    "quantized_linear": {"weight": ramp(2, 4, dtype="int8"), **SCALED},
    "rms_norm": {"x": X, "normalized_shape": 4, "weight": ramp(4)},
    "rnn": recurrent(1, ramp(1, 2, 2)),
    "softmax": {"x": X},
    "sum": {"x": X, "axis": (0, 2)},
    "synchronize": {},
    "take": {"x": X, "indices": np.array([[3, 0], [-1, 2]]), "axis": 2},
    "transform": {"x": X, "order": "channels_last"},
    "zeros": {"shape": 3},
}
CALLS |= {op: arguments_of(plain_case(op)) for op in ops_beyond(CALLS)}

FUNCTIONS = [name for name in numdnn.__all__ if inspect.isfunction(getattr(numdnn, name))]
POSITIVE = {"stride", "dilation", "groups", "num_groups", "kernel_size", "output_size", "size", "threads"}
ANY_DEVICE = {"asarray", "capture", "constant", "copy"}
NONSENSE = [object(), "non sense", b"1", {"a": 1}, 1j, math.nan, [[object()]], np.array([None, 1]), np.ones(3, "i2")]
EDGES = [None, (), 0, -1, 0.5, 7, 2**50, 2**63, -(2**63), 10**400, (1,) * 70]


def parameters(name):
    return inspect.signature(getattr(numdnn, name)).parameters


def call(name, arguments):
    if name == "capture":
        return numdnn.capture(arguments["function"], arguments["inputs"])
    if name == "options":
        with numdnn.options(**arguments):
            return None
    return by_name(getattr(numdnn, name))(**arguments)


def mapped(function, nest):
    return rebuild(form_of(nest), (leaf if leaf is None else function(leaf) for leaf in leaves_of(nest)))


def valid(name):
    """Every argument of a call that works, with its own arrays. A backward call follows from the forward one."""
    if name in CALLS:
        arguments = copy.deepcopy(CALLS[name])
    else:
        forward = name.removesuffix("_backward")
        result, saved = call(forward, copy.deepcopy(CALLS[forward]) | {"save": True})
        arguments = {
            "dy": mapped(np.ones_like, result[0] if "max_pool" in name and isinstance(result, tuple) else result),
            "saved": saved,
        }
    return {key: parameter.default for key, parameter in parameters(name).items()} | arguments


def with_out(name):
    arguments = valid(name)
    if "out" in arguments:
        result = call(name, arguments)
        arguments["out"] = mapped(lambda array: np.full_like(array, 7), getattr(result, "arrays", result))
    return arguments


def places(arguments, kind):
    """Each leaf of a type: its argument's name, itself, and a function that gives the arguments with it replaced."""
    for key, nest in arguments.items():
        leaves = list(leaves_of(nest))
        for index, leaf in enumerate(leaves):

            def replaced(value, key=key, nest=nest, before=leaves[:index], after=leaves[index + 1 :]):
                return arguments | {key: rebuild(form_of(nest), iter([*before, value, *after]))}

            if type(leaf) is kind:
                yield key, leaf, replaced


def is_refused(name, arguments):
    """Any other exception fails the test, and so does a refusal that comes after a write."""
    arrays = [leaf for _, leaf, _ in places(arguments, np.ndarray) if leaf.size < 1000]
    before = [array.tobytes() for array in arrays]
    try:
        call(name, arguments)
    except numdnn.Error as error:
        assert str(error) and [array.tobytes() for array in arrays] == before
        return True
    return False


@pytest.fixture(autouse=True)
def _what_is_accepted_is_consistent(monkeypatch, plugin, tmp_path):
    """No kernel may get a problem whose parts disagree. `plugin` undoes `add_backend_path`."""

    def checked(tasks, *arguments, make_plan=calling.make_plan, **keywords):
        for task in tasks:
            try:
                Problem.parse(str(task.problem))
            except numdnn.Error as error:
                pytest.fail(str(error))
        return make_plan(tasks, *arguments, **keywords)

    monkeypatch.setattr(calling, "make_plan", checked)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nonsense_is_refused(name):
    arguments = with_out(name)
    assert not is_refused(name, arguments)  # A cached plan must not let the rest through.
    for key in arguments:
        for value in NONSENSE:
            assert is_refused(name, arguments | {key: value}) or (key, value) == ("algorithm", "non sense"), (
                key,
                value,
            )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_odd_and_huge_numbers(name):
    arguments = valid(name)
    assert not is_refused(name, arguments)
    for key in arguments:
        for value in EDGES:
            assert is_refused(name, arguments | {key: value}) or key not in POSITIVE or value not in (0, -1), (
                key,
                value,
            )
    for key, number, replaced in places(arguments, int):
        assert is_refused(name, replaced(float(number))) and is_refused(name, replaced(np.array(number + 0.5))), key
        for value in EDGES:
            assert is_refused(name, replaced(value)) or key not in POSITIVE or value not in (0, -1), (key, value)


def unreadable(array):
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])["value"]
    wide = [array.astype(array.dtype.newbyteorder()), unaligned, records] if array.itemsize > 1 else []
    return [*wide, array.astype(object), array.astype("complex64"), np.ma.array(array), memoryview(array)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arrays_that_cannot_be_read_are_refused(name):
    arguments = with_out(name)
    assert not is_refused(name, arguments)
    for key, array, replaced in places(arguments, np.ndarray):
        elsewhere = wrap(Tensor(array.shape, dense_strides(array.shape), array.dtype.name), 4096, "cuda:0", None)
        for wrong in unreadable(array) + [elsewhere] * (name not in ANY_DEVICE):
            assert is_refused(name, replaced(wrong)), (key, wrong)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arrays_of_other_shapes_and_dtypes(name):
    for key, array, replaced in places(valid(name), np.ndarray):
        others = [array[None], array.ravel()[:1].reshape(()), np.broadcast_to(array, (2**50, *array.shape))]
        others += [array.take(range(size), axis, mode="wrap") for axis in range(array.ndim) for size in (0, 1, 5)]
        others += [array.astype(dtype) for dtype in ("float64", "float16", "int64", "uint8")]
        for other in others:
            alike = (other.shape, other.dtype) == (array.shape, array.dtype)
            assert is_refused(name, replaced(other)) or alike or name in CALLS or key != "dy", (key, other.shape)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "out" in parameters(name)])
def test_a_wrong_out_is_refused(name):
    arguments = with_out(name)
    assert not is_refused(name, arguments) and is_refused(name, arguments | {"out": ()})
    for key, out, replaced in places(arguments, np.ndarray):
        if key == "out":
            read_only = np.broadcast_to(out.copy(), out.shape)
            onto_itself = np.lib.stride_tricks.as_strided(out, strides=(0,) * out.ndim)
            for wrong in (out[None], out[..., 1:], out.astype("float64"), read_only, onto_itself):
                assert is_refused(name, replaced(wrong)), wrong


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "out" in parameters(name)])
def test_an_out_that_overlaps_an_argument_is_refused(name):
    arguments, memory = with_out(name), np.zeros(4096, np.uint8)

    def at(start, like):
        return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    for number, (_, array, replaced) in enumerate(places(arguments, np.ndarray)):
        at(2048, array)[...] = array  # Scales and lengths have to be valid.
        for other, (key, out, move) in enumerate(places(replaced(at(2048, array)), np.ndarray)):
            if key == "out" and other != number:
                apart = 2048 - out.nbytes
                assert not is_refused(name, move(at(apart, out)))
                assert is_refused(name, move(at(apart + out.itemsize, out)))
