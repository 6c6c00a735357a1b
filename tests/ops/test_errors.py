"""A wrong call raises a numdnn.Error that names the cause, and writes nothing."""

import numpy as np
import pytest

import numdnn
from numdnn._arrays.array import wrap
from numdnn.backend import Tensor

pytestmark = pytest.mark.usefixtures("reference")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, W, C = ones(2, 4, 6, 6), ones(4, 4, 3, 3), ones(4)
ELSEWHERE = wrap(Tensor(W.shape, (36, 9, 3, 1), "float32"), 4096, "cuda:0", None)
MISALIGNED = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)

VALID = {
    "conv": {"x": X, "weight": W, "padding": 1},
    "conv_transpose": {"x": X, "weight": W, "padding": 1},
    "conv_backward_input": {"dy": X, "weight": W, "input_shape": X.shape, "padding": 1},
    "conv_backward_weight": {"dy": X, "x": X, "weight_shape": W.shape, "padding": 1},
    "linear": {"x": X, "weight": ones(6, 6)},
    "max_pool": {"x": X, "kernel_size": 3, "stride": 1, "padding": 1},
    "avg_pool": {"x": X, "kernel_size": 3, "stride": 1, "padding": 1},
    "adaptive_avg_pool": {"x": X, "output_size": 6},
    "adaptive_max_pool": {"x": X, "output_size": 6},
    "activation": {"x": X, "kind": "relu"},
    "softmax": {"x": X},
    "log_softmax": {"x": X},
    "transform": {"x": X},
    "batch_norm": {"x": X, "running_mean": C, "running_var": C},
}

WRONG = [
    ("conv", {"x": ones(2, 3, 6, 6)}, ValueError, "has 3 channels.*takes 4"),
    ("conv", {"x": ones(4, 6)}, ValueError, r"x has shape \(4, 6\)"),
    ("conv", {"x": ones(2, 4, 0, 6)}, ValueError, "empty spatial axis"),
    ("conv", {"x": None}, TypeError, "x must be an array"),
    ("conv", {"x": [[1.0]]}, TypeError, r"x \(list\).*not an array"),
    ("conv", {"x": X.astype("int32")}, TypeError, "x is int32"),
    ("conv", {"x": X.astype("complex64")}, TypeError, "dtype of x is complex64"),
    ("conv", {"x": X.astype(">f4")}, TypeError, "dtype of x is >f4"),
    ("conv", {"x": np.ma.array(X)}, TypeError, "x is a masked array"),
    ("conv", {"x": MISALIGNED}, ValueError, "x is not aligned"),
    ("conv", {"weight": None}, TypeError, "weight must be an array"),
    ("conv", {"weight": W.astype("float64")}, TypeError, "weight is float64 and x is float32"),
    ("conv", {"weight": ones(4, 4, 3)}, ValueError, r"weight has shape \(4, 4, 3\)"),
    ("conv", {"weight": ones(4, 4, 0, 3)}, ValueError, "which is empty"),
    ("conv", {"weight": ones(4, 4, 9, 9)}, ValueError, "spans 9 does not fit an axis of size 6"),
    ("conv", {"weight": ELSEWHERE}, ValueError, "weight is on cuda:0 and x is on cpu"),
    ("conv", {"bias": ones(5)}, ValueError, r"bias has shape \(5,\), and must have \(4,\)"),
    ("conv", {"bias": C.astype("float16")}, TypeError, "bias is float16"),
    ("conv", {"residual": ones(1, 4, 6, 6)}, ValueError, "residual has shape"),
    ("conv", {"groups": 3}, ValueError, "groups=3"),
    ("conv", {"groups": 0}, ValueError, "groups=0"),
    ("conv", {"stride": 0}, ValueError, "stride=0"),
    ("conv", {"stride": 1.5}, TypeError, "stride=1.5"),
    ("conv", {"stride": (1, 1, 1)}, ValueError, "stride=.*2 spatial axes"),
    ("conv", {"stride": np.array([1, 1])}, TypeError, "cannot be a ndarray"),
    ("conv", {"dilation": 2**30}, ValueError, "dilation=1073741824"),
    ("conv", {"padding": -1}, ValueError, "padding=-1"),
    ("conv", {"padding": "full"}, ValueError, "padding='full'"),
    ("conv", {"padding": ((1, 1, 1), 1)}, ValueError, r"\(before, after\) pair"),
    ("conv", {"channel_axis": 2}, ValueError, "channel_axis=2"),
    ("conv", {"activation": "swish"}, ValueError, "activation='swish' must be one of relu"),
    ("conv", {"activation": 3}, TypeError, "activation="),
    ("conv_transpose", {"output_padding": 1}, ValueError, "output_padding=1"),
    ("conv_transpose", {"padding": 4}, ValueError, "leaves no output"),
    ("conv_transpose", {"weight": ones(3, 4, 3, 3)}, ValueError, "x has 4 channels"),
    ("conv_backward_input", {"input_shape": (2, 4, 7, 6)}, ValueError, "dy has shape"),
    ("conv_backward_input", {"input_shape": (6, 6)}, ValueError, "input_shape="),
    ("conv_backward_weight", {"weight_shape": (4, 4, 2, 2)}, ValueError, "dy has shape"),
    ("conv_backward_weight", {"weight_shape": 4}, ValueError, "weight_shape=4"),
    ("linear", {"weight": ones(6, 5)}, ValueError, r"weight \(6, 5\)"),
    ("max_pool", {"padding": 2}, ValueError, "padding=2 must be at most half"),
    ("max_pool", {"padding": ((3, 0), 0)}, ValueError, "nothing but padding"),
    ("max_pool", {"kernel_size": 0}, ValueError, "kernel_size=0"),
    ("max_pool", {"return_indices": True}, ValueError, "out has 1 arrays, and the call has 2 results"),
    ("avg_pool", {"kernel_size": 2**16, "padding": 2**15}, ValueError, "a window of more than"),
    ("conv", {"stride": {1, 2}}, TypeError, "stride=.* must be an integer"),
    ("transform", {"scale": 1e300}, ValueError, "must be finite, and from -3.4e"),
    ("avg_pool", {"ceil_mode": "yes"}, TypeError, "ceil_mode='yes'"),
    ("adaptive_avg_pool", {"output_size": (1, 2, 3)}, ValueError, "output_size="),
    ("activation", {"kind": None}, ValueError, "kind="),
    ("activation", {"kind": ("relu", 0.1)}, ValueError, "only leaky_relu and elu take a parameter"),
    ("activation", {"kind": ("elu", float("nan"))}, ValueError, "must be finite"),
    ("softmax", {"axis": 4}, ValueError, "axis=4 must be from -4 to 3"),
    ("transform", {"order": "nhwc"}, ValueError, "order='nhwc'"),
    ("transform", {"dtype": "int8"}, TypeError, "dtype='int8'"),
    ("transform", {"scale": "2"}, TypeError, "scale='2'"),
    ("batch_norm", {"running_var": None}, ValueError, "running_mean and running_var"),
    ("batch_norm", {"running_mean": None, "running_var": None}, ValueError, "running_mean and running_var"),
    ("batch_norm", {"training": True}, ValueError, "running_mean overlaps running_var"),
    ("batch_norm", {"x": ones(1, 4), "training": True}, ValueError, "more than one value per channel"),
    ("batch_norm", {"eps": -1}, ValueError, "eps=-1"),
    ("batch_norm", {"weight": ones(3)}, ValueError, "weight has shape"),
]


