"""DistributedDataParallel and FSDP2: two processes on loopback, over gloo. Run as a module, this is one of them."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from numdnn.torch._compile.report import observed

from ..networks import Residual
from ..test_distributed import PROCESSES, SECONDS, run_workers

OPTIONS = {"backend": "reference"}


def train(model, rank):
    optimizer, data, losses = torch.optim.SGD(model.parameters(), 0.01), torch.Generator().manual_seed(rank), []
    for _ in range(3):
        x = torch.randn(2, 3, 4, 4, generator=data, dtype=torch.float64)
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.state_dict().values()]


def replicated(model, compiles):
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(model, backend="numdnn", options=OPTIONS) if compiles else model


def sharded(model, compiles):
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for block in model:
        if compiles:
            block.compile(backend="numdnn", options=OPTIONS, fullgraph=True)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def work(rank, folder):
    distributed.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=SECONDS), PROCESSES, rank)
    torch.manual_seed(0)
    stock = nn.Sequential(Residual(3, 128), *(Residual(128, 128) for _ in range(2))).double()
    for parallel in (replicated, sharded):
        expected, model = train(parallel(copy.deepcopy(stock), False), rank), parallel(copy.deepcopy(stock), True)
        torch.testing.assert_close(train(model, rank), expected)
        programs = observed(lambda model=model: model(torch.ones(2, 3, 4, 4, dtype=torch.float64)))
        assert len(programs) >= 3, "gradients cannot overlap with their exchange"
        assert not [part.left for program in programs for part in program.summaries if part.left]
    distributed.destroy_process_group()


def test_a_compiled_model_follows_the_eager_one(tmp_path):
    run_workers("tests.torch.compile.test_distributed", tmp_path)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
