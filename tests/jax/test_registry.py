"""Every op of the registry is the core's under JAX's transformations, and the newer ones are JAX's own."""

import numpy as np
import pytest

import numdnn
from numdnn._ops import registry

from ..interop.calls import assert_close
from ..plain import by_name, core_outcome, plain_arguments

# test_ops.py shows the same of the other layers.
FOLDS = {"add", "concat", "dequantize", "group_norm", "interpolate", "layer_norm", "multiply", "quantize", "rms_norm"}
FOLDS |= {"quantized_conv", "quantized_linear", "sum", "transform", "elementwise"}


def squares(results):
    return sum([(y**2).sum() / 2 for y in results if y.dtype == "float32"], 0.0)


@pytest.mark.parametrize("op", registry.entries())
def test_values_and_gradients_are_the_cores(op, jax, ops, normal):
    arrays, options = plain_arguments(op, normal)
    with numdnn.options(backend="reference"):
        results, gradients = core_outcome(op, arrays, options)

    def loss(moving):
        ours = jax.tree.leaves(by_name(getattr(ops, op))(**arrays | moving, **options))[: len(results)]
        return squares(ours), ours

    (_, ours), actual = jax.jit(jax.value_and_grad(loss, has_aux=True))({name: arrays[name] for name in gradients})
    jax.tree.map(
        assert_close, (ours, jax.tree.leaves(actual)), ([*map(jax.numpy.asarray, results)], jax.tree.leaves(gradients))
    )


@pytest.mark.parametrize("op", registry.entries())
def test_vmap_gives_what_a_loop_gives_in_one_call(op, jax, ops, normal):
    (arrays, options), first = plain_arguments(op, normal), registry.entry(op).arrays[0]
    samples = [arrays[first], jax.tree.map(np.flip, arrays[first])]
    stacked = jax.tree.map(lambda *x: np.stack(x, -1), *samples)
    mapped = jax.jit(jax.vmap(lambda x: by_name(getattr(ops, op))(**arrays | {first: x}, **options), -1)).lower(stacked)
    with numdnn.options(backend="reference"):
        expected = zip(*(core_outcome(op, arrays | {first: x}, options)[0] for x in samples), strict=True)
    for ours, theirs in zip(jax.tree.leaves(mapped.compile()(stacked)), expected, strict=False):
        assert_close(ours, jax.numpy.asarray(np.stack(theirs)))
    assert op not in FOLDS or "while" not in mapped.as_text()


def pairs(jax, ops):
    """The shapes of the arguments, our function, and JAX's."""
    xp, standardize = jax.numpy, jax.nn.standardize

    def lstm(x, w_ih, w_hh, b):
        def step(state, x):
            i, f, g, o = xp.split(x @ w_ih.T + state[0] @ w_hh.T + b, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * xp.tanh(g)
            return (h := jax.nn.sigmoid(o) * xp.tanh(c), c), h

        return jax.lax.scan(step, (xp.zeros((2, 3)),) * 2, x)[0][1][None]

    def gru(x, w_ih, w_hh):
        def step(h, x):
            (r, z, n), (s, t, m) = xp.split(x @ w_ih.T, 3, -1), xp.split(h @ w_hh.T, 3, -1)
            h += jax.nn.sigmoid(-z - t) * (xp.tanh(n + jax.nn.sigmoid(r + s) * m) - h)
            return h, h

        return jax.lax.scan(step, xp.zeros((2, 3)), x)[1]

    def rnn(x, w_ih, w_hh):
        return jax.lax.scan(lambda h, x: (xp.tanh(x @ w_ih.T + h @ w_hh.T),) * 2, xp.zeros((2, 3)), x)[1]

    return {
        "layer_norm": (
            [(3, 4, 5), (4,)],
            lambda x, w: ops.layer_norm(x, 4, w, axis=1),
            lambda x, w: standardize(x, 1, epsilon=1e-5) * w[:, None],
        ),
        "rms_norm": ([(5,)], lambda x: ops.rms_norm(x, 5), lambda x: x * jax.lax.rsqrt((x * x).mean() + 1e-6)),
        "group_norm": (
            [(2, 4, 5)],
            lambda x: ops.group_norm(x, 2),
            lambda x: standardize(x.reshape(2, 2, 10), epsilon=1e-5).reshape(x.shape),
        ),
        "interpolate": (
            [(1, 3, 4, 2)],
            lambda x: ops.interpolate(x, (7, 8), mode="linear", channel_axis=-1),
            lambda x: jax.image.resize(x, (1, 7, 8, 2), "linear"),
        ),
        "add": ([(3,), (2, 3)], lambda a, b: ops.add(a, b, alpha=2), lambda a, b: a + 2 * b),
        "multiply": ([(), (2, 3)], ops.multiply, xp.multiply),
        "sum": ([(2, 3, 4)], lambda x: ops.sum(x, (0, -1)), lambda x: x.sum((0, -1))),
        "sum of all": ([()], lambda x: ops.sum(x, None), xp.sum),
        "concat": ([(2, 3), (1, 3)], lambda a, b: ops.concat([a, b, a], 0), lambda a, b: xp.concat([a, b, a])),
        "lstm": (
            [(4, 2, 5), (12, 5), (12, 3), (12,)],
            lambda x, *weights: ops.lstm(x, [(*weights, None)])[1][1],  # Only the cell state has a gradient.
            lstm,
        ),
        "gru": ([(4, 2, 5), (9, 5), (9, 3)], lambda x, *weights: ops.gru(x, [weights])[0], gru),
        "rnn": ([(4, 2, 5), (3, 5), (3, 3)], lambda x, *weights: ops.rnn(x, [weights])[0], rnn),
    }


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm", "interpolate", "add", "multiply", "sum",
                                  "sum of all", "concat", "lstm", "gru", "rnn"])  # fmt: skip
