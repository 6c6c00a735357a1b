"""A converted model is still the same object, with the same state, and says what became of it."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import numdnn
from numdnn.torch import convert, explain, revert

from . import stored
from .networks import Network, assert_runs_on_numdnn, assert_same, notes, pair, profiled, step, unit

pytestmark = pytest.mark.usefixtures("reference")

X = torch.randn(3, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_identity_is_kept():
    model = Network()
    before = list(model.state_dict(keep_vars=True).items()), repr(model), inspect.signature(model.forward)
    assert convert(convert(model)) is model
    assert type(model) is Network
    after = model.state_dict(keep_vars=True).items()
    assert [(name, id(value)) for name, value in after] == [(name, id(value)) for name, value in before[0]]
    assert (repr(model), inspect.signature(model.forward)) == before[1:]


def test_other_instances_of_the_class_are_untouched():
    stock, converted = pair(Network())
    assert_runs_on_numdnn(converted, X)
    assert "aten::convolution" in profiled(stock, X)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_converted_and_independent(duplicate):
    stock, converted = pair(Network())
    twin = duplicate(converted)
    for parameter in converted.parameters():
        nn.init.zeros_(parameter)
    assert_same(stock, twin, X)
    assert_runs_on_numdnn(twin, X)
    assert explain(twin, X) == explain(converted, X)


def test_a_data_parallel_replica_uses_its_own_parameters():
    original = convert(nn.Linear(2, 2))
    replica = original._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(2), None
    assert replica(torch.tensor([3.0, 4.0])).tolist() == [3, 4]


def test_a_shallow_copy_has_a_mode_of_its_own():
    stock, converted = pair(nn.BatchNorm2d(3))
    torch.testing.assert_close(copy.copy(converted).eval()(X), copy.copy(stock).eval()(X))
    assert converted.training and converted.num_batches_tracked == 0
    assert_runs_on_numdnn(copy.copy(converted), X)


def test_a_copy_of_a_parametrized_layer_is_independent():
    stock, converted = pair(nn.Conv2d(3, 4, 1))
    twins = [copy.deepcopy(nn.utils.parametrizations.weight_norm(model)) for model in (stock, converted)]
    del converted
    assert_same(*twins, X)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.copy, copy.deepcopy, saved_and_loaded])
def test_del_frees_a_model_without_the_garbage_collector(duplicate):
    model = duplicate(pair(Network())[1])
    gc.collect()
    gc.disable()
    try:
        step(model, X)
        references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_revert():
    model = Network()
    before, model.head.forward = [set(vars(module)) for module in model.modules()], torch.sin
    assert revert(convert(model)) is model and model.head.forward is torch.sin
    del model.head.forward
    assert [set(vars(module)) for module in model.modules()] == before
    assert b"numdnn" not in pickle.dumps(model)


def test_a_model_pickled_by_the_first_release():
    loaded, x = torch.load(Path(__file__).with_name("stored.pt"), weights_only=False), X[:, :2, 0]
    stock, fresh = stored.make(), convert(stored.make())
    stock.load_state_dict(loaded.state_dict())
    assert [set(vars(module)) for module in loaded.modules()] == [set(vars(module)) for module in fresh.modules()]
    assert_same(stock.double(), saved_and_loaded(loaded).double(), x)
    assert notes(loaded, x.float()) == notes(fresh, x.float())


def test_to_and_load_state_dict():
    stock, converted = Network().double(), convert(Network())
    converted.to(torch.float64, memory_format=torch.channels_last).load_state_dict(stock.state_dict())
    assert_same(stock, converted, X)
    assert all(parameter.grad.stride() == parameter.stride() for parameter in converted.parameters())


def test_training_follows_the_stock_model():
    models = pair(Network())
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9) for model in models]
    for training in (True, True, False, True):
        assert_same(*(model.train(training) for model in models), X)
        for optimizer in optimizers:
            optimizer.step()
    with torch.inference_mode():
        torch.testing.assert_close(models[1].eval()(X), models[0].eval()(X))


def test_changes_after_converting():
    models = pair(Network())
    head = nn.Linear(16, 2).double()
    for model in models:
        model.head = copy.deepcopy(head)
        model.blocks[0].relu = nn.Tanh()
        model.blocks[0].norm.eval()
        model.stem[0][1].momentum = 0.5
        model.stem[0].append(nn.Dropout())
        model.stem.requires_grad_(False)
    assert_same(*models, X)
    assert notes(models[1], X)["head"] == "PyTorch it has not been converted"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode="reflect"), (2, 3, 5, 5)),
        (lambda: nn.Conv1d(3, 4, 4, padding="same", padding_mode="circular"), (3, 6)),
        (lambda: nn.ReflectionPad2d((1, 2, 0, 1)), (2, 3, 4, 4)),
        (lambda: nn.ReplicationPad1d(3), (3, 4)),
        (lambda: nn.CircularPad3d(1), (2, 3, 2, 2, 2)),
        (lambda: nn.ConstantPad2d(1, 0.5), (2, 3, 4, 4)),
        (lambda: nn.ZeroPad1d((2, 0)), (4,)),
        (lambda: nn.Conv3d(3, 4, 2), (2, 3, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), (2, 3, 4, 4)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Conv1d(3, 4, 2)), (2, 3, 5)),
        (lambda: nn.BatchNorm1d(3), (5, 3)),
        (lambda: nn.BatchNorm2d(3, affine=False, track_running_stats=False), (2, 3, 4, 4)),
        (lambda: nn.BatchNorm3d(3), (2, 3, 2, 2, 2)),
        (lambda: nn.MaxPool1d(2), (2, 3, 6)),
        (lambda: nn.AvgPool1d(2), (2, 3, 6)),
        (lambda: nn.AvgPool3d(2), (2, 3, 4, 4, 4)),
        (lambda: nn.AdaptiveMaxPool2d(2), (3, 5, 5)),
        (lambda: nn.AdaptiveAvgPool3d(2), (3, 3, 5, 5)),
        (lambda: nn.Softmax(1), (2, 3, 4)),
        (lambda: nn.LogSoftmax(-1), (2, 3)),
    ],
)
def test_layers(layer, shape):
    models = pair(nn.Sequential(layer(), nn.SiLU()))
    for training in (True, True, True, False):
        assert_same(*(model.train(training) for model in models), torch.randn(shape, dtype=torch.float64))
    assert notes(models[1], torch.randn(shape, dtype=torch.float64))["0"].startswith("numdnn")


def test_layer_arguments_and_checks():
    assert convert(nn.ConvTranspose1d(2, 2, 3, 2))(input=torch.ones(1, 2, 4), output_size=[10]).shape == (1, 2, 10)
    assert convert(nn.Sequential(nn.LazyConv2d(5, 1), nn.LazyBatchNorm2d()))(X.float()).shape == (3, 5, 8, 8)
    with pytest.raises(ValueError, match="expected 4D input"):
        convert(nn.BatchNorm2d(3))(torch.ones(2, 3, 4))
    with pytest.raises(numdnn.ArgumentTypeError, match="model is a dict"):
        convert({})
    with pytest.raises(numdnn.ArgumentTypeError, match="model is a dict"):
        explain({})


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Flipped(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(x, weight.flip(2), bias)


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x - 1)


@pytest.mark.parametrize("kind", [Standardised, Doubled, Flipped, nn.Conv2d])
def test_subclasses_keep_their_own_code(kind):
    stock, converted = pair(nn.Sequential(kind(3, 4, 3), Shifted()))
    assert_same(stock, converted, X)
    assert notes(converted, X)["0"].startswith("numdnn" if kind is nn.Conv2d else "PyTorch")


class Checkpointed(Network):
    def forward(self, x):
        return self.head(checkpoint(self.features, x, use_reentrant=False))


def test_checkpointing():
    assert_same(*pair(Checkpointed()), X)


def test_saves_less_than_pytorch():
    def saved_bytes(model):
        storages = {}

        def pack(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(X)
        return sum(storage.nbytes() for storage in storages.values())

    stock, converted = pair(Network())
    assert saved_bytes(converted) < saved_bytes(stock)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit, self.pool = unit(3, 4), nn.AvgPool2d(3, ceil_mode=True, divisor_override=2)
        self.dropout, self.unused = nn.Dropout(), nn.Linear(1, 1)
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x):
        return self.dropout(F.max_pool2d(self.pool(self.unit(x)), 2))


def test_explain_gives_reasons_and_changes_nothing():
    stock, converted = pair(Awkward())
    converted.expanded = stock.expanded = torch.ones(1).expand(3)
    state = torch.get_rng_state()
    rows = notes(converted, X)
    assert torch.equal(torch.get_rng_state(), state)
    assert rows.pop(f"test_convert.py:{Awkward.forward.__code__.co_firstlineno + 1}").startswith("PyTorch the model")
    assert rows.pop("unused").startswith("PyTorch it was not called")
    assert rows == {
        "unit.0": "numdnn",
        "unit.1": "numdnn fused with relu",
        "unit.2": "numdnn fused into the layer before it",
        "pool": "PyTorch numdnn has no divisor_override",
        "dropout": "PyTorch numdnn has no layer for this forward",
    }
    assert_same(stock, converted, X)
    assert "Pass example inputs" in explain(converted)


def test_explain_on_a_model_built_in_inference_mode():
    with torch.inference_mode():
        model = pair(unit(3, 4))[1]
    assert notes(model, X)["1"] == "numdnn fused with relu" and model[1].num_batches_tracked == 0


def test_explain_tells_when_pytorchs_fast_path_ran():
    model, x = convert(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)).eval(), torch.randn(2, 3, 4)
    rows = notes(model, x)
    assert rows["linear1"] == rows["norm1"] == "numdnn"
    assert rows["self_attn"].startswith("PyTorch") and rows["self_attn.out_proj"].startswith("PyTorch")
    with torch.no_grad():
        assert all(row.startswith("PyTorch") for row in notes(model, x).values())
