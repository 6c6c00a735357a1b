"""What holds for any compiled model: fresh results, live weights, state that moves once, and PyTorch's settings."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import numdnn.torch
from numdnn._runtime.options import changed
from numdnn.torch._compile import backend, region, settings

from ..networks import Network, Residual, unit
from .checks import assert_as_eager, compiled, last, left, outcome, random, summary

STEPS = 12  # Enough for a plan to become a CUDA graph.


@pytest.fixture
def device(each_device):
    """On the CPU the reference runs, which compiles nothing."""
    with numdnn.options(backend="reference" if each_device == "cpu" else None), torch.device(each_device):
        yield each_device


@pytest.fixture
def plans(monkeypatch):
    """The settings of each program that is made."""
    made, lower = [], region.Lowering
    monkeypatch.setattr(region, "Lowering", lambda *arguments: made.append(arguments[2]) or lower(*arguments))
    return made


def _turned(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


def test_a_fused_sum_keeps_its_alpha(device):
    function = compiled(lambda x, w, z: torch.add(F.conv1d(x, w), z, alpha=0.25))
    assert function(torch.ones(1, 1, 1), torch.full((1, 1, 1), 2.0), torch.tensor(4.0)).item() == 3


def test_zero_padding_before_a_max_pool_is_not_the_pools_own(device):
    function = compiled(lambda x: F.max_pool1d(F.pad(x, (1, 1)), 2))
    assert function(torch.tensor([[[-1.0, -2.0]]])).tolist() == [[[0, 0]]]


def test_results_and_gradients_are_fresh(device):
    model = compiled(nn.Linear(1, 1, bias=False))
    weight, results = model.weight.item(), []
    for _ in range(STEPS):
        model.zero_grad()
        for x in (1.0, 2.0, 4.0):
            results.append(model(torch.full((1, 1), x)))
            results[-1].backward()
        assert model.weight.grad.item() == 7
    assert [y.item() for y in results] == pytest.approx([weight, 2 * weight, 4 * weight] * STEPS, rel=2e-3)


@pytest.mark.parametrize("training", [False, True])
def test_a_replaced_or_changed_weight_is_noticed(device, training):
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    model = compiled(layer)
    layer.weight.data.fill_(2)
    with torch.set_grad_enabled(training), torch.autocast(device, torch.bfloat16):
        assert {model(x).item() for _ in range(STEPS)} == {2}
        layer.weight = nn.Parameter(torch.full((1, 1), 5.0))
        assert model(x).item() == 5
        layer.weight.data = torch.full((1, 1), 6.0)
        assert model(x).item() == 6
        layer.weight.data.mul_(2)
        assert model(x).item() == 12


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_one_step_moves_a_norms_state_once(device, mode):
    norm, x = nn.BatchNorm1d(2, momentum=0.5), torch.tensor([[1.0, 2.0], [3.0, 10.0]])
    model = compiled(norm, mode=mode)
    numdnn.torch.explain(model, x)
    model(x).sum().backward()
    assert [buffer.tolist() for buffer in norm.buffers()] == [[1, 3], [1.5, 16.5], 1]


@pytest.mark.usefixtures("reference")
class TestOnTheReference:
    def test_a_norm_that_runs_twice_or_whose_statistics_are_read(self):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.twice, self.read = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
                self.instances = nn.InstanceNorm1d(3, track_running_stats=True)

            def forward(self, x):
                before = self.read.running_mean * 1
                y = self.read(self.twice(self.twice(x) ** 2) + 1)
                return self.instances(y), before, self.read.running_mean + self.read.num_batches_tracked

        assert_as_eager(Model().double(), random(4, 3, 2))

    def test_aliases_and_updates_of_inputs_are_eagers(self):
        def function(x, y):
            x[1:].mul_(2)
            z = x + y
            return z, z[1], x.T, y

        for needs_gradient in (False, True):
            x, y = torch.ones(2, 3), torch.ones(2, 3, requires_grad=needs_gradient)
            z, row, turned, same = compiled(function)(x, y)
            assert (x.sum().item(), z.sum().item(), same is y) == (9, 15, True)
            assert (row.data_ptr(), turned.data_ptr(), turned.stride()) == (z[1].data_ptr(), x.data_ptr(), (1, 3))

    def test_a_result_that_is_a_view_only_inside_may_be_changed(self):
        stock = nn.Linear(3, 3, bias=False).double()
        x, model = random(2, 2, 3), compiled(stock)
        torch.testing.assert_close(*(torch.autograd.grad(f(x).relu_().sum(), stock.weight) for f in (model, stock)))

    def test_views_that_repeat_elements(self):
        def function(x):
            return (y := x * 2)[:3].unfold(0, 2, 1) + 1, y, x + torch.ones_like(x).expand(3, 4).sum(0)

        torch.testing.assert_close(compiled(function)(x := random(4)), function(x))

    def test_a_maximum_is_found_again_among_halves(self):
        def function(x):
            return (x.cumsum(0) * 3).amax(1) + checkpoint(lambda: (x.sigmoid() * x).amax(1), use_reentrant=False)

        x = random(4, 9, dtype=torch.bfloat16)
        torch.testing.assert_close(outcome(compiled(function), x), outcome(function, x), rtol=0.02, atol=0.02)

    def test_strides_are_checked_where_dynamo_has_no_guard(self):
        x = random(2, 3)
        function = backend(torch.fx.symbolic_trace(lambda x: (x + 1,)), [x])
        assert torch.equal(function(_turned(x))[0], x + 1)

    def test_unaligned_tensors_are_read_and_updated(self):
        whole, function = torch.arange(9.0), compiled(lambda x, y: x.add_(y) * 2)
        assert function(whole[0:2], whole[4:6]).tolist() == [8, 12]
        assert function(whole[1:3], whole[7:9]).tolist() == [26, 20]
        assert whole.tolist() == [4, 13, 10, 3, 4, 5, 6, 7, 8]

    def test_gradients_have_their_parameters_strides_and_survive_retain_graph(self):
        model = Network().double().to(memory_format=torch.channels_last)
        loss = compiled(model)(random(2, 3, 8, 8)).square().sum()
        first, second = (torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert [gradient.stride() for gradient in first] == [parameter.stride() for parameter in model.parameters()]

    def test_a_batch_of_gradients_gives_a_jacobian(self):
        model, x = Network().double().to(memory_format=torch.channels_last), random(2, 3, 8, 8)
        got, expected = (torch.autograd.functional.jacobian(m, x, vectorize=True) for m in (compiled(model), model))
        torch.testing.assert_close(got, expected)

    def test_autograd_takes_the_gradients_as_they_are(self):
        model = compiled(unit(3, 4))
        model(torch.randn(2, 3, 4, 4)).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 1
        before = gradients[1].clone()
        gradients[0].detach_().zero_(), gradients[2].zero_()
        assert torch.equal(gradients[1], before)

    def test_a_change_between_forward_and_backward_is_an_error(self):
        for change in (lambda x, y: x.mul_(2), lambda x, y: y.mul_(2)):
            x, w = random(3), random(3).requires_grad_()
            change(x, y := compiled(lambda x, w: (x * w).exp())(x, w))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()

    def test_few_tensors_are_saved_and_hooks_may_move_them(self):
        stock, x, saved = nn.Sequential(*(unit(3, 3) for _ in range(3))).double(), last(random(2, 3, 4, 4)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.contiguous().clone(), lambda x: x):
            got = outcome(compiled(copy.deepcopy(stock)), x)
        torch.testing.assert_close(got, outcome(stock, x))
        assert [x.dtype for x in saved].count(torch.uint8) == 1

    def test_pytorchs_ops_run_between_regions(self):
        def function(x, w):
            y = F.conv1d(x, w).relu()
            z = torch.fft.rfft(y).abs().cumsum(1) * y.amax()
            return F.conv1d(z, w).transpose(0, 2), y.sort().values + 1

        x, w = random(2, 3, 8), random(3, 3, 2)
        torch.testing.assert_close(outcome(compiled(function), x, w), outcome(function, x, w))
        reasons = left(compiled(function), x, w)
        assert reasons["aten.sort"] == "numdnn has no rule for it"
        assert reasons["aten.cumsum"] == "numdnn has it only for integers"

    def test_an_op_that_does_not_keep_to_its_traced_strides(self):
        turned = torch.library.custom_op("tests::turned", _turned, mutates_args=())
        turned.register_fake(torch.empty_like)
        x = random(2, 3)
        assert torch.equal(compiled(lambda x: turned(x) + 1)(x), x + 1)

    def test_sizes_that_depend_on_values(self):
        def function(x):
            return (x[x > 0] * 2).sum() * x.tanh() + x.sum().item()

        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
            x = random(3, 4)
            torch.testing.assert_close(outcome(compiled(function), x), outcome(function, x))

    def test_a_new_size_costs_a_plan_and_plans_are_bounded(self, plans, monkeypatch):
        monkeypatch.setattr(region, "MOST_PROGRAMS", 2)
        upsampling = nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=2, mode="bilinear")
        stock = nn.Sequential(unit(3, 4), nn.MaxPool2d(2), *upsampling).double()
        model = compiled(copy.deepcopy(stock), dynamic=True)
        first, second, third = random(10, 3, 7, 9), random(5, 3, 13, 7), random(6, 3, 11, 5)
        for number, x in enumerate([first, second, first, third, first, second]):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                torch.testing.assert_close(outcome(model, x), outcome(stock, x))
        assert len(plans) == 4
        assert left(model, first.requires_grad_()) == {}
        loss = model(first).square().sum()
        model(second.requires_grad_()), model(third.requires_grad_())  # Its plan is forgotten before its backward pass.
        torch.testing.assert_close(*(torch.autograd.grad(y, first) for y in (loss, stock(first).square().sum())))

    def test_a_converted_model_gives_the_same_regions(self):
        stock, x = nn.Sequential(Residual(3, 4), nn.MaxPool2d(2), nn.Linear(2, 2)).double(), random(2, 3, 4, 4)
        converted = assert_as_eager(numdnn.torch.convert(copy.deepcopy(stock)), x)
        ours, plain = (numdnn.torch.explain(model, x).split("\n\n")[1:] for model in (converted, compiled(stock)))
        assert ours == plain

    def test_numdnns_functions_join_the_region_if_they_are_pytorchs_too(self):
        functional = numdnn.torch.functional
        assert_as_eager(lambda x, w: functional.conv1d(x * 2, w).exp(), random(2, 3, 4), random(3, 3, 2))
        own = lambda x, w: functional.conv(x * 2, w, activation="relu").exp()  # noqa: E731
        assert_as_eager(own, random(2, 3, 4), random(3, 3, 2), stays=["run", "backward"])

    def test_the_passes_fuse_and_change_no_result(self):
        model, x = compiled(Residual(3, 4).double()), random(2, 3, 4, 4)
        fused, launches = outcome(model, x)["gradients"], summary(model, x)["launches"]
        assert "batch_norm + residual + relu" in numdnn.torch.explain(model, x)
        with changed(passes=False):
            torch.testing.assert_close(outcome(model, x)["gradients"], fused)
            assert int(summary(model, x)["launches"].split()[0]) > int(launches.split()[0])

    @pytest.mark.parametrize("activation", [nn.SiLU(), nn.LeakyReLU(0.1, inplace=True)], ids=["silu", "leaky_relu"])
    def test_an_instance_norm_takes_in_its_activation(self, activation):
        stock = nn.Sequential(nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4, affine=True), activation, nn.Conv2d(4, 2, 1))
        nn.init.normal_(stock[1].bias)
        model, x = assert_as_eager(stock, x := torch.randn(2, 3, 4, 4), tolerance=1e-4), x.requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            lines = numdnn.torch.explain(model, x).splitlines()
        assert len([line for line in lines if line.startswith("group_norm") and " + " in line]) == 2

    def test_a_tensor_subclass(self):
        from torch.testing._internal.two_tensor import TwoTensor

        a, b = random(3), random(3)
        x = TwoTensor(a, b).requires_grad_()
        compiled(lambda x: x.sin().exp())(x).sum().backward()
        torch.testing.assert_close([x.grad.a, x.grad.b], [t.sin().exp() * t.cos() for t in (a, b)])

    @pytest.mark.parametrize("reason", ["subclass", "compiled autograd"])
    def test_batches_of_gradients_where_backward_is_planned_apart(self, reason):
        from torch.testing._internal.two_tensor import TwoTensor

        def model(x, w):
            return (x * getattr(w, "a", w)).sin()

        def jacobians(function):
            y = function(x, w)
            return torch._vmap_internals._vmap(lambda dy: torch.autograd.grad(y, x, dy, is_grads_batched=True))(dy)

        x, w, dy = random(3).requires_grad_(), random(3), random(2, 4, 3)
        w = TwoTensor(w, -w) if reason == "subclass" else w
        with torch._dynamo.config.patch(compiled_autograd=reason != "subclass"):
            torch.testing.assert_close(jacobians(compiled(model)), jacobians(model))

    def test_nothing_outlives_a_step(self):
        model, x = compiled(unit(3, 3)), torch.randn(2, 3, 4, 4)
        model(x).sum().backward()
        gc.disable()
        try:
            y = model(x := x.clone())
            y.sum().backward()
            references = [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [reference() for reference in references] == [None, None]
        finally:
            gc.enable()


def test_an_op_that_no_backend_has_runs_in_pytorch(plugin):
    numdnn.add_backend_path(plugin("small"))
    model, x = compiled(stock := nn.Linear(2, 3), options={"backend": "small"}), torch.randn(4, 2)
    torch.testing.assert_close(outcome(model, x), outcome(stock, x))
    assert "has no matmul" in left(model, x)["aten.addmm"]


def test_a_program_follows_the_settings_of_each_call(plans, reference):
    model, x, threads = compiled(torch.relu), torch.ones(2), torch.get_num_threads()
    try:
        for count in (2, 1, 2):
            torch.set_num_threads(count)
            model(x)
        with numdnn.options(precision="strict", threads=5), torch.backends.cudnn.flags(benchmark=True):
            model(x)
    finally:
        torch.set_num_threads(threads)
    options = [(made.options.threads, made.options.precision, made.options.tune) for made in plans]
    assert options == [(2, "default", False), (1, "default", False), (2, "strict", True)]


@pytest.mark.parametrize(
    ("mode", "options", "word"),
    [("fast", {}, "reduce-overhead"), (None, {"epilogue_fusion": 1}, "precision"), (None, {"threads": 0}, "least")],
)
def test_a_mistaken_setting_is_named(mode, options, word):
    with pytest.raises(numdnn.ArgumentError, match=word):
        settings.given(mode, options)


@pytest.mark.gpu
def test_the_tf32_flags_are_followed(without_tf32):
    x, w = torch.full((256, 64), 1 + 2**-20, device="cuda"), torch.eye(64, device="cuda")
    function = compiled(F.linear)
    assert torch.equal(function(x, w), x)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert torch.equal(function(x, w), torch.ones_like(x))
