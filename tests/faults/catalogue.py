"""One use of every op, as a function of `(N, C, W)` images on any device. No image affects another's result."""

import numpy as np

import numdnn
from numdnn._runtime.nesting import leaves_of

from ..plain import has_gradient, ops_beyond, plain_case


def _new(x, *shape, dtype=None):
    """A parameter for `x`, the same each time."""
    values = np.resize([0.5, -1, 0.25, 1, -0.5], shape) * (4 if dtype == "int8" else 1)
    return numdnn.asarray(values.astype(dtype or x.dtype), x.device)


def _vector(x):
    return _new(x, x.shape[1])


def _filters(x, taps, dtype=None):
    return _new(x, x.shape[1], x.shape[1], taps, dtype=dtype)


def _depthwise(op, x, **options):
    return op(x, _new(x, x.shape[1], 1, 3, dtype=x.dtype), padding=1, groups=x.shape[1], **options)


def _rows(op, x, *parameters, out=None, **options):
    """An op of the last axis, on the channels."""
    results = op(x.transpose(0, 2, 1), *parameters, out=out and out.transpose(0, 2, 1), **options)
    y, *saved = results if options.get("save") else [results]
    y = next(leaves_of(y)).transpose(0, 2, 1)
    return (y, *saved) if saved else y


