"""PyTorch's transforms, tracers, modes and settings get from a converted model what they get from the stock one."""

import io

import onnx
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import numdnn
from numdnn._runtime import calling, state
from numdnn.torch import convert, revert

from .networks import Calls, assert_runs_on_numdnn, failure, notes, pair, step, unit

pytestmark = pytest.mark.usefixtures("reference")

X = torch.randn(2, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def models():
    layers = unit(2, 2, activation=nn.SiLU), unit(2, 2), nn.MaxPool2d(2), nn.GroupNorm(1, 2), nn.Upsample(3)
    return pair(nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(2, 3), nn.GELU(), nn.Softmax(1)))


def penalty(model):
    x = X.clone().requires_grad_()
    (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])


def dual(model):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(X, X))))


def mapped_backward(model):
    y = model(x := X.clone().requires_grad_())
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(torch.stack([y, y * y]).detach())


def gradient_of(loss):
    return lambda model: torch.autograd.grad(loss(model(X)), list(model.parameters()))


class Squared(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.square() if func in (F.linear, F.conv2d) else result


def in_a_mode(model):
    with Squared():
        return model(X)


def dispatched(model):
    with Calls() as calls:
        step(model, X)
    return [hash(name) for name in calls.names]


USES = {
    "penalty": penalty,
    "penalty in eval": lambda model: penalty(model.eval()),
    "grad": lambda model: torch.func.grad(lambda x: model.eval()(x).square().sum())(X),
    "vmap": lambda model: torch.vmap(model.eval())(torch.stack([X, -X])),
    "functional_call": lambda m: torch.func.functional_call(m, {name: -p for name, p in m.named_parameters()}, X),
    "dual": dual,
    "jacobian": lambda model: torch.autograd.functional.jacobian(model, X, vectorize=True),
    "mapped backward": mapped_backward,
    "zeros": gradient_of(lambda y: y.sgn().sum()),
    "negated": gradient_of(lambda y: y._neg_view().square().sum()),
    "fx": lambda model: torch.fx.symbolic_trace(model)(X),
    "function mode": in_a_mode,
    "dispatch mode": dispatched,
}


@pytest.mark.parametrize("use", USES)
def test_the_result_and_the_state_are_pytorchs(use):
    torch.testing.assert_close(*((USES[use](model), model.state_dict()) for model in models()))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_aten(strict):
    programs = [torch.export.export(model.eval(), (X,), strict=strict) for model in models()]
    stock, ours = ([node.target for node in p.graph.nodes if node.op == "call_function"] for p in programs)
    assert ours == stock
    torch.testing.assert_close(*(program.module()(X) for program in programs))


@pytest.mark.filterwarnings("ignore")
def test_torchscript():
    stock, converted = (model.eval() for model in models())
    traced = torch.jit.trace(converted, X)
    assert "numdnn::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(-X), stock(-X))
    torch.testing.assert_close(torch.jit.script(revert(converted))(X), stock(X))


@pytest.mark.filterwarnings("ignore")
def test_onnx():
    graphs = []
    for model in models():
        torch.onnx.export(model.float().eval(), (X.float(),), file := io.BytesIO(), dynamo=False)
        graphs.append([node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node])
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore")
def test_onnx_through_dynamo():
    pytest.importorskip("onnxscript")
    programs = [torch.onnx.export(model.float().eval(), (X.float(),), dynamo=True, verbose=False) for model in models()]
    stock, ours = ([node.op_type for node in program.model_proto.graph.node] for program in programs)
    assert ours == stock


def test_tensor_parallelism(monkeypatch, request):
    from torch.distributed.tensor import init_device_mesh, parallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh, results = init_device_mesh("cpu", (1,)), []
    for model in pair(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))):
        parallel.parallelize_module(model, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
        result = step(model, X[0, 0])
        results.append([result["y"], result["dx"], *[gradient.full_tensor() for gradient in result["gradients"]]])
    torch.testing.assert_close(*results)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        convert(nn.Linear(6, 6))(torch.ones(2, 6))
    assert counter.get_total_flops() == 144


def test_a_default_device_is_no_obstacle_and_explain_names_one_that_is():
    model = models()[1]
    with torch.device("cpu"):
        assert_runs_on_numdnn(model, X)
    with Calls():
        assert notes(model, X)["0.0"] == "PyTorch a TorchDispatchMode is active"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "make"),
    [
        (nn.MaxPool2d(2), lambda: X.long()),
        (nn.Linear(4, 2), lambda: X[0, 0].to_sparse()),
        (nn.Linear(4, 2), lambda: torch.nested.nested_tensor([X[0, 0], X[0, 0, :2]])),
        (nn.Linear(4, 2), lambda: torch.nested.nested_tensor([X[0, 0], X[0, 0, :2]], layout=torch.jagged)),
        (nn.Linear(4, 2), lambda: X._neg_view()),
        (nn.Linear(4, 2), lambda: torch._efficientzerotensor(2, 4, dtype=X.dtype)),
        (nn.Linear(4, 2, dtype=torch.complex128), lambda: (X * 1j).conj()),
        (nn.Linear(4, 2, device="meta"), lambda: X.to("meta")),
        (nn.BatchNorm2d(2), lambda: X[:0]),
        (nn.BatchNorm2d(2, momentum=None), lambda: X),
    ],
)
def test_other_kinds_of_tensor(layer, make):
    stock, converted = pair(nn.Sequential(layer))
    for theirs, ours in zip(stock(make()).unbind(), converted(make()).unbind(), strict=True):
        torch.testing.assert_close(ours, theirs)
    assert notes(converted, make())["0"].startswith("PyTorch")


