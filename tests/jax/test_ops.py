"""numdnn.jax under JAX's transformations, and the core's functions on JAX's arrays."""

import inspect

import numpy as np
import pytest

import numdnn
from numdnn._ops import registry

from ..interop.calls import CALLS, assert_close, expectation


@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients(call, jax, ops, normal):
    name, arrays, options, y, dy, gradients = expectation(call, normal)

    def both(arrays, dy):
        result, pullback = jax.vjp(lambda arrays: getattr(ops, name)(**arrays, **options), arrays)
        return result, pullback(dy)[0]

    for function in (both, jax.jit(both)):
        jax.tree.map(assert_close, function(arrays, dy), (y, gradients))
    assert_close(getattr(ops, name)(**arrays, **options), y)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (2, 0)], ids=str)
def test_vmap_of_grad_and_grad_of_vmap(axes, jax, ops, normal):
    def ours(x, weight):
        return (ops.max_pool(ops.conv(x, weight, activation="relu"), 2) ** 2).mean()

    def theirs(x, weight):
        y = jax.nn.relu(jax.lax.conv(x, weight, (1, 1), "VALID", precision="highest"))
        return (y.reshape(2, 4, 2, 2, 2, 2).max((3, 5)) ** 2).mean()

    def transformed(loss):
        summed = jax.grad(lambda *arrays: jax.vmap(loss, axes)(*arrays).sum(), (0, 1))
        return jax.jit(lambda *arrays: (jax.vmap(jax.value_and_grad(loss, (0, 1)), axes)(*arrays), summed(*arrays)))

    shapes = zip(((2, 4, 6, 6), (4, 4, 3, 3)), axes, strict=True)
    arrays = [normal(*shape) if axis is None else np.moveaxis(normal(3, *shape), 0, axis) for shape, axis in shapes]
    jax.tree.map(assert_close, transformed(ours)(*arrays), transformed(theirs)(*arrays))


@pytest.mark.parametrize("call", CALLS)
def test_vmap_gives_what_a_loop_gives(call, jax, ops, normal):
    name, arrays, options, *_ = expectation(call, normal)
    samples = normal(3, *arrays.pop("x").shape)

    def function(x):
        return getattr(ops, name)(x, **arrays, **options)

    mapped = jax.jit(jax.vmap(function, -1)).lower(np.moveaxis(samples, 0, -1))
    with numdnn.options(backend="reference"):
        expected = np.stack([getattr(numdnn, name)(samples[at, ...], **arrays, **options) for at in range(3)])
    assert_close(mapped.compile()(np.moveaxis(samples, 0, -1)), expected)
    assert ("while" in mapped.as_text()) == (call == "batch_norm")  # Only statistics keep samples from folding.


def test_running_statistics_are_returned_and_the_given_ones_stay(jax, ops, normal):
    x, ones = normal(8, 3, 5), jax.numpy.ones(3)

    def step(x, statistics):
        y, *statistics = ops.batch_norm(x, *statistics, ones, training=True, momentum=0.5)
        return (y**3).sum(), statistics

    for function in (step, jax.jit(jax.grad(step, (0, 1), has_aux=True))):
        _, (mean, variance) = function(x, (ones, ones))
        assert_close(mean, (1 + x.mean((0, 2))) / 2)
        assert_close(variance, (1 + x.var((0, 2), ddof=1)) / 2)
    assert (np.asarray(ones) == 1).all()
    assert_close(jax.grad(lambda x: ops.batch_norm(x, ones, 4 * ones, eps=0).sum())(x), np.full_like(x, 0.5))
    with pytest.raises(numdnn.UnsupportedError, match="no gradient for running_mean"):
        jax.grad(lambda mean: ops.batch_norm(x, mean, ones).sum())(ones)


