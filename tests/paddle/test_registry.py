"""Every op of the registry is the core's under Paddle's autograd, and the newer ones are Paddle's own."""

import numpy as np
import pytest

import numdnn
from numdnn._ops import registry
from numdnn._runtime.nesting import form_of, leaves_of, rebuild

from ..interop.calls import assert_close
from ..plain import by_name, core_outcome, plain_arguments

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("op", registry.entries())
def test_values_and_gradients_are_the_cores(op, paddle, ops, normal):
    arrays, options = plain_arguments(op, normal)
    results, gradients = core_outcome(op, arrays, options)
    tensors = {
        name: rebuild(
            form_of(nest), (paddle.to_tensor(x, stop_gradient=name not in gradients) for x in leaves_of(nest))
        )
        for name, nest in arrays.items()
    }
    ours = [*leaves_of(by_name(getattr(ops, op))(**tensors, **options))]
    for actual, expected in zip(ours, results, strict=True):
        assert_close(actual.numpy(), expected)
    if gradients:
        sum((y * y).sum() / 2 for y in ours if y.is_floating_point()).backward()
    for name, nest in gradients.items():
        for tensor, expected in zip(leaves_of(tensors[name]), leaves_of(nest), strict=True):
            assert_close(tensor.grad.numpy(), expected)


def assert_alike(paddle, ours, theirs, leaves):
    outcomes = [[y, *paddle.grad(paddle.sin(y).sum(), leaves)] for y in (ours, theirs)]
    for actual, expected in zip(*outcomes, strict=True):
        assert_close(actual.numpy(), expected.numpy())


def test_norms_resizing_and_arithmetic_are_paddles(paddle, ops, normal):
    x, w = (paddle.to_tensor(normal(*shape), stop_gradient=False) for shape in ((2, 4, 3, 4), (4,)))
    functional = paddle.nn.functional
    for ours, theirs in [
        (ops.layer_norm(x, 4, w, w), functional.layer_norm(x, 4, w, w)),
        (ops.rms_norm(x, 4, w), x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w),
        (ops.group_norm(x, 2, w, w), functional.group_norm(x, 2, weight=w, bias=w)),
        (ops.interpolate(x, (5, 7), mode="linear") * w[0], functional.interpolate(x, (5, 7), mode="bilinear") * w[0]),
        (ops.sum(ops.multiply(ops.add(x, w), w), (0, 2)), ((x + w) * w).sum((0, 2))),
        (ops.concat([w, x[0, 0, 0].detach(), x[1, 1, 1]], 0), paddle.concat([w, x[0, 0, 0].detach(), x[1, 1, 1]])),
    ]:
        assert_alike(paddle, ours, theirs, [x, w])


@pytest.mark.parametrize(("op", "layer"), [("lstm", "LSTM"), ("gru", "GRU"), ("rnn", "SimpleRNN")])
def test_a_recurrent_stack_is_paddles(op, layer, paddle, ops, normal):
    x, layer = paddle.to_tensor(normal(2, 4, 3), stop_gradient=False), getattr(paddle.nn, layer)(3, 5, 2, "bidirect")
    cells = [cell for both in layer for cell in (both.cell_fw, both.cell_bw)]
    weights = [(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh) for cell in cells]
    ours = getattr(ops, op)(x, weights, lengths=[4, 2], bidirectional=True, batch_first=True)
    theirs = layer(x, sequence_length=paddle.to_tensor([4, 2]))
    flat = (paddle.concat([y.flatten() for y in leaves_of(results)]) for results in (ours, theirs))
    assert_alike(paddle, *flat, [x, *leaves_of(weights)])


def test_the_8_bit_ops_are_paddles_arithmetic_and_have_no_gradient(paddle, ops, normal):
    x, weight = paddle.to_tensor(normal(2, 3, 5)), paddle.to_tensor((20 * normal(4, 3, 2)).astype(np.int8))
    real = ops.dequantize(q := ops.quantize(x, 0.25), 0.25)
    assert_close(real.numpy(), (paddle.round(x * 4) / 4).numpy())
    y = ops.quantized_conv(q, weight, x_scale=0.25, weight_scale=1.0)
    assert_close(y.numpy(), paddle.nn.functional.conv1d(real, weight.astype("float32")).numpy())
    eighths = ops.quantize(x, 0.25, dtype="float8_e4m3fn")
    assert_close(ops.dequantize(eighths, 1.0).numpy(), (x * 4).astype(eighths.dtype).astype("float32").numpy())
    x.stop_gradient = False
    with pytest.raises(numdnn.UnsupportedError, match="no gradient for x"):
        ops.quantize(x, 0.25)
