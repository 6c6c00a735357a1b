"""A model that has already run follows whatever changes next, as the stock one does."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint_sequential

from .networks import assert_runs_on_numdnn, assert_same, pair, step, unit

pytestmark = pytest.mark.usefixtures("reference")

X = torch.randn(3, 4, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Marked(torch.Tensor):
    pass


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def models(request):
    """The stock and the converted model, each after a step."""
    models = pair(nn.Sequential(unit(4, 4), unit(4, 4), unit(4, 4, 1)).to(memory_format=request.param))
    assert_same(*models, X)
    return models


def shifted(tensor):
    """The same values, at an address that is not aligned."""
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)


def computed(module, name):
    """Give a module a class that doubles one of its parameters."""
    double = property(lambda self: 2 * self._parameters[name])
    module.__class__ = type("Doubled", (type(module),), {name: double})


class Halved(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) / 2


class Shortened(nn.Sequential):
    def __iter__(self):
        return iter(list(self._modules.values())[:2])


class Offset(torch.Tensor):
    """A weight with its own convolution, as quantised weights have."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result.square() if func is F.conv2d else result


def subclassed(module):
    weight = module.weight.detach().as_subclass(Offset)
    del module.weight
    module.weight = weight


def wrapped(module):
    inner = module.forward
    module.forward = lambda x: inner(x).square()


def rebuilt(container, at, kind):
    """Put another module in a layer's place, with a copy of its attributes."""
    module = object.__new__(kind)
    vars(module).update(vars(container[at]))
    container[at] = module


CHANGES = {
    "copied attributes": lambda m: rebuilt(m[1], 0, Halved),
    "container's copied attributes": lambda m: rebuilt(m, 1, Shortened),
    "lent forward": lambda m: setattr(m[0][0], "forward", m[1][0].forward),
    "_call_impl": lambda m: setattr(m[1][2], "_call_impl", torch.sin),
    "container's _call_impl": lambda m: setattr(m[1], "_call_impl", torch.sin),
    "_conv_forward": lambda m: setattr(m[1][0], "_conv_forward", lambda x, w, b: F.conv2d(x, w.flip(2), b)),
    "class": lambda m: setattr(m[1][0], "__class__", Halved),
    "another stock class": lambda m: setattr(m[1][2], "__class__", nn.SiLU),
    "container's class": lambda m: setattr(m[1], "__class__", Shortened),
    "weight's class": lambda m: subclassed(m[1][0]),
    "wrapped": lambda m: wrapped(m[1][0]),
    "wrapped container": lambda m: wrapped(m[1]),
    "frozen": lambda m: m[1].requires_grad_(False),
    "tied": lambda m: setattr(m[1][0], "weight", m[0][0].weight),
    "tied norm": lambda m: setattr(m[1][1], "bias", m[1][1].weight),
    "used twice": lambda m: m.insert(1, m[1]),
    "eval norm": lambda m: m[1][1].eval(),
    "untracked": lambda m: setattr(m[1][1], "track_running_stats", False),
    "no counter": lambda m: setattr(m[1][1], "num_batches_tracked", None),
    "momentum": lambda m: setattr(m[1][1], "momentum", 0.5),
    "no momentum": lambda m: setattr(m[1][1], "momentum", None),
    "eps": lambda m: setattr(m[1][1], "eps", 0.5),
    "stride": lambda m: setattr(m[1][0], "stride", (2, 1)),
    "one stride": lambda m: setattr(m[1][0], "stride", 2),
    "short stride": lambda m: setattr(m[1][0], "stride", (2,)),
    "listed stride": lambda m: setattr(m[1][0], "stride", [2, 1]),
    "numpy stride": lambda m: setattr(m[1][0], "stride", (np.int64(2), np.int64(1))),
    "valid": lambda m: setattr(m[1][0], "padding", "valid"),
    "same": lambda m: setattr(m[1][0], "padding", "same"),
    "reflect": lambda m: setattr(m[1][0], "padding_mode", "reflect"),
    "bias": lambda m: setattr(m[1][0], "bias", nn.Parameter(X[0, :, 0, 0].clone())),
    "replaced": lambda m: setattr(m[1][0], "weight", nn.Parameter(m[1][0].weight.detach()[..., :2])),
    "expanded": lambda m: setattr(m[2][0], "weight", nn.Parameter(X[0, :, :1, :1, None].expand(4, 4, 1, 1))),
    "unaligned": lambda m: setattr(m[1][0].weight, "data", shifted(m[1][0].weight)),
    "reordered": lambda m: m[1].to(memory_format=torch.channels_last),
    "pruned": lambda m: prune.custom_from_mask(m[1][0], "weight", m[1][0].weight > 0),
    "parametrized": lambda m: parametrizations.weight_norm(m[1][0]),
    "computed weight": lambda m: computed(m[1][0], "weight"),
    "computed scale": lambda m: computed(m[1][1], "weight"),
    "activation": lambda m: m[1].__setitem__(2, nn.Hardswish()),
    "forward": lambda m: setattr(m[1][2], "forward", torch.sin),
    "pre-hook": lambda m: m[1][1].register_forward_pre_hook(lambda _, x: x[0].square()),
    "hook": lambda m: m[1][0].register_forward_hook(lambda _, x, y: y.square()),
    "activation's hook": lambda m: m[1][2].register_forward_hook(lambda _, x, y: y.square()),
    "backward hook": lambda m: m[1][0].register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "backward pre-hook": lambda m: m[1][0].register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    "weight's hook": lambda m: m[1][0].weight.register_hook(lambda gradient: 2 * gradient),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model(models, change):
    for model in models:
        CHANGES[change](model)
    for _ in range(2):
        assert_same(*models, X)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"), (nn.BatchNorm2d, "forward"), (nn.ReLU, "forward"),
        (nn.Sequential, "forward"), (nn.Conv2d, "__call__"), (nn.Module, "_call_impl"), (F, "conv2d"),
        (F, "batch_norm"), (F, "relu"), (torch, "batch_norm"), (torch, "relu_"),
    ],
)  # fmt: skip
def test_a_patch_of_pytorch(models, owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: original(*arguments, **keywords).sin())
    assert_same(*models, X)
    monkeypatch.undo()
    assert_runs_on_numdnn(models[1], X)


