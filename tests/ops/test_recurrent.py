"""The recurrent ops' definitions, their nested arguments, and their errors."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime.nesting import leaves_of

CELLS = [("lstm", 4, {}), ("gru", 3, {}), ("rnn", 1, {}), ("rnn", 1, {"nonlinearity": "relu"})]
STEP = 1e-6


@pytest.fixture
def stack(normal):
    """`x`, `weights` and `state` for two layers in both directions: 4 steps, 3 sequences, 2 features, 3 units."""

    def make(gates=4, dtype="float32"):
        shapes = [[(3 * gates, features), (3 * gates, 3), (3 * gates,), (3 * gates,)] for features in (2, 2, 6, 6)]
        weights = [tuple(normal(*shape, dtype=dtype) / 2 for shape in entry) for entry in shapes]
        h, c = normal(2, 4, 3, 3, dtype=dtype)
        return normal(4, 3, 2, dtype=dtype), weights, (h, c) if gates == 4 else h

    return make


def assert_same(actual, expected):
    for pair in zip(leaves_of(actual), leaves_of(expected), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(("op", "gates", "options"), CELLS)
def test_the_reference_agrees_with_pytorch(op, gates, options, stack, torch):
    lengths = [2, 4, 1]
    x, weights, state = arguments = stack(gates, "float64")
    with numdnn.options(backend="reference"):
        results, saved = getattr(numdnn, op)(*arguments, lengths=lengths, bidirectional=True, save=True, **options)
        gradients = getattr(numdnn, f"{op}_backward")(results, saved)  # Of half the sum of squares.

    module = getattr(torch.nn, op.upper())(2, 3, 2, bidirectional=True, dtype=torch.float64, **options)
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, leaves_of(weights)), strict=True)))
    x, *initial = (torch.tensor(array, requires_grad=True) for array in leaves_of((x, state)))
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, final = module(packed, tuple(initial) if op == "lstm" else initial[0])
    expected = [torch.nn.utils.rnn.pad_packed_sequence(y)[0], *leaves_of(final)]
    expected += torch.autograd.grad(sum(t.square().sum() / 2 for t in expected), [x, *module.parameters(), *initial])
    for ours, theirs in zip(leaves_of((results, gradients)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("op", "gates", "options"), CELLS)
def test_gradients_agree_with_central_differences(op, gates, options, stack, normal):
    arguments, function = stack(gates, "float64"), getattr(numdnn, op)
    options = options | {"lengths": [4, 0, 2], "bidirectional": True}

    def loss():
        return sum(np.square(result).sum() / 2 for result in leaves_of(function(*arguments, **options)))

    with numdnn.options(backend="cpu" if op == "gru" else "reference"):
        gradients = getattr(numdnn, f"{op}_backward")(*function(*arguments, **options, save=True))
        for array, gradient in zip(leaves_of(arguments), leaves_of(gradients), strict=True):
            direction, centre, sides = normal(*array.shape, dtype="float64"), array.copy(), []
            for side in (STEP, -STEP):
                array[...] = centre + side * direction
                sides.append(loss())
            array[...] = centre
            assert np.vdot(gradient, direction) == pytest.approx((sides[0] - sides[1]) / (2 * STEP), 1e-6, 1e-7)


def test_the_reverse_direction_starts_at_the_end_of_each_sequence():
    x = np.ones((3, 2, 1), np.float32)
    x[1:, 1] = np.nan
    weights = [tuple(np.full(shape, 0.5, np.float32) for shape in ((4, 1), (4, 1), 4, 4))] * 2
    (y, (h, _)), saved = numdnn.lstm(x, weights, lengths=[3, 1], bidirectional=True, save=True)
    np.testing.assert_allclose(h[:, 1], 0.514386, rtol=1e-5)
    gradients = numdnn.lstm_backward(np.repeat(x, 2, 2), saved)
    assert not y[1:, 1].any() and not gradients.x[1:, 1].any() and gradients.state is None
    assert all(np.isfinite(array).all() for array in leaves_of(gradients[:2]))


def test_a_captured_step_carries_its_state_in_place(stack):
    x, weights, (h, c) = stack()
    weights, state = weights[:1], (h[:1], c[:1])
    expected = numdnn.lstm(x, weights, state)
    step = numdnn.capture(lambda x: numdnn.lstm(x, weights, state, lengths=[1] * 3, out=(None, state))[0], x[:1])
    y = np.concatenate([step(x[t : t + 1]) for t in range(len(x))])
    for pair in zip(leaves_of((y, state)), leaves_of(expected), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


def test_the_gradient_survives_a_state_that_is_overwritten(stack):
    x, weights, state = stack()
    results, saved = numdnn.lstm(x, weights, state, bidirectional=True, save=True)
    expected = numdnn.lstm_backward(results, saved)
    _, saved = numdnn.lstm(x, weights, state, bidirectional=True, save=True, out=(None, state))
    assert_same((state, numdnn.lstm_backward(results, saved)), (results[1], expected))


def test_gradients_are_nested_as_the_arguments(stack):
    x, weights, h = stack(3)
    (y, _), saved = numdnn.gru(x, [weights[0][:2], (*weights[1][:3], None)], h[:2], bidirectional=True, save=True)
    gradients = numdnn.gru_backward(y, saved, ("weights", "state"))
    assert gradients.x is None and gradients.state.shape == (2, 3, 3)
    assert [[array is not None for array in entry] for entry in gradients.weights] == [[1, 1], [1, 1, 1, 0]]
    assert numdnn.gru_backward(y, saved, "x")[1:] == (None, None)


def test_the_bits_do_not_depend_on_the_threads(normal):
    x, weights, results = normal(6, 3, 8), [(normal(1024, 8), normal(1024, 256) / 16)], []
    for threads in (1, 2):
        with numdnn.options(threads=threads):
            y, saved = numdnn.lstm(x, weights, save=True)
            results.append((y, numdnn.lstm_backward(y, saved)[:2]))
    assert_same(*results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"][0]}, r"must be \(steps, batch, features\)"),
        (lambda a: {"x": a["x"][:0]}, "at least one step"),
        (lambda a: {"x": None, "lengths": [1]}, "x"),
        (lambda a: {"weights": a["weights"][0]}, "one .* per layer and direction"),
        (lambda a: {"weights": a["weights"][:3]}, "two for each layer"),
        (lambda a: {"weights": [(None, None)] * 2}, r"w_ih of weights\[0\] must be an array"),
        (lambda a: {"weights": [entry[1::-1] for entry in a["weights"]]}, r"\(4 \* hidden, hidden\)"),
        (lambda a: {"bidirectional": False}, r"w_ih of weights\[1\] has shape \(12, 2\), and must have \(12, 3\)"),
        (lambda a: {"state": a["state"][0]}, r"state must be nested as \(h, c\)"),
        (lambda a: {"state": (a["state"][0][:2], None)}, r"state\[0\] has shape"),
        (lambda a: {"lengths": [1, 5, 2]}, r"lengths\[1\]=5 must be from 0 to 4"),
        (lambda a: {"lengths": [1, 2]}, r"lengths has shape \(2,\)"),
        (lambda a: {"lengths": np.ones(3)}, "int32 or int64"),
        (lambda a: {"out": a["x"]}, r"out must be nested as \(y, \(h, c\)\)"),
        (lambda a: {"out": (None, a["state"][::-1])}, "overlaps"),
    ],
)
def test_errors(change, message, stack):
    arguments = dict(zip(("x", "weights", "state"), stack(), strict=True), bidirectional=True)
    with pytest.raises(numdnn.Error, match=message):
        numdnn.lstm(**arguments | change(arguments))


def test_errors_of_the_other_functions(stack):
    (y, _), saved = numdnn.lstm(*stack(), bidirectional=True, save=True)
    for call, message in [
        (lambda: numdnn.rnn(*stack(1), nonlinearity="gelu"), "nonlinearity='gelu'"),
        (lambda: numdnn.gru_backward(y, saved), "must come from gru"),
        (lambda: numdnn.lstm_backward(None, saved), "at least one array"),
        (lambda: numdnn.lstm_backward(y[1:], saved), "dy has shape"),
        (lambda: numdnn.lstm_backward(y, saved, "weight"), "may name only x, weights, state"),
    ]:
        with pytest.raises(numdnn.Error, match=message):
            call()
