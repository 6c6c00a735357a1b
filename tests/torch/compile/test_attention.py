"""Attention through the compile backend: PyTorch's function, its layers, and what models write out."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import numdnn
from numdnn._runtime import reference
from numdnn.torch import functional
from numdnn.torch._compile import site
from numdnn.torch._compile.attending import BACKWARD, FORWARD

from .checks import assert_as_eager, compiled, outcome, random


@pytest.fixture(autouse=True)
def solved(monkeypatch):
    """The ops of the problems that are planned. The reference solves them, so nothing is compiled."""
    ops, propose = [], reference.Backend.propose
    monkeypatch.setattr(
        reference.Backend, "propose", lambda self, p, device: ops.append(p.op) or propose(self, p, device)
    )
    with numdnn.options(backend="reference"):
        yield ops


def windows(q, k, v, bias):
    """As Swin's, with a bias for each head and a mask for each window."""
    scores = (q * 0.5).matmul(k.transpose(-2, -1)) + bias
    scores = scores.view(2, 2, 2, 5, 5) + bias.detach().flip(0).view(1, 2, 1, 5, 5)
    return (
        F.dropout(F.softmax(scores.view(-1, 2, 5, 5), dim=-1), 0.5, training=False).matmul(v).transpose(1, 2).flatten(2)
    )


def overwritten(q, k, v, bias):
    bias = bias * 2
    scores = q @ k.mT + bias
    bias.zero_()
    return scores.softmax(-1) @ v


def cached(q, k, v, _):
    cache = torch.stack([k, v])
    keys, values = cache[0], cache[1]
    cache[..., 2, :] = q[..., 0, :]
    return F.scaled_dot_product_attention(q, keys, values)


FUSED = {
    "function": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], bias, enable_gqa=True),
    "causal": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2),
    "ours": lambda q, k, v, bias: functional.scaled_dot_product_attention(q, k, v, bias > 0, scale=2.0),
    "flash": lambda q, k, v, _: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=0.3)[0],
    "scaled mask": lambda q, k, v, bias: (((bias + q @ k.mT) / 3).softmax(3).to(v.dtype) @ v).mul_(2),
    "masked row": lambda q, k, v, bias: (q @ k.mT + torch.arange(5.0, dtype=q.dtype).log()[:, None]).softmax(-1) @ v,
    "windows": windows,
    "cached": cached,
}
APART = {
    "weights too": lambda q, k, v, _: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "weights second": lambda q, k, v, _: v.mT @ (q @ k.mT).softmax(-1),
    "overwritten": overwritten,
}


def inputs():
    return *(random(4, 2, 5, 3) for _ in range(3)), random(2, 5, 5)


@pytest.mark.parametrize("name", FUSED | APART)
def test_it_is_one_op_only_where_that_changes_nothing(name, solved):
    assert_as_eager((FUSED | APART)[name], *inputs())
    assert {"attention", "attention_backward"} <= set(solved) if name in FUSED else "attention" not in solved


def written(places, _):
    kept = places >= places.view(1, 5)
    kept[0, 1] = True
    return kept


def zeroed(places, _):
    kept = places >= places.view(1, 5)
    torch._foreach_zero_([kept[1:, 0]])
    return kept


def in_hugging_face(mask):
    return eval(compile(f"lambda places, _: {mask}", "transformers/masking_utils.py", "eval"))


