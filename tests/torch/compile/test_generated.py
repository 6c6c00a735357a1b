"""Random programs of PyTorch's ops give eager's results, gradients and updates, wherever their regions are cut."""

import random

import pytest
import torch
from torch.nn import functional as F

from .checks import compiled, last

# Each keeps the shape of `x`. `y` is an earlier value, `w` a weight, and `v` a vector.
STEPS = [
    lambda x, y, w, v: F.conv2d(x, w, v, padding=1) / 4,
    lambda x, y, w, v: F.conv2d(x, w[:, :, :1, :1]) + y,
    lambda x, y, w, v: F.conv2d(torch.cat([x, y], 1), w[:, :2], padding=1, groups=4) / 2,
    lambda x, y, w, v: F.batch_norm(x, None, None, v, v * 2, training=True, eps=0.1).relu_(),
    lambda x, y, w, v: F.silu(F.batch_norm(x, v.detach(), v.detach().exp(), v) + y),
    lambda x, y, w, v: F.gelu(F.group_norm(x.contiguous(), 2, v, v, eps=0.1)),
    lambda x, y, w, v: F.linear(x, w[:, :, 0, 0], v).tanh(),
    lambda x, y, w, v: F.max_pool2d(x, 3, 1, 1),
    lambda x, y, w, v: x * y.mean((2, 3), keepdim=True).sigmoid(),
    lambda x, y, w, v: x + y,
    lambda x, y, w, v: x + v[:, None, None],
    lambda x, y, w, v: torch.where(x > 0.1, x, y.sin()),
    lambda x, y, w, v: x.softmax(1),
    lambda x, y, w, v: x.clone(),
    lambda x, y, w, v: x.detach(),
    lambda x, y, w, v: x.transpose(1, 3),
    lambda x, y, w, v: x.transpose(2, 3).contiguous(),
    lambda x, y, w, v: x[:1].expand_as(x),
    lambda x, y, w, v: x.flip(1),
    lambda x, y, w, v: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y, w, v: torch.cat([y, x, y], 1)[:, 2:6],
    lambda x, y, w, v: torch.stack(x.unbind(2), 1),
    lambda x, y, w, v: F.pad(x[..., :3], (1, 0)),
    lambda x, y, w, v: x.detach().flatten(2)[..., :7].unfold(2, 4, 1),
    lambda x, y, w, v: [z := x * 2, z[:, ::2].add_(y[:, :2])][0],
    lambda x, y, w, v: x.cumsum(2) / 2,  # From here on, PyTorch runs a part.
    lambda x, y, w, v: x - y.amax(1, keepdim=True).detach(),
    lambda x, y, w, v: torch.view_as_real(torch.view_as_complex(torch.stack([x, y], -1).contiguous()))[..., 0],
]


def program(seed):
    """One that reads a state, and updates it in place at some point."""
    draw, count = (generator := random.Random(seed)).randrange, generator.randrange(4, 12)
    turns = [(generator.choice(STEPS), draw(n) if draw(4) == 0 else -1, draw(n)) for n in range(3, 3 + count)]
    updating, source, kept = draw(count), draw(3), [draw(count + 3) for _ in range(2)]

    def function(a, b, state, w, v):
        values = [a, b, state.clone()]
        for turn, (step, x, y) in enumerate(turns):
            values.append(step(values[x], values[y], w, v))
            if turn == updating:
                state[1:].copy_(values[-1 - source][:1].detach())
        return values[-1], values[kept[0]], values[kept[1]] + state

    return function


def outcome(function, seed):
    torch.manual_seed(seed)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in [*[(2, 4, 4, 4)] * 3, (4, 4, 3, 3), (4,)]]
    inputs[seed % 4] = last(inputs[seed % 4])
    sources = [x.requires_grad_() for x in inputs[:2] + inputs[3:] if seed % 5]
    results = function(*inputs)
    loss = sum((y * torch.randn(y.shape)).sum() for y in results)
    if not loss.requires_grad:
        return results, inputs
    gradients = [torch.autograd.grad(loss, sources, retain_graph=True, materialize_grads=True) for _ in range(2)]
    return results, inputs, gradients


@pytest.mark.parametrize("batch", range(2))
def test_a_random_program_is_as_in_pytorch(batch, reference, pytestconfig):
    first = (pytestconfig.getoption("seed") * 2 + batch) * 10**6
    for seed in range(first, first + (pytestconfig.getoption("cases") or 400) // 100):
        torch.compiler.reset()
        got, expected = outcome(compiled(program(seed)), seed), outcome(program(seed), seed)
        torch.testing.assert_close(got, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