def out_for(op):
    return np.full(W.shape if op == "conv_backward_weight" else X.shape, 7, np.float32)


def assert_refused(op, arguments, kind, message):
    before = np.array(arguments["out"])
    with pytest.raises(kind, match=message) as caught:
        getattr(numdnn, op)(**VALID[op] | arguments)
    assert isinstance(caught.value, numdnn.Error)
    assert np.array_equal(arguments["out"], before)
    return caught.value


@pytest.mark.parametrize(("op", "arguments", "kind", "message"), WRONG)
def test_wrong_argument(op, arguments, kind, message):
    assert_refused(op, arguments | {"out": out_for(op)}, kind, message)


@pytest.mark.parametrize("op", VALID)
def test_wrong_out(op):
    out = out_for(op)
    assert getattr(numdnn, op)(**VALID[op], out=out) is out  # A cached plan must not let the rest through.
    assert_refused(op, {"out": out[1:]}, ValueError, "out has shape")
    assert_refused(op, {"out": out.astype("float64")}, TypeError, "out is float64")
    assert_refused(op, {"out": np.lib.stride_tricks.as_strided(out, strides=(0, 4, 4, 4))}, ValueError, "itself")
    out.flags.writeable = False
    assert_refused(op, {"out": out}, ValueError, "out is read-only")


@pytest.mark.parametrize("op", VALID)
def test_overlap_is_checked_on_every_call(op):
    name, shape, memory = next(iter(VALID[op])), out_for(op).shape, np.arange(1000, dtype=np.float32)
    first, near, far = memory[: X.size].reshape(X.shape), memory[4:], memory[500:]
    getattr(numdnn, op)(**VALID[op] | {name: first}, out=far[: np.prod(shape)].reshape(shape))
    assert_refused(op, {name: first, "out": near[: np.prod(shape)].reshape(shape)}, ValueError, f"out overlaps {name}")


