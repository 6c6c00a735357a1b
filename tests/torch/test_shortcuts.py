"""A call that differs from an earlier one, however little, does not take its plan."""

import pytest
import torch
from torch.nn import functional as F

import numdnn
from numdnn._runtime import calling, state
from numdnn.torch import _stretch
from numdnn.torch import functional as N

from .networks import assert_same, pair, unit

pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture
def planned(monkeypatch):
    """The names of the ops that took the long way."""
    names, original = [], calling.planned
    monkeypatch.setattr(calling, "planned", lambda op, *rest: names.append(op.name) or original(op, *rest))
    state.calls.clear()
    return names


def test_a_repeated_step_takes_one_until_the_plans_are_forgotten(planned):
    x, weight = torch.randn(2, 3, 5), torch.randn(4, 3, 2, requires_grad=True)
    for forget in (False, True, False):
        N.conv1d(x, weight).sum().backward()
        if forget:
            state.calls.clear()
    assert planned == ["conv", "conv_backward"] * 2


@pytest.mark.parametrize("training", [False, True])
def test_a_stretch_is_translated_again_only_after_a_change(training, monkeypatch):
    models, x = pair(torch.nn.Sequential(unit(2, 2), unit(2, 2)).train(training)), torch.randn(2, 2, 3, 3).double()
    assert_same(*models, x)
    calls, original = [], _stretch.translated
    monkeypatch.setattr(_stretch, "translated", lambda *given: calls.append(given) or original(*given))
    assert_same(*models, x)
    assert not calls
    for model in models:
        model[1][1].eps = 0.5
    assert_same(*models, x)
    assert len(calls) == 1
    with numdnn.options(precision="strict"):
        assert_same(*models, x)
    assert len(calls) == 5


def test_other_tensors_of_the_same_input_shape(planned):
    x, storage = torch.randn(2, 3, 5), torch.randn(64)
    weights = storage[:24].view(4, 3, 2), storage[1:25].view(4, 3, 2), storage[:24].view(2, 3, 4).permute(2, 1, 0)
    for weight in (*weights, storage[:18].view(3, 3, 2)) * 2:
        torch.testing.assert_close(N.conv1d(x, weight), F.conv1d(x, weight))
    assert len(planned) == 4


def test_which_inputs_are_absent_or_the_same():
    x, vector, other = torch.randn(4, 3), torch.randn(3), torch.randn(3)
    for weight, bias in [(vector, None), (None, vector), (vector, other), (vector, vector), (None, None)] * 2:
        arguments = x, None, None, weight, bias, True
        torch.testing.assert_close(N.batch_norm(*arguments), F.batch_norm(*arguments))


def test_a_tensor_that_is_not_what_it_seems_takes_no_plan():
    x, weight = torch.randn(2, 3, 5), torch.randn(4, 3, 2)
    N.conv1d(x, weight, stride=2)
    torch.testing.assert_close(N.conv1d(x, weight._neg_view(), stride=2), F.conv1d(x, -weight, stride=2))
    for bad, stride in ((weight, 2.0), (weight.double(), 2)):
        with pytest.raises(numdnn.ArgumentTypeError):
            N.conv1d(x, bad, stride=stride)


def test_a_saved_tensor_that_comes_back_in_another_order():
    x, weight = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 2, 2, requires_grad=True)
    expected = torch.autograd.grad(N.conv2d(x, weight).sum(), weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        y = N.conv2d(x, weight)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight), expected)
