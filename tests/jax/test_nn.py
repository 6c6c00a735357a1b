"""`dot_product_attention` against JAX's own, alone and inside Flax's layer."""

import functools

import numpy as np
import pytest

import numdnn

from ..interop.calls import assert_close
from ..interop.kits import load

CALLS = {
    "causal": {"is_causal": True, "scale": 0.7, "local_window_size": 2},
    "masked": {"mask": np.arange(7) != 2, "local_window_size": (3, 1)},
    "padded": {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([3, 7])},
}


@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_are_jaxs(call, jax, ops, normal):
    arrays = normal(2, 5, 4, 3), normal(2, 7, 2, 3), normal(2, 7, 2, 3), normal(4, 5, 7)

    @functools.partial(jax.jit, static_argnums=0)
    def both(function, *arrays):
        y, pullback = jax.vjp(functools.partial(function, **CALLS[call]), *arrays)
        return y, pullback(jax.numpy.cos(y))

    with jax.default_matmul_precision("highest"):
        jax.tree.map(
            assert_close, both(ops.dot_product_attention, *arrays), both(jax.nn.dot_product_attention, *arrays)
        )


def test_flaxs_layer_takes_it(jax, ops, device, normal):
    linen, x, key = load("flax.linen", device), normal(2, 5, 4), jax.random.key(0)
    layer = functools.partial(linen.MultiHeadAttention, 2, dropout_rate=0.5, precision="highest")
    parameters, mask = layer(deterministic=True).init(key, x), linen.make_causal_mask(x[..., 0])

    def outcome(**options):
        return layer(**options).apply(parameters, x, mask=mask, dropout_rng=key)

    ours = functools.partial(outcome, attention_fn=ops.dot_product_attention)
    assert_close(ours(deterministic=True), plain := outcome(deterministic=True))
    assert not np.allclose(ours(deterministic=False, broadcast_dropout=False), plain)
    with pytest.raises(numdnn.UnsupportedError, match="broadcast_dropout=False"):
        ours(deterministic=False)