@pytest.mark.parametrize("x", [X[0, 0], X[:, :1], X.float(), X[:1, :, :1, :1], X[:, :, :0], X.numpy(), None])
def test_bad_input_gets_pytorchs_error_and_leaves_its_state(x):
    both = models()
    errors = [failure(model, x) for model in both]
    assert errors[0] == errors[1]
    torch.testing.assert_close(*(model.state_dict() for model in both))


@pytest.mark.parametrize("compiles", [False, True])
def test_the_thread_limit_is_obeyed(compiles, monkeypatch, request):
    limits, make_plan = set(), calling.make_plan

    def spy(tasks, *arguments, **keywords):
        limits.update(task.options.threads for task in tasks)
        return make_plan(tasks, *arguments, **keywords)

    monkeypatch.setattr(calling, "make_plan", spy)
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    model = pair(nn.Sequential(unit(2, 2), nn.Flatten(1, 2), nn.GRU(4, 2)))[1]
    state.calls.clear()
    torch.set_num_threads(2)
    y, _ = (torch.compile(model, backend="aot_eager") if compiles else model)(X)
    assert limits == {2}
    limits.clear()
    torch.set_num_threads(1)
    y.sum().backward()
    assert limits == {1}


def assert_out_of_memory(function, *arguments):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        function(*arguments)
    assert isinstance(caught.value, numdnn.OutOfMemoryError)


@pytest.mark.parametrize("size", [1 << 24, 1 << 29, 1 << 30, 1 << 31])
def test_a_result_that_no_machine_has_room_for(size):
    assert_out_of_memory(convert(nn.Upsample(size)), X)
    assert_out_of_memory(numdnn.torch.functional.interpolate, X, size)


@pytest.mark.parametrize("layer", [nn.Linear(4, 2), nn.GRU(4, 2)])
def test_no_room_for_a_workspace(layer, monkeypatch):
    def fail(*arguments, **keywords):
        raise MemoryError

    model = pair(layer)[1]
    y = model(X[0])[0]
    state.calls.clear()
    monkeypatch.setattr(calling, "make_plan", fail)
    assert_out_of_memory(model, X[0])
    assert_out_of_memory(y.sum().backward)
