"""Dropout and stochastic depth, and activation checkpointing, which must repeat their masks."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import numdnn.torch
from numdnn._runtime.options import changed

from ..networks import unit
from .checks import compiled, left, outcome, random, summary


def dropped(x):
    survives = torch.empty(len(x), 1, 1, 1, device=x.device).bernoulli_(0.5)
    return torch.stack([F.dropout(x, 0.75), F.dropout(x, 0.75), F.dropout2d(x, 0.5), x * survives.div_(0.5)])


def test_masks_are_drawn_in_the_region_and_follow_the_seed(reference):
    function, x = compiled(dropped), torch.ones(400, 3, 2, 2, requires_grad=True)
    assert left(function, x) == {}
    assert summary(function, x)["regions"] == "1 forward, 1 backward"
    torch.manual_seed(3)
    y, later = function(x), function(x)
    torch.manual_seed(3)
    assert torch.equal(function(x), y)
    assert [part.unique().tolist() for part in y] == [[0, 4], [0, 4], [0, 2], [0, 2]]
    assert y.flatten(1).mean(1).tolist() == pytest.approx([1] * 4, abs=0.2)
    assert [(a * b).mean().item() for a, b in [y[:2], (y[0], later[0])]] == pytest.approx([1, 1], abs=0.25)
    assert not y[2].var((2, 3)).any() and not y[3].var((1, 2, 3)).any()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y.sum(0))


@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_repeats_its_mask(reference, inside):
    def block(x):
        return F.dropout(x.exp(), 0.5).square()

    checkpointed = partial(checkpoint, use_reentrant=False)
    function = compiled(lambda x: checkpointed(block, x) + 0) if inside else partial(checkpointed, compiled(block))
    y = function(x := random(100).requires_grad_())
    assert 20 < y.count_nonzero() < 80
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert not inside or left(function, x) == {}


def test_a_checkpoint_may_be_computed_again_under_other_options(reference):
    x = random(5).requires_grad_()
    with changed(passes=False):
        y = checkpoint(compiled(lambda x: x.exp().sin().cos()), x, use_reentrant=False, determinism_check="none")
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, x.exp().sin().cos())))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def saved_bytes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        model(x)
    return sum(sizes)


def test_checkpoints_save_memory_and_move_statistics_once(reference):
    stock = nn.Sequential(*(nn.Sequential(unit(4, 4), unit(4, 4)) for _ in range(2))).double()
    model, x = compiled(Checkpointed(*copy.deepcopy(stock))), random(4, 4, 16, 16)
    torch.testing.assert_close(outcome(model, x), outcome(stock, x))
    x.requires_grad_()
    assert left(model, x) == {}
    assert saved_bytes(model, x) < saved_bytes(compiled(stock), x) / 2


@pytest.mark.gpu
def test_each_replay_of_a_callers_cuda_graph_draws_new_masks():
    model = compiled(nn.Sequential(unit(8, 8), unit(8, 8), nn.Conv2d(8, 8, 1), nn.Dropout(0.5)).cuda())
    x, graph, stream = torch.randn(4, 8, 8, 8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(x).sum().backward()
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()
    with torch.cuda.graph(graph):
        y = model(x)
        y.sum().backward()
    masks = []
    for _ in range(3):
        graph.replay()
        masks.append(y != 0)
        torch.testing.assert_close(model._orig_mod[2].bias.grad, 2.0 * masks[-1].sum((0, 2, 3)))
    assert 0.4 < (masks[0] == masks[1]).float().mean() < 0.6
    assert model._orig_mod[0][1].num_batches_tracked == 4
    assert "1 forward" in numdnn.torch.explain(model, x)
