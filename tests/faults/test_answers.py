"""Faults that comparable libraries have had, each with a small input and an answer that every candidate must give."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import numdnn
from numdnn._runtime import registry
from numdnn._runtime.choosing import proposals
from numdnn._runtime.nesting import leaves_of
from numdnn._runtime.options import changed
from numdnn.backend import Candidate

NAN, INF = np.nan, np.inf
UNIT = {"x_scale": 1.0, "weight_scale": 1.0}
LONG = 2**21


def array(values, *shape, dtype="float32"):
    return np.array(values, dtype).reshape(shape or -1)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


ORDERS = pytest.mark.parametrize("order", [np.ascontiguousarray, channels_last])


@pytest.fixture
def gives(each_device):
    """`gives(expected, function, *arrays)`: its flattened results are those, with each candidate for its problems."""
    device = registry.device_named(registry.device_name(each_device))

    def check(expected, function, *arrays, rtol=0, atol=0):
        arrays = [numdnn.asarray(x, each_device) for x in arrays]
        problems = numdnn.capture(function, *arrays)._problems
        choices = [(p, offer.name) for p in problems for offer in proposals(p, device) if isinstance(offer, Candidate)]
        assert choices
        for choice in choices:
            with changed(pinned=(choice,)):
                results = leaves_of(numdnn.capture(function, *arrays)(*arrays))
            actual = np.concatenate([result.to_numpy("cpu").astype("float64").ravel() for result in results])
            np.testing.assert_allclose(actual, expected, rtol, atol, err_msg="{} -> {}".format(*choice))

    return check


def gradient(op, field, **options):
    """A function of `dy` and the op's arrays, which gives one of its gradients."""

    def function(dy, *arrays):
        _, saved = getattr(numdnn, op)(*arrays, **options, save=True)
        return getattr(getattr(numdnn, f"{op}_backward")(dy, saved, (field,)), field)

    return function


def test_a_filter_whose_size_one_axis_has_any_stride(gives):
    weight = np.lib.stride_tricks.as_strided(array([1] * 4 + [2] * 4), (2, 1, 2, 2), (16, 4, 8, 4))
    gives([8, 12, 20, 24, 16, 24, 40, 48], numdnn.conv, array(range(9), 1, 1, 3, 3), weight)


def test_negative_strides(gives):
    gives([34, 23, 12, 1], lambda x, w: numdnn.conv(x[..., ::-1], w), array(range(5), 1, 1, 5), array([1, 10], 1, 1, 2))


@ORDERS
def test_one_nan_pixel_spoils_only_its_own_outputs(gives, order):
    x, expected = ones(1, 72, 6, 6), np.full((80, 6, 6), 72.0)
    x[0, :, 2, 3] = expected[:, 2, 3] = NAN
    gives(expected.ravel(), numdnn.conv, order(x), ones(80, 72, 1, 1))
    gives(expected.ravel(), numdnn.conv_transpose, order(x), ones(72, 80, 1, 1))


@ORDERS
def test_a_zero_does_not_hide_an_infinite_weight(gives, order, each_device):
    x, weight, expected = ones(1, 72, 6, 6), ones(80, 72, 1, 1), np.full((80, 36), 2.0)
    x[:, 2:], weight[3, 40], weight[79, 71], expected[[3, 79]] = 0, INF, NAN, NAN
    gives(expected.ravel(), numdnn.conv, order(x), weight)
    constant = numdnn.constant(numdnn.asarray(weight, each_device))
    gives(expected.ravel(), lambda x: numdnn.conv(x, constant), order(x))


