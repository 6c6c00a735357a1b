"""Small models, and the comparison of a converted model with the stock one."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import numdnn.torch


def unit(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([activation(inplace=True)] if activation else []))


class Residual(nn.Module):
    """Written as ResNets usually are: one shared in-place ReLU, and a shortcut computed after the last norm."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = None if inputs == outputs else unit(inputs, outputs, 1, activation=None)

    def forward(self, x):
        identity = x
        out = self.conv(x)
        out = self.norm(out)
        if self.shortcut is not None:
            identity = self.shortcut(x)
        out += identity
        out = self.relu(out)
        return out


class Inverted(nn.Module):
    def __init__(self, channels):
        super().__init__()
        depthwise = unit(channels, channels, groups=channels, activation=nn.SiLU)
        self.body = nn.Sequential(depthwise, unit(channels, channels, 1, activation=None))

    def forward(self, x):
        return x + self.body(x)


class Network(nn.Module):
    """Stock layers, in and out of `nn.Sequential`, and a functional call."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 8), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Residual(8, 16), Inverted(16))
        self.pool, self.hidden, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 16), nn.Linear(16, 5)

    def features(self, x):
        return self.pool(self.blocks(self.stem(x))).flatten(1)

    def forward(self, x):
        return self.head(F.gelu(self.hidden(self.features(x))))


def pair(model):
    """A model in float64 with random norm parameters, and a converted copy."""
    model.double()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 3)
            nn.init.normal_(module.bias)
    return model, numdnn.torch.convert(copy.deepcopy(model))


def step(model, x, context=None):
    """What one forward pass, inside `context`, and one backward pass give and change."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    with context or contextlib.nullcontext():
        y = model(x.clone())
    y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype))
    gradients = [parameter.grad for parameter in model.parameters()]
    return {"y": y.detach(), "dx": x.grad, "gradients": gradients, "buffers": [b.clone() for b in model.buffers()]}


def assert_same(stock, converted, x):
    torch.testing.assert_close(step(converted, x), step(stock, x))


class Calls(TorchDispatchMode):
    """The names of the dispatcher's ops that run inside a `with` block."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def profiled(function, *arguments):
    """The names of the dispatcher's ops in a call. Unlike a mode, the profiler leaves the layers with numdnn."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return [event.name for event in profile.events()]


def assert_runs_on_numdnn(model, x):
    words = ("conv", "pool", "norm", "mm", "softmax", "upsample")
    assert not [name for name in profiled(step, model, x) if "aten::" in name and any(word in name for word in words)]


def notes(model, *inputs):
    """`explain`'s rows by module name, each as the library and the notes."""
    rows = [line.split(maxsplit=2) for line in numdnn.torch.explain(model, *inputs).splitlines()[1:]]
    return {name: " ".join(rest.split()) for name, _, rest in rows}


def failure(function, *arguments):
    """The error that a call raises, as text."""
    try:
        function(*arguments)
    except Exception as error:
        return repr(error)
    raise AssertionError("the call did not fail")
