"""`scaled_dot_product_attention` against PyTorch's own."""

import pytest
import torch
from torch.nn import functional as F

import numdnn
from numdnn.torch import functional

CALLS = {
    "plain": ((2, 3, 5, 4), (2, 3, 7, 4), None, {}),
    "causal, with no heads": ((5, 4), (7, 4), None, {"is_causal": True, "scale": 0.3}),
    "grouped": ((2, 4, 5, 4), (1, 2, 7, 4), (4, 1, 7), {"enable_gqa": True}),
    "one key head": ((3, 5, 4), (1, 7, 4), (5, 7), {}),
}


def drawn(name, dtype=torch.float64):
    q, k, mask, options = CALLS[name]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (q, k, k, mask) if shape], options


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    tensors, options = drawn(name)
    ours, theirs = (library.scaled_dot_product_attention(*tensors, **options) for library in (functional, F))
    assert "Numdnn" in ours.grad_fn.name()
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, tensors, theirs.detach())] for y in (ours, theirs)))


def test_dropout_follows_the_seed_and_survives_a_second_derivative():
    tensors, options = drawn("grouped")

    def gradients(seed, create_graph):
        torch.manual_seed(seed)
        y = functional.scaled_dot_product_attention(*tensors, dropout_p=0.4, **options)
        return torch.autograd.grad(y.sum(), tensors, create_graph=create_graph)

    torch.testing.assert_close(gradients(1, False), second := gradients(1, True))
    assert second[0].requires_grad and not torch.equal(gradients(2, False)[0], second[0])


def test_autocast_and_a_boolean_mask():
    (q, k, v), _ = drawn("plain", torch.float32)
    mask = torch.arange(35).view(5, 7) % 9 < torch.arange(5)[:, None]  # The first query has no key.
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (
            lib.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask) for lib in (functional, F)
        )
    assert "Numdnn" in ours.grad_fn.name()
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)


def test_what_pytorch_refuses_is_refused():
    (q, k, v, _), _ = drawn("grouped")
    with pytest.raises(numdnn.Error, match="without enable_gqa"):
        functional.scaled_dot_product_attention(q, k, v)