def test_out_may_be_exactly_an_elementwise_input_or_the_residual():
    x = -X
    assert_refused("conv", {"x": x, "out": x}, ValueError, "out overlaps x")
    assert_refused("activation", {"x": x, "out": x.swapaxes(2, 3)}, ValueError, "out overlaps x")
    assert_refused("activation", {"x": x[0, 0, :2], "out": x[0, 0, 1:3]}, ValueError, "may be exactly that array")
    assert_refused("activation", {"x": x, "kind": "silu", "out": x, "save": True}, ValueError, "out overlaps x")
    assert numdnn.conv(X, W, padding=1, residual=x, out=x)[0, 0, 1, 1] == 35
    assert numdnn.activation(x, "relu6", out=x).max() == 6


def test_interleaved_views_do_not_overlap():
    both = ones(2, 6, 6, 8)
    numdnn.conv(both[..., :4], W, padding=1, channel_axis=-1, out=both[..., 4:])
    assert both[0, 1, 1].tolist() == [1] * 4 + [36] * 4


def test_accumulate_needs_a_float_out():
    with pytest.raises(numdnn.ArgumentError, match="accumulate=True needs an `out`"):
        numdnn.softmax(X, accumulate=True)
    image = X.astype("uint8")
    assert_refused("transform", {"x": image, "out": image + 1, "accumulate": True}, ValueError, "float dtype")


def test_a_refused_call_leaves_running_statistics():
    mean, variance = np.zeros(4, np.float32), ones(4)
    arguments = {"running_mean": mean, "running_var": variance, "training": True}
    assert_refused("batch_norm", arguments | {"out": ones(3)}, ValueError, "out has shape")
    variance.flags.writeable = False
    assert_refused("batch_norm", arguments | {"out": out_for("batch_norm")}, ValueError, "running_var is read-only")
    assert not mean.any()


def test_wrong_backward():
    y, saved = numdnn.conv(X, W, save=True)
    with pytest.raises(numdnn.ArgumentTypeError, match="must come from linear"):
        numdnn.linear_backward(y, saved)
    with pytest.raises(numdnn.ArgumentError, match="dy has shape"):
        numdnn.conv_backward(X, saved)
    with pytest.raises(numdnn.ArgumentError, match="needs='w' may name only x, weight, bias, residual"):
        numdnn.conv_backward(y, saved, "w")
    with pytest.raises(numdnn.ArgumentError, match=r"out\[2\] was given for a result that this call does not have"):
        numdnn.conv_backward(y, saved, out=(None, None, ones(4), None))


def test_an_error_does_not_show_the_plan_cache():
    error = assert_refused("conv", {"bias": ones(5), "out": out_for("conv")}, ValueError, "^conv: ")
    assert not isinstance(error.__context__.__context__, KeyError)


def test_a_result_too_large_for_memory():
    with pytest.raises(numdnn.OutOfMemoryError):
        numdnn.activation(np.broadcast_to(np.float32(1), (2**29, 2**29)), "relu")


def test_options_of_equal_value_share_no_verdict_and_all_integers_work():
    expected = numdnn.conv(X, W, stride=(2, 2))
    for stride in (2, np.int64(2), [2, 2], (2, np.int32(2))) * 2:
        assert np.array_equal(numdnn.conv(X, W, stride=stride), expected)
    for stride in (2.0, (2, 2.0), [2.0, 2], np.float32(2)):
        with pytest.raises(numdnn.ArgumentTypeError, match="must be an integer"):
            numdnn.conv(X, W, stride=stride)


def test_a_tensor_is_no_option_because_it_could_change(torch):
    with pytest.raises(numdnn.ArgumentTypeError, match="an option cannot be a Tensor"):
        numdnn.conv(X, W, stride=(1, torch.tensor(2)))


def test_a_size_that_overflows_in_a_backend(plugin):
    body = "def propose(self, problem, device): import struct; struct.pack('q', 2**63)"
    numdnn.add_backend_path(plugin("toy", body))
    with numdnn.options(backend="toy"), pytest.raises(numdnn.UnsupportedError, match="too large"):
        numdnn.activation(X, "relu")


def test_arrays_beyond_the_limits_of_addressing():
    nothing, one = numdnn.empty(0), numdnn.empty(1)
    for misuse in (
        lambda: numdnn.empty((0, 2**70)),
        lambda: nothing.reshape(0, 2**70),
        lambda: one.reshape((1,) * 65),
        lambda: one[(None,) * 64],
        lambda: numdnn.conv(X[:0], W, padding=2**30),
        lambda: numdnn.softmax(np.lib.stride_tricks.as_strided(C, (3,), (2**62,))),
    ):
        with pytest.raises(numdnn.ArgumentError, match=r"too large|axes"):
            misuse()
