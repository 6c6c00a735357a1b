"""Converted group, instance, layer and RMS norms, and upsampling."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from numdnn.torch import convert, explain
from numdnn.torch import functional as N

pytestmark = pytest.mark.usefixtures("reference")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.group, self.shortcut = nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU()), nn.GroupNorm(3, 6, affine=False)
        self.rest = nn.Sequential(
            nn.InstanceNorm2d(6, affine=True),
            nn.LeakyReLU(0.2),
            nn.Upsample(scale_factor=2),
            nn.LayerNorm(8),
            nn.RMSNorm((10, 8)),
            nn.Upsample((7, 9), mode="bilinear"),
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.rest(self.shortcut(x) + self.group(x))


class Unserved(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.InstanceNorm2d(6, track_running_stats=True), nn.Upsample(7, mode="nearest-exact")

    def forward(self, x):
        return F.interpolate(F.interpolate(self.up(self.norm(x)), scale_factor=1.5), size=3, mode="area")


def assert_agree(stock, ours, x):
    outcomes = []
    for model in (stock, ours):
        y = model(x.requires_grad_())
        outcomes.append((y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])))
    torch.testing.assert_close(*outcomes)


def images(batch=2):
    return torch.randn(batch, 6, 5, 4, dtype=torch.float64)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_every_layer_moves_and_activations_fuse(order):
    stock, x = Network().double(), images().to(memory_format=order)
    ours = convert(copy.deepcopy(stock))
    assert_agree(stock, ours, x)
    table = explain(ours, x)
    assert "PyTorch" not in table and "fused with silu" in table and "fused with leaky_relu" in table


def test_what_numdnn_lacks_stays_with_pytorch():
    stock, x = Unserved().double(), images()
    ours = convert(copy.deepcopy(stock))
    assert_agree(stock, ours, x)
    table = explain(ours, x)
    assert "running statistics" in table and "no mode 'nearest-exact'" in table and "calls it itself" in table


def test_a_compiled_graph_serves_other_batches():
    stock = Network().double()
    ours = torch.compile(convert(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    for batch in (2, 3, 7):
        assert_agree(stock, ours, images(batch))


def test_the_default_eps_of_a_half_type():
    x = (torch.randn(3, 8) / 1000).bfloat16()
    torch.testing.assert_close(N.rms_norm(x, (8,)), F.rms_norm(x, (8,)))
