"""Layers of an `nn.Sequential` that are fused, or share a node of autograd's, behave as they would apart."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.tracing import peak_bytes
from numdnn.torch import _autograd, convert

from .networks import assert_same, notes, pair, profiled, step, unit

pytestmark = pytest.mark.usefixtures("reference")

X = torch.randn(3, 4, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ORDERS = [torch.contiguous_format, torch.channels_last]


def units():
    return nn.Sequential(unit(4, 4), unit(4, 4, groups=4, activation=None), unit(4, 6, 1, activation=nn.SiLU))


def apart(model):
    """A copy whose convolutions have hooks, and so are in no chain."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda *_: None)
    return model


def nodes(y):
    """How many lie on the way back along the first inputs."""
    count, node = 0, y.grad_fn
    while node is not None and node.next_functions:
        count, node = count + 1, node.next_functions[0][0]
    return count


def test_a_chain_is_one_node_up_to_its_last_convolution(monkeypatch):
    model = pair(units())[1]
    assert (nodes(model(X)), nodes(apart(model)(X))) == (2, 6)
    monkeypatch.setattr(_autograd, "_MOST_WEIGHTS", 100)
    assert nodes(model(X)) == 3


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_bits_are_the_same_as_apart(order, dtype):
    model = convert(units().to(memory_format=order))
    outcomes = [step(m, X.float(), torch.autocast("cpu", dtype, bool(dtype))) for m in (apart(model), model)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("frozen", ["0", "0.0", "1.0", "1.1", "2.1", ""])
@pytest.mark.parametrize("training", [True, False])
def test_frozen_layers(frozen, training):
    models = pair(units())
    for model in models:
        model.train(training).get_submodule(frozen).requires_grad_(False)
    assert_same(*models, X)
    if frozen:  # Nor does the input need a gradient.
        for model in models:
            model(X).square().sum().backward()
        torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.Conv2d(4, 4, 1)],
        lambda: [nn.Conv2d(4, 4, 1, bias=False), nn.ReLU()],
        lambda: [nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False)],
        lambda: [nn.Conv2d(4, 4, 3, bias=False).to(memory_format=torch.channels_last)],
        lambda: [nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1, bias=False))],
        lambda: [nn.Conv3d(3, 3, 1, bias=False)],  # To which the input is unbatched.
        lambda: [nn.Conv2d(4, 1, 1, bias=False), nn.Conv2d(1, 4, 3, bias=False).to(memory_format=torch.channels_last)],
        lambda: [nn.Conv2d(4, 4, 6, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1, bias=False)],
        lambda: [nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, momentum=None)],
        lambda: [nn.BatchNorm2d(4, affine=False, track_running_stats=False), nn.Identity()],
        lambda: [unit(4, 4)] * 2,
        lambda: [nn.Tanh()],
    ],
)
@pytest.mark.parametrize("order", ORDERS)
def test_what_comes_between(middle, order):
    assert_same(*pair(nn.Sequential(unit(4, 4), *middle(), unit(4, 4))), X.contiguous(memory_format=order))


@pytest.mark.parametrize("shape", [(3, 4, 1, 6), (3, 4, 6, 1), (1, 4, 6, 6), (3, 4, 1, 1)])
@pytest.mark.parametrize("order", ORDERS)
def test_axes_of_size_one_leave_the_memory_order_as_apart(shape, order):
    model, x = pair(units())[1], torch.randn(shape, dtype=torch.float64).to(memory_format=order)
    torch.testing.assert_close(step(apart(model), x), step(model, x), rtol=0, atol=0, check_stride=True)


def test_autocast_narrows_the_result_of_a_float32_norm():
    model = convert(nn.Sequential(nn.BatchNorm2d(4), unit(4, 4)))
    outcomes = [step(m, X.float(), torch.autocast("cpu", torch.bfloat16)) for m in (apart(model), model)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_backward_twice_needs_the_graph_retained():
    x = X.clone().requires_grad_()
    loss = pair(units())[1](x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_changed_is_noticed():
    model = pair(units())[1]
    y = model(X)
    with torch.no_grad():
        model[1][0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


ACTIVATIONS = [
    nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.3), nn.ELU(0.5), nn.Sigmoid(), nn.Tanh(), nn.GELU(), nn.GELU("tanh"),
    nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(),
]  # fmt: skip


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations(activation):
    stock, converted = pair(nn.Sequential(nn.BatchNorm2d(4), activation, nn.Conv2d(4, 4, 1), activation))
    assert_same(stock, converted, 2 * X)
    with torch.no_grad():
        torch.testing.assert_close(converted(X), stock(X))
        rows = notes(converted, X)
    assert rows["0"].startswith("numdnn fused with") and rows["2"].startswith("numdnn fused with")


def test_a_result_that_is_overwritten_later_is_not_fused():
    stock, converted = pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.LeakyReLU(0.1), nn.Dropout(inplace=True)))
    assert_same(stock, converted, X)
    assert "not fused with leaky_relu" in notes(converted, X)["0"]


def test_no_needless_kernels():
    model = convert(nn.Sequential(*units(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)))
    names = profiled(step, model, X.float(), torch.autocast("cpu", torch.bfloat16))
    assert (names.count("aten::_foreach_add_"), names.count("aten::_foreach_copy_")) == (1, 2)
    assert not {"aten::relu_", "aten::silu_"} & set(names)


@pytest.mark.parametrize("hooked", [False, True])
def test_weights_that_are_cast_together_give_the_same_bits(hooked):
    shared = nn.Conv2d(4, 4, 1)
    layers = [*unit(4, 4), shared, unit(4, 4).requires_grad_(False), shared, nn.Flatten(), nn.Linear(144, 2)]
    together = convert(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    if hooked:  # It changes a later weight, which therefore must not have been cast yet.
        together[-2].register_forward_hook(lambda module, *_: setattr(module.later, "data", module.later.data * 2))
        together[-2].later = together[-1].weight
    autocast, others = torch.autocast("cpu", torch.bfloat16), apart(together)
    torch.testing.assert_close(step(together, X.float(), autocast), step(others, X.float(), autocast), rtol=0, atol=0)


class Reader(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return x * self.norm.num_batches_tracked.item() + self.norm.running_mean.sum()


def test_the_models_own_code_sees_a_norms_state_at_once():
    first = unit(4, 4)
    models = pair(nn.Sequential(first, Reader(first[1]), first, first, Reader(first[1])))
    for _ in range(2):
        assert_same(*models, X)
    assert models[1][0][1].num_batches_tracked == 6


def test_saved_tensors_are_unpacked_a_layer_at_a_time():
    with torch.autograd.graph.save_on_cpu():
        assert nodes(pair(units())[1](X)) == 6


@pytest.mark.parametrize("order", ORDERS)
def test_peak_memory_is_no_higher_than_apart(order):
    model, x = convert(units().to(memory_format=order)), torch.randn(4, 4, 32, 32).contiguous(memory_format=order)
    peaks = [peak_bytes(lambda m=m: m(x).sum().backward(), "cpu") for m in (apart(model), model)]
    assert peaks[1] <= peaks[0]
