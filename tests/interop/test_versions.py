"""A saved array that changes is noticed, and a library notices what numdnn writes."""

import numpy as np
import pytest

import numdnn

from .kits import load

pytestmark = pytest.mark.usefixtures("reference")

# Each takes a maker of arrays, and gives the arguments of an op whose gradient reads an argument or the result.
OPS = {
    "linear": lambda a: (a(2, 3), a(4, 3)),
    "conv": lambda a: (a(1, 2, 4), a(2, 2, 3)),
    "conv_transpose": lambda a: (a(1, 2, 4), a(2, 2, 3)),
    "batch_norm": lambda a: (a(2, 3), a(3), a(3), a(3)),
    "group_norm": lambda a: (a(2, 4, 3), 2, a(4)),
    "layer_norm": lambda a: (a(2, 3), 3, a(3)),
    "rms_norm": lambda a: (a(2, 3), 3, a(3)),
    "multiply": lambda a: (a(3), a(3)),
    "activation": lambda a: (a(3), "gelu"),
    "softmax": lambda a: (a(3),),
    "log_softmax": lambda a: (a(3),),
    "rnn": lambda a: (a(2, 1, 3), [(a(2, 3), a(2, 2), a(2), a(2))]),
}


def leaves(nest):
    if isinstance(nest, tuple | list):
        return [leaf for item in nest for leaf in leaves(item)]
    return [nest] if hasattr(nest, "shape") else []


@pytest.fixture(params=["torch", "paddle"])
def make(request):
    library, random = load(request.param), np.random.default_rng(0)
    convert = library.tensor if request.param == "torch" else library.to_tensor
    return lambda *shape: convert(random.uniform(0.5, 2, shape).astype("float32"))


def version(x):
    return x.inplace_version if hasattr(x, "inplace_version") else x._version


@pytest.mark.parametrize("name", OPS)
def test_a_change_is_an_error_or_changes_no_gradient(name, make):
    forward, backward, errors = getattr(numdnn, name), getattr(numdnn, f"{name}_backward"), 0
    for number in range(len(leaves(OPS[name](make))) + 1):
        arguments = OPS[name](make)
        result, saved = forward(*arguments, save=True)
        y = leaves(result)[0]
        dy = make(*y.shape)
        expected = [x.tolist() for x in leaves(backward(dy, saved))]
        [*leaves(arguments), y][number].exp_()
        try:
            assert [x.tolist() for x in leaves(backward(dy, saved))] == expected
        except numdnn.ArgumentError as error:
            assert "modified in place" in str(error)
            errors += 1
    assert errors


WRITES = {
    "out": lambda x, a: numdnn.activation(a(2, 3), "relu", out=x),
    "accumulate": lambda x, a: numdnn.transform(a(2, 3), out=x, accumulate=True),
    "from NumPy": lambda x, a: numdnn.copy(np.ones((2, 3), "float32"), x),
    "a view": lambda x, a: numdnn.copy(a(3), x[0]),
    "an Array": lambda x, a: numdnn.copy(a(3), numdnn.asarray(x)[1]),
    "statistics": lambda x, a: numdnn.batch_norm(a(4, 3), x[0], a(3), training=True),
    "a replay's out": lambda x, a: numdnn.capture(numdnn.softmax, x)(a(2, 3), out=x),
    "a replay's input": lambda x, a: numdnn.capture(lambda x: numdnn.activation(x, "tanh", out=x), x)(x),
    "closed over": lambda x, a: numdnn.capture(lambda y: numdnn.softmax(y, out=x), x)(a(2, 3)),
}


@pytest.mark.parametrize("write", WRITES)
def test_numdnns_own_writes_count(write, make):
    x = make(2, 3)
    before, pairs = version(x), [numdnn.linear(given, make(4, 3), save=True) for given in (x, numdnn.asarray(x))]
    WRITES[write](x, make)
    assert version(x) > before
    for y, saved in pairs:
        with pytest.raises(numdnn.ArgumentError, match=r"linear_backward: a saved array of shape \(2, 3\)"):
            numdnn.linear_backward(y, saved)


def test_moving_statistics_spoils_no_earlier_step(make):
    x, mean, variance = make(4, 3), make(3), make(3)
    first, second = (numdnn.batch_norm(x, mean, variance, training=True, save=True)[1] for _ in range(2))
    assert numdnn.batch_norm_backward(x, first).x.tolist() == numdnn.batch_norm_backward(x, second).x.tolist()


def test_new_data_under_a_tensor(torch):
    x = torch.ones(2, 3)
    y, saved = numdnn.linear(x, torch.ones(4, 3), save=True)
    x.data = 5 * x
    with pytest.raises(numdnn.ArgumentError, match="modified in place"):
        numdnn.linear_backward(y, saved)


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x[:], numdnn.asarray])
def test_an_inference_tensor_has_no_version_so_it_is_copied(given, torch):
    with torch.inference_mode():
        x = torch.ones(2, 3)
        _, saved = numdnn.linear(given(x), torch.ones(4, 3), save=True)
        x.mul_(5)
        assert (numdnn.linear_backward(torch.ones(2, 4), saved).weight == 2).all()


def test_a_capture_notices_a_write_to_what_it_saved():
    def step(x, rows):
        y, saved = numdnn.activation(x[:2], "gelu", save=True)
        numdnn.copy(y, x[rows])
        return numdnn.activation_backward(y, saved).x

    x = np.ones((4, 3), np.float32)
    assert numdnn.capture(lambda x: step(x, slice(2, 4)), x)(x).shape == (2, 3)
    with pytest.raises(numdnn.ArgumentError, match="modified in place"):
        numdnn.capture(lambda x: step(x, slice(1, 3)), x)
