"""Whole blocks of transformers, under autocast: what the passes leave of them, and that it is right."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import numdnn.torch
from numdnn._runtime import choosing
from numdnn.torch._compile.literals import with_numbers

from .checks import assert_as_eager, compiled, leaves, random

pytestmark = pytest.mark.usefixtures("reference")


def titles(model, *inputs):
    rows = numdnn.torch.explain(model, *leaves(inputs)).split("\n\n")[-1].splitlines()[1:]
    counts = Counter()
    for row in rows:
        counts[row.split("  ")[0]] += int(row.split()[-1])
    return counts


class Block(nn.Module):
    def __init__(self, between=lambda x: None):
        super().__init__()
        self.norms, self.between = nn.ModuleList(nn.LayerNorm(16) for _ in range(2)), between
        self.q, self.k, self.v = (nn.Linear(16, 16, bias) for bias in (True, False, True))
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        y = self.norms[0](x)
        q = self.q(y) * 0.5
        self.between(y)
        heads = (z.view(2, -1, 2, 8).transpose(1, 2) for z in (q, self.k(y), self.v(y)))
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.mlp(self.norms[1](x))


def test_a_block_is_its_products_its_norms_and_its_attention():
    x = random(2, 16, 5).float().mT  # A stream of residuals keeps this order.
    counts = titles(assert_as_eager(Block(), x, tolerance=0.06), x)
    assert sum(count for title, count in counts.items() if title.startswith("matmul")) == 9
    assert counts["matmul + reduce"] == 1 and counts["layer_norm_backward + map"] == 2


def test_an_activation_is_not_kept(monkeypatch):
    monkeypatch.setattr(choosing, "log", (lines := []).append)
    assert_as_eager(Block().mlp.double(), random(5, 16))
    assert any("slope.gelu" in line and "activate.gelu" in line for line in lines)


def test_projections_stay_apart_if_their_input_changes_between_them():
    x, model = random(2, 5, 16).float(), Block(lambda y: y.add_(1))
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(x), model(x), rtol=0.03, atol=0.03)


def test_windows_are_rolled_and_gathered_in_halves(monkeypatch):
    def windows(x, weight):
        y = F.layer_norm(x, (8,)).roll((1, 2), (1, 2)).view(2, 2, 3, 2, 3, 8).transpose(2, 3).reshape(-1, 8)
        return y.bfloat16() @ weight

    monkeypatch.setattr(choosing, "log", (lines := []).append)
    assert_as_eager(windows, random(2, 6, 6, 8).float(), random(8, 8).bfloat16(), tolerance=0.03)
    copies = [line for line in lines if line.startswith("transform")]
    assert copies and not any("float32" in line for line in copies)


def test_a_sum_of_activations_is_not_made_again():
    def pooled(x, weight, other):
        y = x @ weight
        return F.gelu(y).sum(0).square(), (y * y) @ other

    assert_as_eager(pooled, random(6, 8), random(8, 8), random(8, 4))


def test_a_transposed_input_is_copied_before_the_work_that_gives_a_transposed_result():
    def gates(x, h, weight):
        y = F.linear(h, weight)
        return x + y, x * y

    assert_as_eager(gates, random(2, 8, 6).mT, random(2, 6, 5), random(8, 5))


def test_a_number_that_is_assigned_needs_no_tensor():
    def masked(x):
        mask = x.new_zeros(4, 4)
        mask[:2, 1:3], mask[2:] = 5, -0.1
        return x * mask

    assert_as_eager(masked, random(4, 4))
    assert "fill.Tensor" not in with_numbers(make_fx(torch.func.functionalize(masked))(random(4, 4))).code


def test_a_factor_under_no_grad_still_stops_the_gradient():
    @torch.autocast("cpu", torch.bfloat16)
    def attend(x, of_queries, of_keys):
        q, k = F.linear(x, of_queries), F.linear(x, of_keys)
        with torch.no_grad():
            q = q * 0.5
        return F.scaled_dot_product_attention(q, k, k)

    x, of_queries, of_keys = leaves([random(*shape).float() for shape in ((1, 2, 5, 8), (8, 8), (8, 8))])
    compiled(attend)(x, of_queries, of_keys).sum().backward()
    assert of_keys.grad.any() and (of_queries.grad is None or not of_queries.grad.any())
