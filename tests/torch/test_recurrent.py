"""Converted recurrent modules against PyTorch's own."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from numdnn.torch import convert, explain

from .networks import failure

pytestmark = pytest.mark.usefixtures("reference")


def pair(kind, *sizes, **options):
    module = kind(*sizes, **options)
    return convert(copy.deepcopy(module)), module


def observe(module, x, state=None, pack=None):
    """The results, and the gradients of a sum that weighs each of their elements differently."""
    leaves = [tensor.clone().requires_grad_() for tensor in (x, *(state or ()))]
    hx = None if state is None else tuple(leaves[1:]) if len(state) == 2 else leaves[1]
    torch.manual_seed(1)
    y, final = module(leaves[0] if pack is None else pack(leaves[0]), hx)
    results = [y if pack is None else rnn.pad_packed_sequence(y)[0], *(final if isinstance(final, tuple) else [final])]
    loss = sum((result * torch.arange(result.numel()).view(result.shape).cos()).sum() for result in results)
    return results, torch.autograd.grad(loss, [*leaves, *module.parameters()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bias": False}),
        (nn.GRU, {"num_layers": 3, "dropout": 0.4, "bidirectional": True}),
        (nn.RNN, {}),
    ],
)
def test_results_and_gradients(kind, options):
    ours, theirs = pair(kind, 5, 7, **options)
    x, state = torch.randn(4, 4, 5), list(torch.randn(1 + (kind is nn.LSTM), len(ours.all_weights), 4, 7))
    for arguments in ((x,), (x, state), (x[0], [part[:, 0] for part in state])):
        torch.testing.assert_close(observe(ours, *arguments), observe(theirs, *arguments))
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))
    assert "Numdnn" in ours(x)[0].grad_fn.name()


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 4]])
def test_packed_sequences(lengths):
    ours, theirs = pair(nn.LSTM, 5, 7, 2, bidirectional=True, batch_first=True)
    x, state = torch.randn(5, 4, 5), list(torch.randn(2, 4, 4, 7))

    def pack(x):
        return rnn.pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 5)

    torch.testing.assert_close(observe(ours, x, state, pack), observe(theirs, x, state, pack))


def test_a_loss_on_the_final_state_alone_with_frozen_weights():
    modules, x = pair(nn.LSTM, 5, 7), torch.randn(4, 3, 5, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(m.requires_grad_(False)(x)[1][1].sum(), x) for m in modules))


def test_autocast():
    (ours, theirs), x = pair(nn.LSTM, 5, 7), torch.randn(4, 3, 5)
    with torch.autocast("cpu", torch.float16):
        y, _ = ours(x, tuple(torch.zeros(2, 1, 3, 7)))
    y.sum().backward()
    assert y.dtype == torch.float16 and all(parameter.grad.dtype == torch.float32 for parameter in ours.parameters())
    torch.testing.assert_close(y.float(), theirs(x)[0], atol=2e-3, rtol=0)


def test_it_survives_pickling_and_runs_inside_a_compiled_model():
    (ours, theirs), x = pair(nn.GRU, 5, 7), torch.randn(4, 3, 5)
    model = convert(nn.Sequential(nn.Identity(), pickle.loads(pickle.dumps(ours))))
    torch.testing.assert_close(model(x), theirs(x))
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), theirs(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("bias", [True, False])
def test_a_projection(bias):
    ours, theirs = pair(nn.LSTM, 5, 7, 2, bias, bidirectional=True, proj_size=3)
    x, state = torch.randn(5, 4, 5), [torch.randn(4, 4, 3), torch.randn(4, 4, 7)]
    for arguments in ((x,), (x, state, lambda x: rnn.pack_padded_sequence(x, [2, 5, 1, 4], enforce_sorted=False))):
        torch.testing.assert_close(observe(ours, *arguments), observe(theirs, *arguments))
    assert explain(ours, x).splitlines()[1].split()[-1] == "numdnn"
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x)[0].sum(), m.weight_hr_l0, create_graph=True) for m in (ours, theirs))
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_bad_input_gets_pytorchs_error(kind):
    x, state = torch.randn(4, 3, 5), torch.zeros(2, 1, 4, 7)
    packed = rnn.pack_padded_sequence(x, [4, 2, 1])
    for arguments in [
        (x[None],),
        (x.double(),),
        (x[..., :4],),
        (x[:0],),
        (x, state),
        (x, tuple(state)),
        (packed.data, (*state,)),
    ]:
        errors = [failure(module, *arguments) for module in pair(kind, 5, 7)]
        assert errors[0] == errors[1]


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_second_derivatives_and_batched_gradients(kind, packs):
    x, outcomes = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True), []
    for module in pair(kind, 2, 3, 2, bidirectional=True, dtype=torch.float64):
        y = module(rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False))[0].data if packs else module(x)[0]
        rows = torch.autograd.grad(y, x, torch.stack([y, y * y]), retain_graph=True, is_grads_batched=True)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        outcomes.append((rows, torch.autograd.grad(dx.square().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*outcomes)


def test_export():
    (ours, theirs), x = pair(nn.GRU, 2, 3), torch.randn(3, 2, 2)
    torch.testing.assert_close(torch.export.export(ours, (x,)).module()(x), theirs(x))
