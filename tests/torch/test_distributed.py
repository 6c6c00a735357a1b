"""DistributedDataParallel: two processes on loopback, over gloo. Run as a module, this file is one of them."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

import numdnn.torch

from .networks import Network

PROCESSES, STEPS = 2, 4
SECONDS = 300  # Each process may have to compile every kernel.


def train(model, rank):
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), 0.05, momentum=0.9)
    data, losses = torch.Generator().manual_seed(rank), []
    for _ in range(STEPS):
        x, labels = torch.randn(4, 3, 12, 12, generator=data), torch.randint(5, (4,), generator=data)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(parallel(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {"losses": losses, "state": model.state_dict()}


def work(rank, folder):
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=SECONDS), PROCESSES, rank)
    torch.manual_seed(rank)  # The processes start apart, and DistributedDataParallel must bring them together.
    stock = Network().to(memory_format=torch.channels_last)
    converted = numdnn.torch.convert(copy.deepcopy(stock))
    torch.save({"stock": train(stock, rank), "converted": train(converted, rank)}, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def run_workers(module, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "NUMDNN_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", module, str(rank), folder],
            cwd=Path(__file__).parents[2],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(PROCESSES)
    ]
    try:
        for worker in workers:
            errors = worker.communicate(timeout=SECONDS)[1]
            assert worker.returncode == 0, errors
            assert "strides" not in errors  # A warning that gradients are laid out unlike their parameters.
    finally:
        for worker in workers:
            worker.kill()


def test_a_converted_model_follows_the_stock_one(tmp_path):
    run_workers("tests.torch.test_distributed", tmp_path)
    runs = [torch.load(tmp_path / f"{rank}.pt") for rank in range(PROCESSES)]
    for run in runs:
        torch.testing.assert_close(run["converted"], run["stock"])
    for name, _ in Network().named_parameters():
        assert torch.equal(*(run["converted"]["state"][name] for run in runs))


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
