"""A graph ten times as long, or a batch ten times as large, costs at most twelve times as much."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from numdnn.torch._compile import planning, region

from ...growth import planning_cost, work_of
from .checks import compiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 1)

    def forward(self, x):
        return x + F.layer_norm(self.conv(x), x.shape[-1:]).relu()


def test_a_training_step_grows_with_the_graph_and_the_batch_and_no_faster(reference, monkeypatch):
    """PyTorch's tracing is left out."""
    plan, make_plan, costs = region.Region._plan, planning.make_plan, []

    def measured_plan(*arguments):
        with planning_cost() as cost:
            program = plan(*arguments)
        costs[-1][:2] = cost
        return program

    def measured_launches(tasks, *others):
        made = make_plan(tasks, *others)
        costs[-1][2:5] += made.workspace, *work_of(tasks)
        return made

    def measured_save(saved):
        costs[-1][5] += saved.nbytes
        return saved

    monkeypatch.setattr(region.Region, "_plan", measured_plan)
    monkeypatch.setattr(planning, "make_plan", measured_launches)
    for blocks, batch in [(1, 2), (2, 2), (20, 2), (2, 20)]:
        torch.compiler.reset()
        costs.append(np.zeros(6))
        model, x = compiled(nn.Sequential(*(Block() for _ in range(blocks)))), torch.ones(batch, 8, 32)
        with torch.autograd.graph.saved_tensors_hooks(measured_save, lambda saved: saved):
            model(x)
    _, small, long, wide = costs
    assert small.all() and all(long <= 12 * small) and all(wide <= 12 * small), (long / small, wide / small)
