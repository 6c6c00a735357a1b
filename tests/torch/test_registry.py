"""The ops that `torch.nn.functional` lacks come from the registry, with numdnn's signatures."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import numdnn
from numdnn._ops import registry
from numdnn.torch import functional as N

from .test_functional import random

pytestmark = pytest.mark.usefixtures("reference")

CALLS = {
    "multiply": (lambda a, b: N.multiply(a, b[0]), lambda a, b: a * b[0]),
    "sum": (lambda a, b: N.sum(a + b, 1), lambda a, b: (a + b).sum(1)),
    "concat": (lambda a, b: N.concat([a, b.detach(), b], 1), lambda a, b: torch.cat([a, b.detach(), b], 1)),
    "elementwise": (
        lambda a, b: N.elementwise(lambda a, b, n: np.where(n, a * np.tanh(b), 2.0), a, b[0], a > 0),
        lambda a, b: torch.where(a > 0, a * b[0].tanh(), 2.0),
    ),
    "function": (
        lambda a, b: N.conv(a, b[..., :1], activation=lambda x: 0.5 * x * x),
        lambda a, b: 0.5 * F.conv1d(a, b[..., :1]) ** 2,
    ),
    "matmul": (lambda a, b: N.matmul(a.mT, b[:1]), lambda a, b: a.mT @ b[:1]),
    "take": (lambda a, b: N.take(a * b, torch.tensor([2, -1]), 1), lambda a, b: (a * b)[:, [2, -1]]),
    "conv": (lambda a, b: N.conv(a, b[..., :1], activation="silu"), lambda a, b: F.silu(F.conv1d(a, b[..., :1]))),
}


def test_every_op_is_there():
    assert all(callable(getattr(N, name)) for name in registry.entries())
    assert not hasattr(N, "absent")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("compiles", [False, True])
def test_results_and_gradients(name, compiles):
    ours, theirs = CALLS[name]
    if compiles:
        ours = torch.compile(
            ours, fullgraph=name not in ("concat", "elementwise", "function"), dynamic=True, backend="aot_eager"
        )
    for size in (4, 5):
        tensors = random(2, 3, size), random(2, 3, size)
        results = ours(*tensors), theirs(*tensors)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in results))


def test_errors():
    with pytest.raises(numdnn.ArgumentTypeError, match="b is a list"):
        N.add(torch.ones(1), [1.0])
    with pytest.raises(numdnn.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(N.multiply(x := random(2), x).sum(), x, create_graph=True)