MASKS = {  # With whether each stays a mask, and its band.
    "all true": (lambda places, _: (places >= 0).expand(4, 1, 5, 5), False, None),
    "causal": (lambda places, _: places.view(1, 5) <= places, True, None),
    "Hugging Face's causal": (in_hugging_face("places.view(1, 5) <= places"), False, 0),
    "nearly causal": (in_hugging_face("places.view(1, 5) <= places + 1"), True, None),
    "written to": (written, True, None),
    "written to with no new version": (zeroed, True, None),
    "of an input": (lambda _, bias: bias == bias, True, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask_goes_if_it_stands_for_is_causal_or_hides_nothing(name, monkeypatch):
    (make, *expected), seen, propose = MASKS[name], [], reference.Backend.propose
    monkeypatch.setattr(reference.Backend, "propose", lambda self, p, to: seen.append(p) or propose(self, p, to))

    def model(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, make(torch.arange(5)[:, None], bias))

    assert_as_eager(model, *inputs(), stays=["_foreach_zero"] * (make is zeroed))
    assert {(bool(p.mask), p.right) for p in seen if p.op == "attention"} == {tuple(expected)}


@pytest.mark.parametrize("place", [1, 2])
def test_a_nan_passes_through_a_causal_mask(place):
    def model(*tensors):
        return F.scaled_dot_product_attention(*tensors, torch.ones(5, 5, dtype=torch.bool).tril())

    tensors = inputs()[:3]
    tensors[place][0, 0, 3, 1] = math.nan
    torch.testing.assert_close(compiled(model)(*tensors), model(*tensors), equal_nan=True)


def with_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vmap": lambda function, x: torch.vmap(lambda y: function(y) + function(x))(x[None]),
    "dual": with_tangent,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_the_graph(name):
    def layers(x):
        x = F.rms_norm((x @ x.mT).softmax(-1) @ x, [3], eps=0.1)
        return F.scaled_dot_product_attention(x, x, x)

    def model(x):
        return TRANSFORMS[name](layers, x)

    torch.testing.assert_close(compiled(model)(x := random(2, 5, 3)), model(x))


def test_a_softmax_over_the_queries_is_not_attention():
    q, k, v = torch.tensor([[0], [math.log(3)]]), torch.tensor([[1.0], [0]]), torch.tensor([[4.0], [0]])
    torch.testing.assert_close(compiled(lambda: (q @ k.T).softmax(0) @ v)(), torch.tensor([[1.0], [3]]))


def test_dropout_follows_the_seed_in_both_directions_and_without_a_kernel(monkeypatch):
    def model(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], bias, 0.5, enable_gqa=True)

    def seeded(function, seed):
        torch.manual_seed(seed)
        return outcome(function, *tensors)

    tensors, ours = inputs(), compiled(model)
    first = seeded(ours, 1)
    torch.testing.assert_close(seeded(ours, 1), first)
    assert not torch.equal(seeded(ours, 2)["results"][0], first["results"][0])
    torch._dynamo.reset()
    for op in (FORWARD, BACKWARD):
        monkeypatch.delitem(site.RULES, op)
    torch.testing.assert_close(seeded(compiled(model), 1), first)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, dtype=torch.float64)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True, dtype=torch.float64)

    def forward(self, x):
        x = self.encoder(x, src_key_padding_mask=x[..., 1] > 1)
        return self.attention(x, x, x, key_padding_mask=x[..., 0] > 1)[0]


@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_layers(training, solved):
    with torch.set_grad_enabled(training):
        assert_as_eager(Layers().train(training).requires_grad_(training), random(2, 5, 8))
    assert "attention" in solved and "softmax" not in solved


def test_any_length_under_autocast(solved):
    def model(x, bias):
        scores = x @ x.mT * x.shape[-1] ** -0.5 + bias
        return F.scaled_dot_product_attention(scores.softmax(-1) @ x, x, x, is_causal=True)

    ours = compiled(model, dynamic=True)
    for length in (5, 7):
        tensors = random(2, 3, length, 4).float(), random(length, length).float()
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(outcome(ours, *tensors), outcome(model, *tensors), atol=0.1, rtol=0.1)
    assert "attention" in solved


def test_a_checkpoint_repeats_its_dropout():
    def model(v, q):
        return checkpoint(F.scaled_dot_product_attention, q, q, v, dropout_p=0.5, use_reentrant=False)

    v = torch.eye(6).view(1, 1, 6, 6).requires_grad_()  # So the result is the weights.
    y = compiled(model)(v, torch.zeros(1, 1, 6, 6))
    torch.testing.assert_close(torch.autograd.grad(y, v, v.detach())[0], y.detach().mT)
