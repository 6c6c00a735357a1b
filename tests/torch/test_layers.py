"""Legal but unusual tensors, where a model relies on what PyTorch does with them."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from numdnn.torch import functional as N

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (2, 3, 2, 4, 5)])
def test_a_permuted_input_gives_a_result_that_can_be_viewed_if_pytorchs_can(shape):
    spatial = len(shape) - 2
    calls = {
        f"conv{spatial}d": (torch.randn(4, 3, *[2] * spatial),),
        f"max_pool{spatial}d": (2,),
        "batch_norm": (torch.zeros(3), torch.ones(3)),
    }
    for order in itertools.islice(itertools.permutations(range(len(shape))), 24):
        x = torch.empty_permuted(shape, order).normal_()
        for name, arguments in calls.items():
            if getattr(F, name)(x, *arguments).is_contiguous():
                assert getattr(N, name)(x, *arguments).is_contiguous(), (name, order)


def test_a_frozen_linear_layers_input_may_be_overwritten():
    weight = torch.randn(3, 3, dtype=torch.float64)

    def block(x):
        hidden = x * x
        hidden += N.linear(hidden, weight)
        return hidden

    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(block, x) and torch.autograd.gradgradcheck(block, x)


def test_a_first_linear_layers_weight_may_be_overwritten():
    x, weight = torch.randn(2, 3), torch.randn(4, 3, requires_grad=True)
    y = N.linear(x, weight)
    with torch.no_grad():
        weight.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0], x.sum(0).expand(4, 3))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("change", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor._neg_view])
def test_an_unusual_weight(change):
    x, weight = torch.randn(2, 3), change(torch.randn(4, 3))
    torch.testing.assert_close(N.linear(x, weight), F.linear(x, weight))


@pytest.mark.parametrize("shape", [(), (1, 4), (2, 4)])
def test_linear_broadcasts_its_bias(shape):
    x, weight, bias = torch.randn(2, 3), torch.randn(4, 3), torch.randn(shape)
    torch.testing.assert_close(N.linear(x, weight, bias), F.linear(x, weight, bias))