def test_the_gradient_of_a_vmap_is_jaxs(name, jax, ops, normal):
    (first, *others), *functions = pairs(jax, ops)[name]
    arrays = [normal(2, *first), *(normal(*shape) for shape in others)]

    def outcome(function):
        y, pullback = jax.vjp(jax.vmap(function, (0, *[None] * len(others))), *arrays)
        return y, pullback(jax.numpy.cos(y))

    with jax.default_matmul_precision("highest"):
        jax.tree.map(assert_close, *jax.jit(lambda: [*map(outcome, functions)])())


def test_the_8_bit_ops_are_jaxs_arithmetic_and_have_no_gradient(jax, ops, normal):
    x, weight, scales = normal(2, 3, 5), (20 * normal(4, 3, 2)).astype("int8"), np.array([1, 2, 4, 8], "float32")
    q = jax.jit(lambda x: ops.quantize(x, 0.25, 3))(x)
    assert_close(q, (jax.numpy.round(x / 0.25) + 3).astype("int8"))
    assert_close(ops.dequantize(q, 0.25, 3), real := (q.astype("float32") - 3) * 0.25)
    options, filters = {"x_scale": 0.25, "x_zero_point": 3, "weight_scale": scales}, weight * scales[:, None, None]
    assert_close(ops.quantized_conv(q, weight, **options), jax.lax.conv(real, filters, (1,), "VALID", "highest"))
    assert_close(ops.quantized_linear(q[0, :, 0], weight[..., 0], **options), (filters[..., 0] * real[0, :, 0]).sum(1))
    eighths = jax.jit(lambda x: ops.quantize(x, 0.25, dtype="float8_e4m3fn"))(x)
    assert_close(ops.dequantize(eighths, 1.0), (x * 4).astype(eighths.dtype).astype("float32"))
    with pytest.raises(numdnn.UnsupportedError, match="no gradient for scale"):
        jax.grad(lambda scale: ops.dequantize(q, scale).sum())(np.float32(2))


def test_a_list_of_lengths_and_a_missing_dtype_are_refused_while_tracing(jax, ops, normal):
    with pytest.raises(numdnn.ArgumentError, match=r"lengths\[0\]=5"):
        jax.eval_shape(lambda x: ops.rnn(x, [(normal(2, 2),) * 2], lengths=[5]), normal(4, 1, 2))
    with pytest.raises(numdnn.ArgumentTypeError, match="jax_enable_x64"):
        ops.transform(normal(2), dtype="float64")
