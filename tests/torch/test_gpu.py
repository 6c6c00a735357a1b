"""A converted model under autocast, CUDA graphs and `torch.compile`, on a GPU."""

import copy

import pytest
import torch
from torch.nn import functional as F

import numdnn.torch
from numdnn._runtime.options import Options
from numdnn.torch import functional as N
from numdnn.torch._context import options_for
from numdnn.torch._twins import TWINS

from .accuracy import assert_as_good_as_stock, run
from .networks import Network

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]


def twins(device):
    """Two converted copies of a model, and a batch."""
    model = numdnn.torch.convert(Network().to(device, memory_format=torch.channels_last))
    return model, copy.deepcopy(model), torch.randn(16, 3, 32, 32, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_autocast(dtype, order, device):
    stock = Network().to(device, memory_format=order)
    ours = numdnn.torch.convert(copy.deepcopy(stock))
    assert_as_good_as_stock(stock, ours, torch.randn(16, 3, 32, 32, device=device), dtype)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "softplus"])
def test_autocast_widens_what_pytorch_does(name, device):
    x = torch.randn(4, 32, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(getattr(N, name)(x, 1), getattr(F, name)(x, 1))


@pytest.mark.parametrize("allowed", [True, False])
def test_precision_follows_the_flags(allowed, device):
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = allowed, not allowed
    x = torch.ones(1, device=device)
    assert (options_for(TWINS["conv"], x, Options()).precision == "tf32") is allowed
    assert (options_for(TWINS["linear"], x, Options()).precision == "tf32") is not allowed
    assert options_for(TWINS["conv"], x, Options(precision="strict")).precision == "strict"


@pytest.mark.parametrize("size", [1 << 13, 1 << 15, 1 << 20])
def test_a_result_larger_than_the_gpu(size, device):
    model = numdnn.torch.convert(torch.nn.Upsample(size))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(torch.ones(64, 64, 2, 2, device=device))
    assert isinstance(caught.value, numdnn.OutOfMemoryError)


def test_a_gradient_penalty(device):
    stock, x = Network().to(device).double(), torch.randn(2, 3, 8, 8, device=device).double().requires_grad_()
    outcomes = []
    for model in (numdnn.torch.convert(copy.deepcopy(stock)), stock):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        outcomes.append((torch.autograd.grad(dx.square().sum(), list(model.parameters())), model.state_dict()))
    torch.testing.assert_close(*outcomes)


def graphed(function):
    """Call `function` once on a side stream, as PyTorch asks, then record it. Gives its result and the replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = function()
    return result, graph.replay


def test_a_cuda_graph_trains_to_the_same_bits(device):
    eager, recorded, x = twins(device)

    def train(model):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        return loss.detach()

    train(eager)
    loss, replay = graphed(lambda: train(recorded))
    for _ in range(3):
        x.normal_()
        replay()
        torch.testing.assert_close(loss, train(eager), rtol=0, atol=0)
    torch.testing.assert_close(recorded.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "dtype"), [("default", torch.bfloat16), ("reduce-overhead", None)])
def test_compile(mode, dtype, device):
    torch.compiler.reset()
    eager, model, x = twins(device)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(3):  # The second call records a graph, and the third replays it.
        torch.compiler.cudagraph_mark_step_begin()
        outcome, expected = run(compiled, x.normal_(), dtype), run(eager, x, dtype)
        # Inductor may sum two half-precision gradients without rounding in between.
        tolerance = 1e-5 if dtype is None else 2 * torch.finfo(dtype).eps
        for name in ("y", "dx", "gradients", "buffers"):
            pairs = zip(outcome[name], expected[name], strict=True)
            assert all((a - b).double().norm() <= tolerance * b.double().norm() for a, b in pairs), name