@pytest.mark.parametrize("wide", [False, True])
def test_indices_have_the_default_integer_type(wide, jax, ops):
    x = np.array([[[1, 5, 7, 2]]], np.float32)
    with jax.enable_x64(wide):
        y, pullback, indices = jax.vjp(lambda x: ops.max_pool(x, 2, return_indices=True), x, has_aux=True)
        assert indices.dtype == ("int64" if wide else "int32") and indices.tolist() == [[[1, 2]]]
        assert pullback(y)[0].tolist() == [[[0, 5, 7, 0]]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_beside_a_float32_bias(dtype, jax, ops):
    x, weight, bias = jax.numpy.ones((2, 8), dtype), jax.numpy.ones((8, 8), dtype), jax.numpy.ones(8)
    total, gradients = jax.jit(jax.value_and_grad(lambda *a: ops.linear(*a).sum(), (0, 1, 2)))(x, weight, bias)
    assert total == 144 and [(g.dtype, g.max()) for g in gradients] == [(dtype, 8), (dtype, 2), ("float32", 2)]


def test_only_the_gradients_asked_for_are_computed_and_nothing_visits_the_host(jax, ops, normal):
    x, weight = jax.numpy.asarray(normal(2, 4, 6, 6)), jax.numpy.asarray(normal(4, 4, 3, 3))
    function = jax.jit(jax.grad(lambda weight, x: ops.conv(x, weight).sum()))
    (call,) = [line for line in function.lower(weight, x).as_text().splitlines() if "custom_call" in line]
    assert "xla_buffer_python" in call and call.endswith("-> tensor<4x4x3x3xf32>")
    with jax.transfer_guard("disallow"):
        assert function(weight, x).devices() == x.devices()


def test_scan_and_checkpoint(jax, ops):
    layer = jax.checkpoint(lambda x, weight: (ops.linear(x, weight, activation="relu"), None))
    weights = 2 * np.stack([np.eye(4, dtype=np.float32)] * 3)
    assert (jax.grad(lambda x: jax.lax.scan(layer, x, weights)[0].sum())(np.ones((2, 4), np.float32)) == 8).all()


def test_errors_come_while_tracing(jax, ops, normal):
    x = normal(2, 4, 6, 6)
    for function, kind, message in [
        (lambda x: ops.conv(x, x[:, :3]), numdnn.ArgumentError, "conv: the input .* has 4 channels"),
        (lambda x: ops.max_pool(x > 0, 2), numdnn.ArgumentTypeError, "x is bool"),
        (lambda x: ops.conv(x, None), numdnn.Error, "weight"),
        (lambda x: ops.max_pool(x, x[0, 0, 0, 0]), numdnn.ArgumentTypeError, "an option cannot be"),
        (lambda x: ops.softmax(x, out=x), numdnn.ArgumentTypeError, "takes no out="),
        (lambda x: ops.linear(x, [[1.0] * 6]), numdnn.ArgumentTypeError, "weight is a list"),
        (numdnn.softmax, numdnn.ArgumentTypeError, r"being traced.* use numdnn\.jax"),
    ]:
        for transform in (jax.jit, jax.grad):
            with pytest.raises(kind, match=message):
                jax.eval_shape(transform(function), x)


def test_forward_mode_and_second_derivatives_raise(jax, ops, normal):
    x = jax.numpy.asarray(normal(4))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ops.softmax, (x,), (x,))
    with pytest.raises(ValueError, match="do not support JVP"):
        jax.grad(lambda x: jax.grad(lambda x: ops.softmax(x)[0])(x)[0])(x)


def test_signatures_are_the_cores(ops):
    for name in registry.entries():
        ours, core = (list(inspect.signature(getattr(module, name)).parameters.values()) for module in (ops, numdnn))
        assert ours == [parameter for parameter in core if parameter.name not in ("out", "accumulate", "save")]


def test_the_cores_results_are_row_major_and_keep_their_type(jax, normal):
    x = normal(2, 3, 4)
    y = numdnn.transform(jax.numpy.asarray(x), order="channels_last")
    assert numdnn.asarray(y).strides == (12, 4, 1) and np.array_equal(y + 0, x)
    _, indices = numdnn.max_pool(y, 4, return_indices=True)
    assert indices.dtype == "int64" and np.array_equal(indices, x.argmax(-1, keepdims=True))
    y.delete()
    with pytest.raises(numdnn.ArgumentTypeError, match="deleted"):
        numdnn.softmax(y)