def _recurrent(op, gates, x, **options):
    hidden = max(x.shape[1] // gates, 1)  # So that no array is much larger than `x`.
    weights = [(_new(x, gates * hidden, x.shape[1]), _new(x, gates * hidden, hidden))]
    return _rows(lambda x, out, **more: op(x, weights, batch_first=True, out=out and (out, None), **more), x, **options)


def _sample(x, **options):
    grid = np.resize([-0.9, 0.2, 0.1, -0.3, 0.7, 0.1], (len(x), 1, 3, 2)).astype(x.dtype)
    return numdnn.grid_sample(x.reshape(*x.shape[:2], 1, x.shape[2]), numdnn.asarray(grid, x.device), **options)


def _ctc_loss(x, **options):
    steps, ones = (numdnn.asarray(np.full(len(x), n), x.device) for n in (min(x.shape[2], 8), 1))
    return numdnn.ctc_loss(x.transpose(2, 0, 1), ones.reshape(len(x), 1), steps, ones, **options)


def _statistics(x):
    return _vector(x), numdnn.asarray(np.full(x.shape[1], 2, x.dtype), x.device)


def _plain(op):
    """The op's plain case, with the images as each of its arrays."""
    case = plain_case(op)
    return lambda x, **options: getattr(numdnn, op)(**dict.fromkeys(case.inputs, x), **case.attributes, **options)


_SCALES = {"x_scale": 0.25, "weight_scale": 0.5, "y_scale": 0.25, "x_zero_point": 1}

FLOAT_OPS = {
    "conv": lambda x, **o: numdnn.conv(x, _filters(x, 1), _vector(x), **o),
    "conv, padded": lambda x, **o: numdnn.conv(x, _filters(x, 3), padding=1, **o),
    "conv, grouped": lambda x, **o: numdnn.conv(x, _new(x, x.shape[1], 2, 1), groups=x.shape[1] // 2, **o),
    "conv, depthwise": lambda x, **o: _depthwise(numdnn.conv, x, **o),
    "conv_transpose": lambda x, **o: numdnn.conv_transpose(x, _filters(x, 2), **o),
    "linear": lambda x, **o: _rows(numdnn.linear, x, _new(x, x.shape[1], x.shape[1]), **o),
    "matmul": lambda x, **o: numdnn.matmul(x, _new(x, x.shape[2], x.shape[2]), **o),
    "matmul, batched": lambda x, **o: numdnn.matmul(_new(x, x.shape[1], x.shape[1]), x, **o),
    "take": lambda x, **o: numdnn.take(x, numdnn.asarray(np.array([-1, 0, 0]), x.device), 2, **o),
    "attention": lambda x, **o: _rows(numdnn.attention, x, *[_new(x, 3, x.shape[1])] * 2, **o),
    "max_pool": lambda x, **o: numdnn.max_pool(x, 3, stride=1, padding=1, **o),
    "avg_pool": lambda x, **o: numdnn.avg_pool(x, 3, stride=1, padding=1, **o),
    "adaptive_max_pool": lambda x, **o: numdnn.adaptive_max_pool(x, 3, **o),
    "adaptive_avg_pool": lambda x, **o: numdnn.adaptive_avg_pool(x, 1, **o),
    "interpolate": lambda x, **o: numdnn.interpolate(x, x.shape[2] + 1, mode="linear", **o),
    "pad": lambda x, **o: numdnn.pad(x, ((0, 1),), mode="circular", **o),
    "grid_sample": _sample,
    "ctc_loss": _ctc_loss,
    "batch_norm": lambda x, **o: numdnn.batch_norm(x, *_statistics(x), _vector(x), _vector(x), **o),
    "group_norm": lambda x, **o: numdnn.group_norm(x, 2, _vector(x), _vector(x), **o),
    "layer_norm": lambda x, **o: numdnn.layer_norm(x, x.shape[1], _vector(x), _vector(x), axis=1, **o),
    "rms_norm": lambda x, **o: numdnn.rms_norm(x, x.shape[1], _vector(x), axis=1, **o),
    "log_softmax": lambda x, **o: numdnn.log_softmax(x, 1, **o),
    "activation": lambda x, **o: numdnn.activation(x, "relu", **o),
    "transform": lambda x, **o: numdnn.transform(x, order="channels_first", scale=0.5, **o),
    "add": lambda x, **o: numdnn.add(x, _new(x, x.shape[1], 1), **o),
    "multiply": lambda x, **o: numdnn.multiply(x, _new(x, x.shape[1], 1), **o),
    "elementwise": lambda x, **o: numdnn.elementwise(lambda x, w: x * w - 1, x, _new(x, x.shape[1], 1), **o),
    "sum": lambda x, **o: numdnn.sum(x, 2, **o),
    "concat": lambda x, **o: numdnn.concat([x[:, :, 1:], x[:, :, :1]], 2, **o),
    "lstm": lambda x, **o: _recurrent(numdnn.lstm, 4, x, **o),
    "gru": lambda x, **o: _recurrent(numdnn.gru, 3, x, **o),
    "rnn": lambda x, **o: _recurrent(numdnn.rnn, 1, x, **o),
}
BYTE_OPS = {
    "dequantize": lambda x, **o: numdnn.dequantize(x, 0.25, 1, **o),
    "quantized_conv": lambda x, **o: numdnn.quantized_conv(x, _filters(x, 1, "int8"), **_SCALES, **o),
    "quantized_conv, depthwise": lambda x, **o: _depthwise(numdnn.quantized_conv, x, **_SCALES, **o),
    "quantized_linear": lambda x, **o: _rows(
        numdnn.quantized_linear, x, _new(x, x.shape[1], x.shape[1], dtype="int8"), **_SCALES, **o
    ),
}
OPS = FLOAT_OPS | BYTE_OPS | {"quantize": lambda x, **o: numdnn.quantize(x, 0.25, 1, **o)}
OPS |= {op: _plain(op) for op in ops_beyond(OPS)}
FLOAT_OPS |= {op: use for op, use in OPS.items() if has_gradient(op)}

_OF_ROWS = ("linear", "attention", "lstm", "gru", "rnn")
# These have a weight for each pair of channels.
DENSE = (*_OF_ROWS, "conv", "conv, padded", "conv_transpose", "quantized_conv", "quantized_linear")
DENSE += ("matmul, batched",)


def images(name, shape, dtype="float32", seed=0):
    """Channels-last NumPy images for an op."""
    batch, channels, width = shape
    values = np.random.default_rng(seed).standard_normal((batch, width, channels), "float32")
    return (values * 4).astype("int8").swapaxes(1, 2) if name in BYTE_OPS else values.astype(dtype).swapaxes(1, 2)


def backward(name, dy, saved):
    """The gradients of one of FLOAT_OPS: that of the images, and then those of the parameters."""
    op = name.partition(",")[0]
    gradients = getattr(numdnn, f"{op}_backward")(dy.transpose(0, 2, 1) if op in _OF_ROWS else dy, saved)
    gradients = [gradients.log_probs.transpose(1, 2, 0)] if op == "ctc_loss" else gradients
    return [gradient for gradient in leaves_of(gradients) if gradient is not None]


def step(name, x):
    """The result, and the gradients if the result is its own `dy`, as NumPy arrays."""
    if name not in FLOAT_OPS:
        return [fetch(OPS[name](x))]
    y, saved = OPS[name](x, save=True)
    return [fetch(array) for array in (y, *backward(name, y, saved))]


def fetch(array):
    return array.to_numpy("cpu")
