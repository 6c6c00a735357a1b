"""Compiling with the backend, and comparing with eager PyTorch."""

import copy
import re

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import numdnn.torch

HEAVY = re.compile(r"conv|norm|pool|\.mm|addmm|bmm|embedding|upsample|softmax")


def compiled(model, **keywords):
    return torch.compile(model, backend="numdnn", **{"fullgraph": True} | keywords)


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def last(x):
    """With its channels last in memory."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def left(model, *inputs):
    """The ops that `explain` lists as left to PyTorch, and why, apart from the drawing of seeds."""
    tables = numdnn.torch.explain(model, *inputs).split("\n\n")
    rows = [row.split(maxsplit=3) for table in tables if table.startswith("left") for row in table.splitlines()[1:]]
    return {op: why for op, _, _, why in rows if "seeds" not in why}


def summary(model, *inputs):
    rows = numdnn.torch.explain(model, *inputs).split("\n\n")[0].splitlines()
    return dict(re.split(r"  +", row) for row in rows)


def leaves(inputs):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), inputs)


def outcome(model, *inputs):
    """What a forward and a backward pass give and change."""
    inputs, is_module = leaves(inputs), isinstance(model, torch.nn.Module)
    results = tree_leaves(model(*inputs))
    sources = [x for x in (*inputs, *(model.parameters() if is_module else ())) if getattr(x, "requires_grad", False)]
    loss = sum((y * torch.arange(y.numel()).cos().view(y.shape).to(y)).sum() for y in results if y.requires_grad)
    return {
        "results": [y.detach() for y in results],
        "gradients": torch.autograd.grad(loss, sources, allow_unused=True) if torch.is_tensor(loss) else (),
        "buffers": [buffer.clone() for buffer in model.buffers()] if is_module else [],
    }


def layouts(tensors):
    return [[step for size, step in zip(y.shape, y.stride(), strict=True) if size > 1] for y in tensors]


def assert_as_eager(model, *inputs, stays=(), tolerance=None, **keywords):
    """Values, strides and buffers are eager PyTorch's, and only the ops in `stays` are left to it."""
    ours = compiled(copy.deepcopy(model), **keywords)
    got, expected = outcome(ours, *inputs), outcome(model, *inputs)
    torch.testing.assert_close(got, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
    assert layouts(got["results"]) == layouts(expected["results"])
    reasons = left(ours, *leaves(inputs))
    assert {op.rpartition(".")[2] for op in reasons} == set(stays), reasons
    return ours
