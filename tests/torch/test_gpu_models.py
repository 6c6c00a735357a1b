"""torchvision's models on a GPU, converted with no edits, against the stock ones in float64."""

import copy
import re

import pytest
import torch
from torch import nn

import numdnn.torch

from .accuracy import Errors, assert_as_good_as_stock, perturbed, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]

MODELS = ["resnet50", "resnext50_32x4d", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "convnext_tiny"]
PYTORCHS_OPS = re.compile(r"aten::.*(conv|pool|batch_norm)")
PYTORCHS_KERNELS = re.compile(r"cudnn|xmma|cutlass|at::native.*(conv(?!ert)|pool|batch_norm)", re.IGNORECASE)


def stock_model(name, device):
    """A model in which every layer matters, and which draws no random numbers, since those depend on the dtype."""
    import torchvision

    model = torchvision.models.get_model(name, num_classes=16)
    for module in model.modules():
        if isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth):
            module.eval()
        if isinstance(module, nn.BatchNorm2d):  # Fewer values near a ReLU's corner make the gradients less chaotic.
            nn.init.uniform_(module.weight, 0.4, 0.6)
            nn.init.uniform_(module.bias, 0.4, 0.8)
        if hasattr(module, "layer_scale"):
            nn.init.constant_(module.layer_scale, 0.5)
    return model.to(device), torch.randn(4, 3, 64, 64, device=device)


def converted(model):
    return numdnn.torch.convert(copy.deepcopy(model))


@pytest.mark.parametrize("name", MODELS)
def test_float64(name, device):
    stock, x = stock_model(name, device)
    ours = converted(stock.double())
    torch.testing.assert_close(run(ours, x.double()), run(stock, x.double()))


@pytest.mark.parametrize("name", MODELS)
def test_float32(name, device):
    """The limits are what the exact model does when its parameters move by some number of float32 roundings.

    One ReLU that rounding flips changes a gradient by far more than the rounding. So the gradients'
    limit takes a larger move, which flips dozens where float32 arithmetic flips a few at most.
    """
    stock, x = stock_model(name, device)
    ours, moved = converted(stock), [perturbed(stock, roundings * 2.0**-24) for roundings in (256, 4096)]
    exact = run(stock.double(), x.double())
    near, far = (Errors.of(run(model, x.double()), exact) for model in moved)
    errors, limits = Errors.of(run(ours, x), exact), near._replace(dx=far.dx, gradients=far.gradients)
    assert errors.within(limits), f"{errors} exceed {limits}"


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_channels_last(name, device):
    stock, x = stock_model(name, device)
    stock.to(memory_format=torch.channels_last)
    assert_as_good_as_stock(stock, converted(stock), x.contiguous(memory_format=torch.channels_last), torch.bfloat16)


def profiled(model, x):
    """The names of the host's events and of the device's, in one training step."""
    run(model, x)
    with torch.profiler.profile() as profile:
        run(model, x)
    on_host = {event.name: event.device_type == torch.autograd.DeviceType.CPU for event in profile.events()}
    return [name for name in on_host if on_host[name]], [name for name in on_host if not on_host[name]]


@pytest.mark.parametrize("name", MODELS)
def test_profile_has_none_of_pytorchs_layers(name, device):
    stock, x = stock_model(name, device)
    if name == "mobilenet_v2":  # Its forward calls a pool of `torch.nn.functional`, which stays with PyTorch.
        stock = stock.features
    ops, kernels = profiled(converted(stock.train()), x)
    assert not list(filter(PYTORCHS_OPS.search, ops))
    assert not list(filter(PYTORCHS_KERNELS.search, kernels))
    stock_ops, stock_kernels = profiled(stock, x)
    assert any(map(PYTORCHS_OPS.search, stock_ops))
    assert kernels and any(map(PYTORCHS_KERNELS.search, stock_kernels)), "the profiler saw no kernels"


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_peak_memory_is_at_most_pytorchs(name, device):
    stock, _ = stock_model(name, device)
    x = torch.randn(16, 3, 128, 128, device=device)
    peaks = []
    for model in (converted(stock), stock):
        model(x).sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] <= peaks[1]