@ORDERS
def test_one_nan_channel_spoils_only_its_own_group(gives, order):
    x = ones(1, 12, 5)
    x[0, 3] = NAN
    for groups in (4, 12):
        sums = np.repeat(x.reshape(groups, -1, 5).sum(1), 12 // groups, 0)
        gives(sums.ravel(), lambda x, w, g=groups: numdnn.conv(x, w, groups=g), order(x), ones(12, 12 // groups, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("each_device", ["cuda"])
@pytest.mark.parametrize(
    ("order", "size", "groups", "value", "spoiled"),
    [
        (np.ascontiguousarray, 7, 128, NAN, 49),
        (np.ascontiguousarray, 31, 128, NAN, 961),
        (channels_last, 3, 32, NAN, 36),
        (channels_last, 1, 8, INF, 16),
    ],
)
def test_a_weight_that_is_padded_with_zeros_spreads_nothing(gives, order, size, groups, value, spoiled):
    x, weight = np.zeros((1, 128, 56, 56), "float16"), ones(128, 128 // groups, size, size, dtype="float16")
    expected, reach = np.zeros(x.shape), slice(28 - size // 2, 29 + size // 2)
    x[0, 0, 28, 28] = expected[0, : 128 // groups, reach, reach] = value
    assert np.count_nonzero(expected) == spoiled
    for op in (numdnn.conv, numdnn.conv_transpose):
        gives(expected.ravel(), lambda x, w, op=op: op(x, w, padding=size // 2, groups=groups), order(x), weight)


def test_an_infinite_weight_reaches_only_its_own_phase_of_a_stride(gives):
    weight, expected = ones(32, 16, 3, 3, dtype="float16"), np.zeros((32, 11, 11))
    for row, column in np.ndindex(3, 3):
        expected[:, row : row + 9 : 2, column : column + 9 : 2] += 16
    weight[0, 0, 1, 1] = expected[0, 1::2, 1::2] = INF
    x = channels_last(ones(1, 32, 5, 5, dtype="float16"))
    gives(expected.ravel(), lambda x, w: numdnn.conv_transpose(x, w, stride=2, groups=2), x, weight)


NORMS = {
    "batch": lambda x: numdnn.batch_norm(x, None, None, training=True),
    "group": lambda x: numdnn.group_norm(x, 2),
    "layer": lambda x: numdnn.layer_norm(x, x.shape[-1]),
}


@ORDERS
@pytest.mark.parametrize("norm", NORMS)
def test_variance_does_not_cancel(gives, norm, order):
    x = order(array([10000, 10001, 10002, 10003] * 2, 1, 2, 4))
    gives([-1.34164, -0.44721, 0.44721, 1.34164] * 2, NORMS[norm], x, atol=1e-5)


@ORDERS
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_first_value_that_stands_out_costs_float64_no_digits(gives, norm, order):
    x = np.random.default_rng(0).standard_normal((1, 2, 100_000))
    x[..., 0] = 1e9 / 3
    expected = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    gives(expected.ravel(), NORMS[norm], order(x), rtol=1e-13)


@ORDERS
@pytest.mark.parametrize(
    "norm",
    [
        gradient("batch_norm", "x", running_mean=None, running_var=None, training=True),
        gradient("group_norm", "x", num_groups=2),
        gradient("layer_norm", "x", normalized_shape=4),
    ],
    ids=NORMS,
)
def test_a_norms_gradient_of_huge_values_does_not_underflow(gives, norm, order):
    x, dy = (order(array(values * 2, 1, 2, 4)) for values in ([-1, 1, 1, -1], [1, 2, 4, -1]))
    gives(array([1, -1, 1, -1] * 2) * 2.0**-80, norm, dy, x * np.float32(2.0**80), rtol=1e-5)


@ORDERS
@pytest.mark.parametrize("norm", [*NORMS.values(), lambda x: numdnn.rms_norm(x, 4)], ids=[*NORMS, "rms"])
def test_squares_do_not_overflow(gives, norm, order):
    for size in (1.5e19, 1e20, 1e37):
        x = order(array([-1, 1, 1, -1] * 2, 1, 2, 4))
        gives(x.ravel(), norm, x * np.float32(size), rtol=1e-6)


@ORDERS
@pytest.mark.parametrize("shape", [(3, 7, 11), (9, 64, 65)], ids=["one block", "many"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param(bfloat16, id="bfloat16")])
def test_a_constant_channel_gives_exactly_the_bias(gives, order, shape, dtype):
    levels, bias = array([0.7, 1e3, 1234.567, 1e5, 1e7 / 3, 1e10 / 7, -1e20, 1e30], 1, 8, 1, 1), array(range(8))
    x = order(np.broadcast_to(levels, (shape[0], 8, *shape[1:])).astype(dtype))
    expected = np.broadcast_to(bias.reshape(8, 1, 1), x.shape).ravel()
    gives(expected, lambda x, w, b: numdnn.batch_norm(x, None, None, w, b, training=True), x, bias + 3, bias)
    gives(expected, lambda x, w, b: numdnn.group_norm(x, 8, w, b), x, bias + 3, bias)


@pytest.mark.parametrize("length", [768, 1001])
def test_a_constant_row_normalises_to_zero(length):
    x = np.repeat(array([0.7, 1234.567, 1e7 / 3, 1e10 / 7], -1, 1), length, 1)
    assert not numdnn.layer_norm(x, length).any()


@ORDERS
@pytest.mark.parametrize("norm", NORMS)
def test_an_infinity_spoils_only_what_is_normalised_with_it(gives, norm, order):
    for first in ([INF, 0], [0, -INF]):
        gives([NAN, NAN, -1, 1], NORMS[norm], order(array([*first, 1, 3], 1, 2, 2)), atol=1e-5)


def test_many_rows_of_one_channel(gives):
    gives([-0.99998, 0.99998] * 70000, NORMS["batch"], array([0, 1] * 70000, -1, 1), atol=1e-6)


def test_many_groups_in_a_norm(gives):
    gives([-0.99998, 0.99998] * 70000, lambda x: numdnn.group_norm(x, 70000), array([0, 1] * 70000, 1, -1), atol=1e-6)


def _tenths(*shape):
    return np.full(shape, 0.1, "float32")


# Each adds up LONG tenths, twice over.
LONG_SUMS = {
    "sum": lambda: (lambda x: numdnn.sum(x, 0), _tenths(LONG, 2)),
    "bias": lambda: (gradient("linear", "bias"), _tenths(LONG, 2), ones(LONG, 1), ones(2, 1), ones(2)),
    "weight": lambda: (gradient("linear", "weight"), _tenths(LONG, 1), ones(LONG, 2), ones(1, 2)),
    "depthwise weight": lambda: (
        gradient("conv", "weight", groups=2),
        _tenths(1, 2, LONG),
        ones(1, 2, LONG),
        ones(2, 1, 1),
    ),
    "broadcast operand": lambda: (gradient("add", "b"), _tenths(LONG, 2), ones(LONG, 2), ones(2)),
    "batch norm's bias": lambda: (gradient("batch_norm", "bias"), _tenths(LONG, 2), ones(LONG, 2), *[ones(2)] * 4),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_does_not_drift(gives, name):
    gives([LONG / 10] * 2, *LONG_SUMS[name](), rtol=32 * 2**-23)


@ORDERS
@pytest.mark.parametrize("each_device", ["cpu"])
@pytest.mark.parametrize("channels", [85, 455])
@pytest.mark.parametrize("value", [0.1, 0.7, 1.9])
def test_a_deep_product_of_equal_terms_does_not_drift(gives, value, channels, order):
    """Only the CPU backend promises to add in short runs."""
    x, weight = order(np.full((1, channels, 17), value, "float32")), ones(8, channels, 9)
    expected, rtol, input_gradient = 9 * channels * float(x[0, 0, 0]), 32 * 2**-23, gradient("conv", "x", padding=8)
    with numdnn.options(precision="strict"):
        gives(expected, numdnn.conv, x, weight, rtol=rtol)
        gives(expected, numdnn.linear, x[..., :9].reshape(1, -1), weight.reshape(8, -1), rtol=rtol)
        gives(expected, input_gradient, x, order(ones(1, 8, 9)), weight.swapaxes(0, 1), rtol=rtol)


@ORDERS
@pytest.mark.parametrize("op", ["interpolate", "adaptive_avg_pool", "adaptive_max_pool"])
def test_the_gradient_of_a_pixel_that_many_outputs_read_does_not_drift(gives, op, order):
    options = {"size" if op == "interpolate" else "output_size": (4, 4096)}
    arrays = order(_tenths(1, 8, 4, 4096)), order(ones(1, 8, 1, 1))
    gives([4 * 4096 / 10] * 8, gradient(op, "x", **options), *arrays, rtol=32 * 2**-23)


@ORDERS
def test_a_float64_average_does_not_drift(gives, order):
    x = order(np.full((1, 8, 64, 64), 0.7))
    gives([0.7] * 8, lambda x: numdnn.adaptive_avg_pool(x, 1), x, rtol=32 * 2**-52)


@ORDERS
def test_a_long_average_does_not_drift_or_overflow(gives, order):
    def average(x):
        return numdnn.adaptive_avg_pool(x, 1)

    gives([0.1] * 2, average, order(_tenths(1, 2, LONG)), rtol=32 * 2**-23)
    gives([1] * 2, average, order(ones(1, 2, 256, 256, dtype="float16")))


def test_an_empty_batch_leaves_the_running_statistics(each_device):
    x, mean, variance = (numdnn.asarray(a, each_device) for a in (ones(0, 3, 5, 5), array([1, 2, 3]), array([4, 5, 6])))
    numdnn.batch_norm(x, mean, variance, training=True)
    assert [*mean.to_numpy("cpu"), *variance.to_numpy("cpu")] == [1, 2, 3, 4, 5, 6]


@ORDERS
def test_max_pool_keeps_nan_and_has_an_index_for_minus_infinity(gives, order):
    x, expected = order(array([1, NAN, -INF, -INF, NAN, 6, -INF, -INF] * 2, 1, 2, 2, 4)), [NAN, -INF] * 2 + [4, 2] * 2
    gives(expected, lambda x: numdnn.max_pool(x, 2, return_indices=True), x)
    gives(expected, lambda x: numdnn.adaptive_max_pool(x, (1, 2), return_indices=True), x)


@ORDERS
@pytest.mark.parametrize("kind", ["relu", "relu6"])
def test_a_clamp_keeps_nan_fused_or_not(gives, kind, order):
    x, weight = order(np.full((2, 2, 2), NAN, "float32")), ones(2, 2, 1)
    for function in (
        lambda x, w: numdnn.activation(x, kind),
        lambda x, w: numdnn.conv(x, w, activation=kind),
        lambda x, w: numdnn.conv(x, w[:, :1], groups=2, activation=kind),
        lambda x, w: numdnn.linear(x, w[..., 0], activation=kind),
        lambda x, w: numdnn.batch_norm(x, None, None, training=True, activation=kind),
        lambda x, w: numdnn.group_norm(x, 1, activation=kind),
    ):
        gives([NAN] * 8, function, x, weight)


def test_no_exponential_overflows_inside_an_activation(gives):
    x = array([-100, -14, 14, 100])
    gives([0, 0, 14, 100], lambda x: numdnn.activation(x, "gelu_tanh"), x, atol=1e-30)
    gives([0, 0, 1, 1], gradient("activation", "x", kind="gelu_tanh"), ones(4), x, atol=1e-30)


@pytest.mark.parametrize(
    ("op", "gates", "expected"), [("lstm", 4, [0.761594, 0]), ("gru", 3, [0, -1]), ("rnn", 1, [1, -1])]
)
def test_no_exponential_overflows_inside_a_gate(gives, op, gates, expected):
    x = array([1e4, -1e4], 1, 2, 1)
    gives(expected, lambda x, w: getattr(numdnn, op)(x, [(w, w)])[0], x, ones(gates, 1), atol=1e-6)


def test_bfloat16_rounds_to_even_and_keeps_nan(gives):
    x = array([0x3F808000, 0x3F818000, 0x3F80C000, 0x7F800001], dtype="uint32").view("float32")
    expected = array([0x3F80, 0x3F82, 0x3F81, 0x7FC0], dtype="uint16").view(bfloat16).astype("float64")
    gives(expected, lambda x: numdnn.transform(x, dtype="bfloat16"), x)
    pairs = array([1, 2**-8, 1, 3 * 2**-8, 1, 3 * 2**-9, 1, NAN], 4, 2).astype(bfloat16)  # With those sums.
    gives(expected, lambda x: numdnn.add(x[:, 0], x[:, 1]), pairs)
    gives(expected, numdnn.linear, pairs, ones(1, 2, dtype=bfloat16))


def test_byte_products_do_not_saturate(gives):
    x, weight = np.full((1, 4, 4), 255, "uint8"), np.full((4, 1, 4), 127, "int8")
    gives([129540] * 4, lambda x, w: numdnn.quantized_linear(x[0, :1], w[:, 0], **UNIT), x, weight)
    gives([129540] * 4, lambda x, w: numdnn.quantized_conv(x, w, groups=4, **UNIT), x, weight)


@ORDERS
@pytest.mark.parametrize("groups", [1, 2])
def test_padding_stands_for_the_zero_point(gives, groups, order):
    x, weight = order(np.full((1, groups, 2, 2), 130, "uint8")), ones(groups, 1, 3, 3, dtype="int8")
    options = {**UNIT, "x_zero_point": 128, "padding": 1, "groups": groups}
    gives([8] * 4 * groups, lambda x, w: numdnn.quantized_conv(x, w, **options), x, weight)


@ORDERS
def test_depthwise_with_two_outputs_for_each_channel(gives, order):
    x, weight = order(array([1] * 9 + [10] * 9, 1, 2, 3, 3)), array(np.repeat([1, 2, 3, 4], 9), 4, 1, 3, 3)
    expected, bytes_ = [9, 18, 270, 360], (x.astype("uint8"), weight.astype("int8"))
    gives(expected, lambda x, w: numdnn.conv(x, w, groups=2), x, weight)
    gives(expected, lambda x, w: numdnn.quantized_conv(x, w, groups=2, **UNIT), *bytes_)
    gives([3] * 9 + [7] * 9, gradient("conv", "x", groups=2), ones(1, 4, 1, 1), x, weight)
    gives([1] * 18 + [10] * 18, gradient("conv", "weight", groups=2), ones(1, 4, 1, 1), x, weight)


@pytest.mark.parametrize(("op", "gates", "h"), [("lstm", 4, 0.514386), ("gru", 3, 0.161855), ("rnn", 1, 0.905148)])
def test_the_reverse_direction_starts_at_a_sequences_own_end(gives, op, gates, h):
    def short_sequence(x, w, lengths):
        cell = (w, w, w[:, 0], w[:, 0])
        return getattr(numdnn, op)(x, [cell, cell], lengths=lengths, bidirectional=True)[0][:, 1]

    x, halves = array([1, 1, 1, NAN, 1, NAN], 3, 2, 1), ones(gates, 1) / 2
    gives([h, h, 0, 0, 0, 0], short_sequence, x, halves, array([3, 1], dtype="int64"), atol=1e-6)
