"""The CTC loss, which reaches the backend as numdnn's own op since PyTorch cannot trace its own."""

import pytest
import torch
from torch.nn import functional as F

import numdnn
import numdnn.torch.functional as N

from .checks import assert_as_eager, compiled, outcome, random

LENGTHS = torch.tensor([9, 7, 2]), torch.tensor([3, 1, 2])
JOINED, PADDED = torch.tensor([1, 1, 3, 4, 2, 3]), torch.tensor([[1, 1, 3], [4, -100, 99], [2, 3, -1]])


@pytest.mark.parametrize("targets", [JOINED, PADDED], ids=["joined", "padded"])
def test_the_loss_stays_in_the_region(targets):
    def losses(library):
        return lambda x, *given: [library.ctc_loss(x.log_softmax(2), *given, reduction=r) for r in ("mean", "none")]

    inputs = random(9, 3, 5), targets, *LENGTHS
    ours = assert_as_eager(losses(N), *inputs)
    torch.testing.assert_close(outcome(ours, *inputs), outcome(losses(F), *inputs))


def test_a_converted_layer_breaks_no_graph():
    inputs = random(9, 3, 5).log_softmax(2), JOINED, *LENGTHS
    ours = assert_as_eager(numdnn.torch.convert(torch.nn.CTCLoss()), *inputs)
    torch.testing.assert_close(outcome(ours, *inputs), outcome(torch.nn.CTCLoss(), *inputs))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("way", ["functional", "converted", "compiled"])
def test_a_label_that_is_no_class_is_never_left_to_pytorch(way, dtype):
    ways = {
        "functional": N.ctc_loss,
        "converted": numdnn.torch.convert(torch.nn.CTCLoss()),
        "compiled": compiled(lambda *inputs: N.ctc_loss(*inputs)),
    }
    with pytest.raises(numdnn.ArgumentError, match=r"targets\[3\]=5 must be from 0 to 4"):
        ways[way](random(9, 3, 5), JOINED.to(dtype) + 1, *LENGTHS)


def test_padded_targets_that_were_flattened_are_refused():
    with pytest.raises(numdnn.ArgumentError, match="add up to 6, and targets has 9"):
        compiled(lambda *inputs: N.ctc_loss(*inputs))(random(9, 3, 5), PADDED.clamp(1, 4).flatten(), *LENGTHS)