PATCHED_FIRST = """
import functools, torch

original = torch.nn.Linear.forward
torch.nn.Linear.forward = functools.wraps(original)(lambda self, x: x + 1)
torch.nn.functional.conv1d = lambda x, *others: 2 * x

import numdnn.torch

model = numdnn.torch.convert(torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Conv1d(1, 1, 1)))
assert model(torch.ones(1, 1, 1)).item() == 4
"""


def test_patches_made_before_numdnn_was_imported(python):
    python(PATCHED_FIRST)


def accumulated(model):
    for x in (X, shifted(X), X[1:], X[..., 1:], X.as_subclass(Marked)):
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()


def subsets(model):
    torch.autograd.grad(model(X).square().sum(), model[1][1].bias)
    model(X).square().sum().backward(inputs=[model[1][0].weight, model[2][1].bias])


def overwritten(model):
    model[2].pop(2)
    model(X).mul_(2).square().sum().backward()


def swapped_before_backward(model):
    y = model(X)
    model[2][0].weight.data = shifted(2 * model[2][0].weight)
    y.square().sum().backward()


def stepped_in_backward(model):
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: (p.sub_(p.grad, alpha=0.01), None)[1])
    model(X).square().mean().backward()


def without_gradients(model):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not model(X).requires_grad


def checkpointed(model):
    for reentrant in (True, False):
        checkpoint_sequential(model, 2, X.clone().requires_grad_(), use_reentrant=reentrant).square().sum().backward()


def globally_hooked(model):
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y + 1):
        model(X).square().sum().backward()


def failed(model):
    model[2][0].groups = 2
    with pytest.raises(RuntimeError):
        model(X)
    model[2][0].groups = 1


def autocast_and_back(model):
    with torch.autocast("cpu", torch.bfloat16):
        assert copy.deepcopy(model).float()(X.float()).dtype is torch.bfloat16


def in_threads(model):
    model.eval()
    with ThreadPoolExecutor(3) as pool:
        sums = pool.map(lambda x: torch.autograd.grad(model(x).sum(), model[0][0].weight)[0], [X, 2 * X, X[1:]] * 3)
    model[0][0].weight.grad = sum(sums)


@pytest.mark.parametrize(
    "use",
    [
        accumulated, subsets, overwritten, swapped_before_backward, stepped_in_backward, without_gradients,
        checkpointed, globally_hooked, failed, autocast_and_back, in_threads,
    ],
)  # fmt: skip
def test_another_use(models, use):
    for model in models:
        use(model)
    torch.testing.assert_close(*([[p.grad for p in m.parameters()], m.state_dict()] for m in models))
    assert_same(*models, X)


def test_a_list_that_changes_in_place(models):
    for model in models:
        model[1][0].padding = [1, 1]
    for padding in (1, 1, 0):
        for model in models:
            model[1][0].padding[0] = padding
        assert_same(*models, X)


def test_a_copy_of_a_norms_attributes_has_a_mode_of_its_own(models):
    originals = [model[1][1] for model in models]
    for model in models:
        rebuilt(model[1], 1, nn.BatchNorm2d)
        model[1][1].eval().register_forward_hook(lambda *_: None)
    assert_same(*models, X)
    assert_same(*originals, X)


def test_copies(models):
    stock, converted = models
    torch.save(converted, file := io.BytesIO())
    copies = copy.deepcopy(converted), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = step(stock, X)
    for model in (*copies, converted):
        torch.testing.assert_close(step(model, X), expected)
