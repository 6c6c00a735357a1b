"""Whole-network inference with folded norms, on `constant` weights and one `capture`.

On the CPU: float32 at batch 1 against ONNX Runtime, and PyTorch; each is given the same NCHW image.
On a GPU: bfloat16 NHWC at batch 1 and 128 against PyTorch, with both sides in CUDA graphs.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import tracing
from benchmarks.checking import check, reference_settings, widened
from benchmarks.comparison import limits_of
from benchmarks.harness import Job, positive
from benchmarks.record import Row
from benchmarks.tables import kernel_table, network_table, print_table
from numdnn._bench import networks, runner, torch_runner
from numdnn._bench.alternation import alternate
from numdnn._bench.limits import NETWORK_TOLERANCES
from numdnn._bench.torch_timing import allow_tf32, graph_seconds

_GPU_COPIES = 4  # Images in one graph. The weights stay in the caches that they fit, as they do in service.
_CPU_TURN, _CPU_PAUSE = 0.4, 0.2

table = network_table


@functools.cache
def _parameters(name: str) -> networks.Parameters:
    return networks.random_parameters(networks.NETWORKS[name]())


class Workload:
    """One network at one batch size, captured but not yet compiled."""

    def __init__(self, name: str, batch: int, dtype: str, device: str, side: int = networks.SIDE) -> None:
        self.name, self.dtype, self.device = name, dtype, device
        self.network = networks.NETWORKS[name](side)
        self.weights = torch_runner.tensors(_parameters(name), device, dtype)
        self.images = torch_runner.tensor(networks.random_images(batch, side), device, dtype)
        if device == "cpu":
            self.images = self.images.contiguous()
        self.replay = runner.capture(self.network, runner.constants(self.weights), self.images, device == "cpu")

    def pytorch(self, images: torch.Tensor) -> torch.Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        return networks.forward(self.network, torch_runner.apply, self.weights, images)

    def expected(self) -> torch.Tensor:
        wide = {name: tuple(map(widened, arrays)) for name, arrays in self.weights.items()}
        with reference_settings():
            return networks.forward(self.network, torch_runner.apply, wide, widened(self.images))

    def runners(self, threads: int) -> dict[str, Callable[[], Any]]:
        """Ours, then the peer, then any others."""
        runners: dict[str, Callable[[], Any]] = {"numdnn": functools.partial(self.replay, self.images)}
        if self.device == "cpu" and self.dtype == "float32":
            from benchmarks import onnx_runner

            images = self.images.numpy()
            runners["ONNX Runtime"] = onnx_runner.session(self.network, _parameters(self.name), images, threads)
        return runners | {"PyTorch": functools.partial(self.pytorch, self.images)}

    def gpu_seconds(self, function: Callable[[torch.Tensor], object]) -> float:
        return graph_seconds([functools.partial(function, self.images.clone()) for _ in range(_GPU_COPIES)])


@torch.no_grad()
def measure(workload: Workload, arguments: argparse.Namespace) -> Row:
    limits = limits_of(workload.device, workload.dtype)
    allow_tf32(False)
    runners, expected = workload.runners(arguments.threads), workload.expected()
    tolerance = NETWORK_TOLERANCES[workload.dtype]
    errors = {name: check([torch.as_tensor(run())], [expected], tolerance) for name, run in runners.items()}
    if workload.device == "cpu":
        times = alternate(runners, arguments.rounds, _CPU_TURN, _CPU_PAUSE)
    else:
        times = {"numdnn": workload.gpu_seconds(workload.replay), "PyTorch": workload.gpu_seconds(workload.pytorch)}
    ours, peer_name = times.pop("numdnn"), next(iter(times))
    peer, limit = times.pop(peer_name), sum(map(limits.seconds, workload.replay._problems))
    row = {"ours": ours, "peer_name": peer_name, "peer": peer, "ratio": peer / ours, "others": times}
    return row | {"share": limit / ours, "error": errors["numdnn"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--network", nargs="+", default=list(networks.NETWORKS), choices=networks.NETWORKS)
    add("--batch", nargs="+", type=positive)
    add("--dtype", choices=("float32", "bfloat16", "float16"))
    add("--side", type=positive, default=networks.SIDE, help="of the images (default: 224)")
    add("--rounds", type=positive, default=5, help="turns that each runner takes on the CPU (default: 5)")
    add("--profile", action="store_true", help="on a GPU, print the time in each of our kernels")


def select(arguments: argparse.Namespace) -> list[Job]:
    device, side = arguments.device, arguments.side
    dtype = arguments.dtype or ("float32" if device == "cpu" else "bfloat16")

    def job(name: str, batch: int) -> Job:
        make = functools.partial(Workload, name, batch, dtype, device, side)
        row = {"name": f"{name}, batch {batch}, {dtype}", "side": side}
        return Job(row, lambda row: row.update(measure(make(), arguments)), make)

    batches = arguments.batch or ([1] if device == "cpu" else [1, 128])
    return list(itertools.starmap(job, itertools.product(arguments.network, batches)))


def finish(jobs: list[Job], arguments: argparse.Namespace) -> None:
    for row, _, make in jobs if arguments.profile and arguments.device != "cpu" else ():
        workload = make()
        (run := functools.partial(workload.replay, workload.images))()
        print_table(kernel_table(row["name"], tracing.kernel_summary(run, arguments.device)))
