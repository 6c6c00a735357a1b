"""Whole CNNs against PyTorch in float64. The long forms, `--large` and `-m gpu`, need torchvision and timm."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from ..accuracy import Errors, assert_as_good_as_stock, run
from ..networks import Network, unit
from .checks import HEAVY, assert_as_eager, compiled, last, left, random

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11_bn wide_resnet50_2
"""
SEGMENTATION = "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"
TIMM = """
    convnextv2_atto cspresnet50 dla34 dpn68 ecaresnet26t ese_vovnet19b_dw fasternet_t0 ghostnet_100
    hrnet_w18_small inception_next_atto legacy_xception mixnet_s mobilenetv4_conv_small nf_resnet26 repvgg_a0
    res2net50_48w_2s resnest14d resnetv2_50x1_bit rexnet_100 skresnet18 tf_efficientnet_lite0
"""
FAMILIES = f"{TORCHVISION} {SEGMENTATION} {TIMM}".split()


class Excited(nn.Module):
    """EfficientNet's and MobileNet V3's block."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(unit(3, 8, 1, activation=nn.Hardswish), unit(8, 8, 5, 2, 8, nn.ReLU6))
        gate = nn.Conv2d(8, 2, 1), nn.SiLU(True), nn.Conv2d(2, 8, 1), nn.Sigmoid()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate)

    def forward(self, x):
        return self.gate(x := self.body(x)) * x


class Next(nn.Module):
    """ConvNeXt's."""

    def __init__(self):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(3, 8, 2, 2), nn.Conv2d(8, 8, 7, padding=3, groups=8)
        self.rows = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.scale = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        x = self.stem(x)
        return x + self.scale * self.rows(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Joined(nn.Module):
    """DenseNet's and ShuffleNet's concatenations, and a U-Net's way up."""

    def __init__(self):
        super().__init__()
        self.dense = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(True), nn.Conv2d(n, 3, 3, padding=1)) for n in (3, 6, 9)
        )
        self.down, self.up = unit(6, 6, stride=2), nn.ConvTranspose2d(6, 3, 2, 2)

    def forward(self, x):
        features = [x]
        for layer in self.dense:
            features.append(layer(torch.cat(features, 1)))
        kept, changed = torch.cat(features, 1).unflatten(1, (2, 6)).transpose(1, 2).flatten(1, 2).chunk(2, 1)
        small = self.down(changed) + F.avg_pool2d(kept, 2)
        return torch.cat([self.up(small), F.interpolate(small, scale_factor=2, mode="bilinear"), kept], 1)


@pytest.mark.parametrize(
    ("family", "order"), [(Network, last), (Excited, last), (Next, torch.clone), (Joined, torch.clone)]
)
def test_a_sample_trains_and_infers_with_nothing_left_to_pytorch(reference, family, order):
    stock, x = family().double(), order(random(2, 3, 8, 8))
    model = assert_as_eager(stock, x)
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(x), stock.eval()(x))
        assert left(model, x) == {}


def test_autocast_is_as_accurate_as_pytorchs(reference):
    stock = Network()
    assert_as_good_as_stock(stock, compiled(copy.deepcopy(stock)), torch.randn(8, 3, 16, 16), torch.bfloat16)


def test_a_gated_norms_result_is_not_kept(reference):
    """Each norm's input is, and the first one's result, for the convolution after it."""
    x, saved = random(2, 3, 16, 16), []
    model = assert_as_eager(Excited().double(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(x.requires_grad_())
    large, small = 2 * 8 * 16 * 16 * 8, 2 * 8 * 8 * 8 * 8
    assert sum(block.nbytes for block in saved if block.dtype == torch.uint8) < 2 * large + 2 * small


class Floored(torch.autograd.Function):
    """Its gradient takes the floor again, spelt so that it is not merged with the first."""

    @staticmethod
    def forward(ctx, z, gate):
        ctx.save_for_backward(z)
        return (z.float() + 0.25).floor() * gate

    @staticmethod
    def backward(ctx, dy):
        return dy, (dy * (2 * ctx.saved_tensors[0].float() + 0.5).mul(0.5).floor()).sum((2, 3), keepdim=True)


def test_a_gradient_floors_the_norms_result_as_it_was_rounded(reference):
    norm = nn.BatchNorm2d(4).bfloat16()
    nn.init.constant_(norm.bias, 4)
    x, gate = torch.randn(2, 4, 16, 16).bfloat16().requires_grad_(), torch.ones(2, 4, 1, 1, requires_grad=True)
    y = compiled(lambda x, gate: Floored.apply(norm(x), gate))(x, gate)
    y.backward(torch.ones_like(y))
    assert torch.equal(gate.grad, y.detach().sum((2, 3), keepdim=True))


def test_the_devices_own_kernels(each_device, without_tf32):
    stock, x = Network().to(each_device), torch.randn(4, 3, 12, 12, device=each_device)
    assert_as_eager(stock, x, tolerance=1e-4)


def zoo(name):
    """Beside a CPU build of PyTorch, torchvision's import lacks two operators. No model here calls them."""
    if importlib.util.find_spec("torchvision") and not torch.version.cuda and not hasattr(torch.ops.torchvision, "nms"):
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    return pytest.importorskip(name)


class Flat(nn.Sequential):
    """One result, with the auxiliary ones in it."""

    def forward(self, x):
        return torch.cat([y.flatten(1) for y in tree_leaves(self[0](x))], 1)


def build(name):
    if name in TIMM.split():
        model = zoo("timm").create_model(name, num_classes=10, drop_rate=0.0)
    else:
        keywords = {"weights_backbone": None} if name in SEGMENTATION.split() else {}
        keywords |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        model = zoo("torchvision").models.get_model(name, num_classes=10, **keywords)
    for module in model.modules():
        if type(module).__name__ in ("Dropout", "StochasticDepth"):
            module.p = 0.0
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.numel() == len(x)):
            vector += 0.1 * torch.randn_like(vector)  # Scales that start at zero would hide whole branches.
    return Flat(model)


def images(name, device, dtype):
    """Inception's auxiliary head takes no smaller ones. A norm after a global pool needs three to have a gradient."""
    size = 299 if name == "inception_v3" else 64
    return torch.randn(4 if device == "cuda" else 3, 3, size, size, device=device, dtype=dtype)


def compiled_step(name, model, x):
    """With nothing heavy left to PyTorch. Half of the families have their channels last."""
    if len(name) % 2:
        model, x = model.to(memory_format=torch.channels_last), last(x)
    outcome, reasons = run(model := compiled(model), x), left(model, x.detach().requires_grad_().clone())
    print("left to PyTorch:", reasons)
    assert not list(filter(HEAVY.search, reasons))
    return outcome


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_in_float64(name, large):
    model, x = build(name).double(), images(name, "cpu", torch.float64)
    exact = run(copy.deepcopy(model), x)
    print(errors := Errors.of(compiled_step(name, model, x), exact))
    assert errors.within([1e-6] * 4)  # PyTorch's gradient of hardsigmoid has a sixth that is rounded to float32.


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_float64(name, without_tf32):
    """PyTorch's own errors in float32 are the measure, since a ReLU near zero makes them large in a deep network."""
    stock, x = build(name).cuda(), images(name, "cuda", torch.float32)
    model, exact = copy.deepcopy(stock), run(copy.deepcopy(stock).double(), x.double())
    limits, floors = Errors.of(run(stock, x), exact), Errors(1e-5, 0.02, 0.02, 1e-5)
    errors = Errors.of(compiled_step(name, model, x), exact)
    assert errors.within(map(max, limits, floors), 3), f"{errors} against PyTorch's {limits}"
