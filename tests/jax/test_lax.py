"""`conv_general_dilated` against JAX's own, alone and inside Flax's layers."""

import functools
import inspect

import numpy as np
import pytest

import numdnn

from ..interop.calls import assert_close
from ..interop.kits import load

LAST = ("NHWC", "HWIO", "NHWC")

# The shapes of lhs and rhs, the strides, the padding, and the other arguments.
CALLS = {
    "plain": ((2, 3, 6, 5), (4, 3, 3, 2), (1, 2), "VALID", {}),
    "same": ((2, 6, 5, 4), (2, 3, 2, 6), (2, 2), "SAME", {"dimension_numbers": LAST, "feature_group_count": 2}),
    "same lower": ((2, 3, 8), (4, 3, 2), (1,), "SAME_LOWER", {"rhs_dilation": (3,)}),
    "any axes": ((5, 3, 2, 6), (2, 4, 3, 3), (2, 1), [(1, 0), (0, 2)], {"dimension_numbers": ("WCNH", "WOHI", "CHWN")}),
    "volume": ((1, 3, 4, 3, 2), (2, 2, 1, 2, 3), (1, 2, 1), "SAME", {"dimension_numbers": ("NDHWC", "DHWIO", "NCDHW")}),
    "no spatial axes": ((3, 4), (6, 2), (), "VALID", {"feature_group_count": 2}),
    "negative": ((2, 7, 6, 3), (2, 2, 3, 4), (2, 1), [(-2, 1), (1, -1)], {"dimension_numbers": LAST}),
    "nothing but padding": ((1, 2, 3), (2, 2, 2), (1,), [(-3, 4)], {}),
    "upsampling": ((2, 4, 3), (6, 2, 3), (1,), [(2, 1)], {"lhs_dilation": (3,), "feature_group_count": 2}),
    "both dilated": (
        (2, 4, 5, 3),
        (3, 2, 3, 2),
        (3, 2),
        [(-1, 6), (2, -2)],
        {"lhs_dilation": (2, 2), "rhs_dilation": (2, 1), "dimension_numbers": LAST},
    ),
    "dilated and cropped away": ((1, 2, 2), (2, 2, 1), (1,), [(-3, 2)], {"lhs_dilation": (2,)}),
    "batch groups": ((6, 2, 5), (6, 2, 2), (1,), "SAME", {"batch_group_count": 3}),
    "no result": ((1, 2, 2), (3, 2, 4), (1,), "VALID", {}),
    "empty batch": ((0, 2, 4), (3, 2, 2), (1,), "SAME", {}),
}  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_are_jaxs(call, jax, ops, normal):
    lhs, rhs, strides, padding, options = CALLS[call]
    arrays = normal(*lhs), normal(*rhs)

    @functools.partial(jax.jit, static_argnums=0)
    def both(function, *arrays):
        y, pullback = jax.vjp(lambda *a: function(*a, strides, padding, **options, precision="highest"), *arrays)
        return y, pullback(jax.numpy.cos(y))

    jax.tree.map(assert_close, both(ops.conv_general_dilated, *arrays), both(jax.lax.conv_general_dilated, *arrays))


def test_a_wider_result_is_not_rounded_first(jax, ops):
    x = jax.numpy.array([[[256, 1]]], "bfloat16")
    y = ops.conv_general_dilated(x, jax.numpy.ones_like(x), (1,), "VALID", preferred_element_type="float32")
    assert y.dtype == "float32" and y.item() == 257


def test_the_signature_and_the_refusals_are_jaxs(jax, ops, normal):
    ours, theirs = (inspect.signature(module.conv_general_dilated).parameters for module in (ops, jax.lax))
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]
    with pytest.raises(ValueError, match="String padding"):
        ops.conv_general_dilated(normal(1, 1, 3), normal(1, 1, 2), (1,), "SAME", (2,))
    with pytest.raises(numdnn.UnsupportedError, match="4 spatial axes"):
        ops.conv_general_dilated(*[normal(*[1] * 6)] * 2, (1,) * 4, "SAME")
    with pytest.raises(numdnn.ArgumentTypeError, match="int32"):
        ops.conv_general_dilated(*[np.ones((1, 1, 1), np.int32)] * 2, (1,), "SAME")


@pytest.mark.parametrize("options", [{"padding": "CAUSAL", "kernel_dilation": 2}, {"padding": 1, "input_dilation": 2}])
def test_flaxs_layers_take_it_under_vmap(options, jax, ops, device, normal):
    layer = functools.partial(load("flax.linen", device).Conv, 4, (3,), precision="highest", **options)
    x, theirs, ours = normal(3, 7, 2), layer(), layer(conv_general_dilated=ops.conv_general_dilated)
    parameters = {"params": {"kernel": normal(3, 2, 4), "bias": normal(4)}}

    def outcome(layer):
        return jax.jit(jax.value_and_grad(lambda p: (jax.vmap(layer.apply, (None, 0))(p, x) ** 2).mean()))(parameters)

    jax.tree.map(assert_close, outcome(ours), outcome(theirs))
