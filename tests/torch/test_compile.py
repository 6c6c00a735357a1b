"""The custom ops, and converted models under `torch.compile` and `torch.export`."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor

import numdnn
from numdnn.torch import functional as N

from .networks import Network, Residual, assert_same, pair, unit
from .test_functional import CASES, last, moving_strides, random
from .test_tools import Squared

pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_traced_shapes_and_strides_are_the_real_ones(name, shapes, options):
    tensors, function = [last(random(*shape)) for shape in shapes], getattr(N, name)

    def first(*tensors):
        y = function(*tensors, **options)
        return y[0] if isinstance(y, tuple) else y

    def checked(graph, inputs):
        return make_boxed_func(lambda *arguments: Checker(graph).run(*arguments))

    outcomes = []
    for run in (first, torch.compile(first, fullgraph=True, backend=aot_autograd(fw_compiler=checked))):
        y = run(*tensors)
        outcomes.append((y, torch.autograd.grad(y.sin().sum(), tensors)))
    torch.testing.assert_close(*outcomes)


class Checker(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if "numdnn" in str(node.target):
            layouts = ([(x.shape, moving_strides(x), x.dtype) for x in xs] for xs in (result, node.meta["val"]))
            assert next(layouts) == next(layouts)
        return result


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(1, 8, 3), (2, 1, 16, 16)),
        (lambda: nn.Conv2d(4, 1, 3, padding=1), (2, 4, 1, 1)),
        (lambda: nn.ConvTranspose2d(4, 3, 2), (1, 4, 1, 1)),
    ],
)
def test_an_axis_of_size_one_leaves_no_doubt_about_the_order(layer, shape):
    stock, converted = pair(layer().to(memory_format=torch.channels_last))
    compiled, x = torch.compile(converted, fullgraph=True, backend="aot_eager"), last(random(*shape))
    assert_same(stock, compiled, x)
    assert moving_strides(compiled(x)) == moving_strides(stock(x))


def test_a_last_window_that_depends_on_the_size():
    stock, converted = pair(nn.AvgPool1d(2, 3, 1, ceil_mode=True))
    compiled = torch.compile(lambda x: converted(x).flatten() + 1, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (7, 8, 9):
        torch.testing.assert_close(compiled(x := random(2, 3, size)), stock(x).flatten() + 1)


def test_what_the_core_refuses_compiles_to_pytorchs_ops():
    weight, x = random(3), random(2, 3)
    torch.testing.assert_close(torch.compile(N.linear, fullgraph=True, backend="aot_eager")(x, weight), x @ weight)


@pytest.mark.parametrize("known", [(), ("batch_norm",)])
def test_what_has_no_kernel_in_one_direction_compiles_to_pytorchs_ops(plugin, known):
    numdnn.add_backend_path(plugin("part", f"understands = {{op: Reference.understands[op] for op in {known}}}"))
    stock, converted = pair(nn.BatchNorm1d(3))
    with numdnn.options(backend="part"):
        assert_same(stock, torch.compile(converted, fullgraph=True, backend="aot_eager"), random(4, 3))


def test_compiled_code_follows_a_patch(monkeypatch):
    stock, converted = pair(unit(3, 4))
    compiled, x = torch.compile(converted, fullgraph=True, backend="eager"), random(2, 3, 4, 4)
    assert_same(stock, compiled, x)
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, inplace: x.sin())
    assert_same(stock, compiled, x)


def test_torch_func_inside_compiled_code():
    stock, converted = pair(nn.Linear(3, 2))
    compiled, x = torch.compile(torch.vmap(lambda x: converted(x)), fullgraph=True, backend="aot_eager"), random(4, 3)
    torch.testing.assert_close(compiled(x), stock(x))


def test_a_converted_model_compiles_into_one_fused_graph():
    stock, converted = pair(Network())
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(converted, fullgraph=True, backend=backend)
    for training in (True, True, False):
        stock.train(training), converted.train(training)
        assert_same(stock, compiled, random(2, 3, 8, 8))
    assert backend.frame_count == 2
    targets = {str(node.target) for node in backend.graphs[0].graph.nodes if node.op == "call_function"}
    assert "numdnn.call" in targets
    assert not [target for target in targets if any(word in target for word in ("conv", "norm", "pool", "silu"))]


def test_new_sizes_do_not_recompile():
    stock, converted = pair(Network())
    compiled = torch.compile(converted, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(stock, compiled, random(2, 3, 9, 11))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, height, width in [(4, 12, 7), (7, 10, 13)]:
            assert_same(stock, compiled, random(batch, 3, height, width))


class Interrupted(torch.nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x * 2


def test_graph_breaks():
    stock, converted = pair(torch.nn.Sequential(unit(3, 4), Interrupted(), Residual(4, 8)))
    assert_same(stock, torch.compile(converted, backend="aot_eager"), random(2, 3, 4, 4))


def test_a_graph_break_inside_a_stock_layer():
    stock, converted = pair(nn.Sequential(unit(3, 4), nn.BatchNorm2d(4, momentum=None), nn.Conv2d(4, 2, 1)))
    assert_same(stock, torch.compile(converted, backend="aot_eager"), random(2, 3, 4, 4))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("cpu"), Squared])
def test_compiling_in_a_context(context):
    (stock, converted), x = pair(unit(3, 4)), random(2, 3, 4, 4)
    with context():
        torch.testing.assert_close(torch.compile(converted, fullgraph=True, backend="aot_eager")(x), stock(x))
    torch.testing.assert_close(converted.state_dict(), stock.state_dict())


def test_a_window_taken_from_a_dynamic_size():
    compiled = torch.compile(lambda x: N.avg_pool2d(x, x.shape[2:]), fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (4, 5):
        x = random(2, 3, size, size)
        torch.testing.assert_close(compiled(x), x.mean((2, 3), keepdim=True))


def test_options_are_a_part_of_the_compiled_code():
    compiled, x = torch.compile(N.silu, fullgraph=True, backend="aot_eager"), random(3)
    torch.testing.assert_close(compiled(x), N.silu(x))
    with numdnn.options(algorithm="absent"), pytest.raises(numdnn.ArgumentError, match="absent"):
        compiled(x)


# Its probes of the C++ compiler, its pool of processes and its precompiled header take far longer than these few loops.
@inductor.patch({"cpp.vec_isa_ok": False, "compile_threads": 1, "cpp_cache_precompile_headers": False})
def test_inductor_with_channels_last():
    stock, converted = (model.to(memory_format=torch.channels_last) for model in pair(unit(8, 4)))
    compiled = torch.compile(converted, fullgraph=True)
    for _ in range(2):
        assert_same(stock, compiled, last(random(2, 8, 4, 4)))


def test_autocast_compiles():
    model, x = numdnn.torch.convert(Network()), torch.randn(2, 3, 8, 8)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0)
