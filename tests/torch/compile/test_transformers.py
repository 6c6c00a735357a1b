"""What transformers are made of: lookups, losses, idioms written by hand, and heads that stay where they lie."""

import math
import re
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

import numdnn.torch

from .checks import assert_as_eager, compiled, leaves, random

pytestmark = pytest.mark.usefixtures("reference")


def problems(model, *inputs):
    """How often each kind of problem runs, in both directions."""
    counts = Counter()
    for row in numdnn.torch.explain(model, *leaves(inputs)).split("\n\n")[-1].splitlines()[1:]:
        counts[re.match(r"\w+", row)[0]] += int(row.split()[-1])
    return counts


def test_lookups():
    def lookups(x, rows, places):
        return [
            F.embedding(rows, x[0], padding_idx=1), x.index_select(1, rows[0]), x[:, rows - 2], x[rows & 1, rows],
            x.gather(2, places), x.index_add(1, rows[1], x[:, :2], alpha=2), rows[rows & 1], (rows > 0).cumsum(-1),
            x.roll((1, -2), (1, 2)) * torch.arange(1, 11, 2),
        ]  # fmt: skip

    assert_as_eager(lookups, random(2, 4, 5), torch.tensor([[1, 3], [3, 0]]), torch.randint(5, (2, 3, 7)))


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(numdnn.ArgumentError, match="indices"):
        compiled(lambda x, index: x.gather(1, index))(random(2, 3), torch.tensor([[3], [0]]))


def test_losses():
    def losses(x, target, weight):
        return [
            F.cross_entropy(x, target), F.cross_entropy(x[:, 1:], target, ignore_index=-100, reduction="none"),
            F.cross_entropy(x, target, weight.detach().abs()), F.nll_loss(x, target, reduction="sum"),
        ]  # fmt: skip

    inputs = random(5, 7) * 30, torch.tensor([0, 5, -100, 2, 2]), random(7)
    assert problems(assert_as_eager(losses, *inputs), *inputs)["cross_entropy"] == 2


def test_cross_entropy_reads_narrow_logits_once_each_way():
    x, target = random(50, 8, dtype=torch.bfloat16) / 4, torch.randint(50, (50,))
    ours = assert_as_eager(lambda x, target: F.cross_entropy((x @ x.T).float(), target), x, target, tolerance=0.01)
    assert not {"softmax", "transform"} & problems(ours, x, target).keys()


def test_idioms_are_recognised():
    def idioms(x, weight):
        cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
        return [
            0.5 * x * (1.0 + torch.tanh(cubic)), x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
            weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype),
            x / ((x * x).mean(dim=2, keepdim=True) + 0.1).sqrt(), F.rms_norm(x, (6,), weight),
        ]  # fmt: skip

    inputs, seen = (random(2, 3, 6), random(6)), []
    counts = problems(assert_as_eager(idioms, *inputs), *inputs)
    assert counts["layer_norm"] == counts["layer_norm_backward"] == 3
    torch.compile(idioms, backend=lambda module, _: seen.append(module) or module)(*inputs)
    numdnn.torch._compile.idioms.recognise(seen[0])
    assert not re.search(r"torch\.(tanh|erf)", seen[0].code)


def test_what_only_looks_like_an_idiom_is_left_as_it_is():
    def lookalikes(x, other):
        y = x.detach() * 1
        mean = y.pow(2).mean(-1, keepdim=True)
        y.add_(1)
        return [
            y * torch.rsqrt(mean + 0.1), x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1),
            other * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1), 0.5 * x * (1 + torch.erf(x * 0.7071)),
        ]  # fmt: skip

    inputs = random(4, 4), random(4, 4)
    assert "layer_norm" not in problems(assert_as_eager(lookalikes, *inputs), *inputs)


def test_heads_are_read_and_written_in_place():
    def mixed(x, *weights):
        q, k, v = ((x @ weight).unflatten(2, (3, 4)).transpose(1, 2) for weight in weights)
        return ((q @ k.mT).sin() @ v).transpose(1, 2).flatten(2)

    inputs = [random(2, 6, 12), *(random(12, 12) / 4 for _ in range(3))]
    assert problems(assert_as_eager(mixed, *inputs), *inputs) == {"matmul": 15, "map": 2}


def test_a_block_is_only_its_products_in_inference():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)).double()
    ours, x = compiled(lambda x: x + layers(x)), random(2, 3, 8)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), x + layers(x))
        assert problems(ours, x) == {"matmul": 2}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_norm_between_casts_reads_and_writes_halves(backend):
    def projections(x, weight, *others):
        y = F.layer_norm(x, (16,), weight)
        return [y.bfloat16() @ other for other in others]

    x, weight, *others = (random(*shape).float() for shape in ((5, 16), (16,), (16, 3), (16, 3)))
    for count in (1, 2):
        inputs = x, weight, *(other.bfloat16() for other in others[:count])
        with numdnn.options(backend=backend):
            counts = problems(assert_as_eager(projections, *inputs, tolerance=0.05), *inputs)
        assert "transform" not in counts and counts["map"] <= count - 1  # That adds the two gradients.


def test_the_gradients_of_packed_heads_are_made_in_their_places():
    def mixed(x, weight):
        packed = (x @ weight).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return ((packed[0] @ packed[1].mT).sin() @ packed[-1]).transpose(1, 2).flatten(2)

    inputs = random(2, 6, 8), random(8, 24) / 4
    assert problems(assert_as_eager(mixed, *inputs), *inputs) == {"matmul": 9, "map": 2}
    assert_as_eager(lambda x: [x[0] * x[2], x[1].sin() * x[1] * x[:, 0]], random(4, 4))


def test_an_idiom_under_a_function_transform_is_left_as_it_is():
    def scaled(x, shared):
        return torch.vmap(lambda row: row * F.rms_norm(shared, (3,)))(x)

    assert_as_eager(scaled, random(2, 3), random(3))


def test_the_gradients_of_merged_patches_are_only_copied():
    def merged(x):
        return torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1).sin()

    x = random(2, 4, 6, 3)
    assert problems(assert_as_eager(merged, x), x) == {"transform": 8, "map": 2}
    assert_as_eager(
        lambda x: [x[::3].sin(), x[2::3].cos(), x[1::3, ::2], x[:, 2::5], x[:, 1::5], x[3::2]], random(7, 3)
    )
