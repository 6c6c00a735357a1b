"""Whole networks, forward and backward: a stock PyTorch model against `numdnn.torch.convert` of it.

A step is the forward pass, a cross-entropy loss and every parameter's gradient, with no optimizer.
bfloat16 is autocast over float32 parameters. float32 on a GPU allows TF32 in convolutions on both
sides, which is PyTorch's default.
"""

from __future__ import annotations

import argparse
import copy
import functools
import re
import statistics
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import models, tracing
from benchmarks.checking import check, reference_settings, relative_error
from benchmarks.harness import Job, positive
from benchmarks.record import Row
from benchmarks.tables import kernel_table, network_table, print_table
from numdnn._bench import networks
from numdnn._bench.alternation import alternate
from numdnn._bench.torch_timing import graph_seconds, torch_dtype

_WARM_STEPS, _EAGER_STEPS = 2, 5
_CPU_TURN, _CPU_PAUSE = 0.5, 0.2
# Against float32, our logits and our gradients may err by this much, or by this multiple of the stock model's error.
_FLOAT32_TOLERANCES, _REDUCED_TOLERANCES, _STOCK_MULTIPLE = (1e-3, 2e-2), (2e-2, 1e-1), 2

table = network_table


class Workload(NamedTuple):
    network: str
    batch: int
    dtype: str = "float32"
    layout: str = "nhwc"
    mode: str = "eager"  # Or "graphs".

    def __str__(self) -> str:
        return f"{self.network}, batch {self.batch}, {self.dtype}, {self.layout}, {self.mode}"

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.layout == "nhwc" else torch.contiguous_format


GPU_WORKLOADS = [
    Workload("mobilenet_v1", 40, "bfloat16", mode="graphs"),
    Workload("mobilenet_v1", 1, "bfloat16", mode="graphs"),
    Workload("mobilenet_v1", 40, "float32", "nchw", "graphs"),
    Workload("mobilenet_v1", 40, "bfloat16"),
    Workload("resnet50", 128, "bfloat16", mode="graphs"),
]
CPU_WORKLOADS = [Workload("mobilenet_v1", 1), Workload("mobilenet_v1", 40), Workload("resnet50", 8)]


@dataclass(frozen=True)
class Step:
    """Calling it returns the logits, and then the gradients."""

    model: nn.Module
    parameters: list[nn.Parameter]
    images: torch.Tensor
    labels: torch.Tensor
    autocast: bool

    def __call__(self) -> tuple[torch.Tensor, ...]:
        with torch.autocast(self.images.device.type, torch.bfloat16, self.autocast, cache_enabled=False):
            logits = self.model(self.images)
            loss = nn.functional.cross_entropy(logits, self.labels)
        return logits.detach(), *torch.autograd.grad(loss, self.parameters)

    def of(self, model: nn.Module) -> Step:
        return replace(self, model=model, parameters=list(model.parameters()))

    def outcome(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and all the gradients as one vector, in the order of their parameters' names."""
        logits, *gradients = self()
        named = dict(zip((name for name, _ in self.model.named_parameters()), gradients, strict=True))
        return logits.float(), torch.cat([named[name].flatten() for name in sorted(named)]).float()


def stock_step(workload: Workload, device: str, side: int, autocast: bool = True) -> Step:
    autocast = autocast and workload.dtype != "float32"
    dtype = torch_dtype(workload.dtype)
    model = models.make(workload.network)
    model = model.to(device, torch.float32 if autocast else dtype, memory_format=workload.memory_format)
    images = torch.randn(workload.batch, 3, side, side).to(device, dtype, memory_format=workload.memory_format)
    labels = torch.randint(networks.CLASSES, (workload.batch,), device=device)
    return Step(model, list(model.parameters()), images, labels, autocast)


def converted(stock: Step) -> Step:
    import numdnn.torch

    return stock.of(numdnn.torch.convert(copy.deepcopy(stock.model)))


def verify(ours: Step, stock: Step) -> Row:
    wide = replace(stock.of(copy.deepcopy(stock.model).float()), images=stock.images.float(), autocast=False)
    with reference_settings():
        expected = wide.outcome()
    exact = stock.images.dtype == torch.float32 and stock.images.is_cpu  # A GPU's float32 allows TF32.
    tolerances = _FLOAT32_TOLERANCES if exact else _REDUCED_TOLERANCES
    found = zip(("logits", "gradients"), tolerances, ours.outcome(), stock.outcome(), expected, strict=True)
    errors, peer_errors = {}, {}
    for name, tolerance, result, peer_result, wanted in found:
        peer_errors[name] = relative_error(peer_result, wanted)
        errors[name] = check([result], [wanted], max(tolerance, _STOCK_MULTIPLE * peer_errors[name]))
    return {"errors": errors, "peer_errors": peer_errors}


def gpu_seconds(step: Step, mode: str) -> float:
    for _ in range(_WARM_STEPS):
        step()
    if mode == "graphs":
        return graph_seconds([step] * 2)
    samples = []
    for _ in range(_EAGER_STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_EAGER_STEPS):
            step()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / _EAGER_STEPS)
    return statistics.median(samples)


def measure(workload: Workload, arguments: argparse.Namespace, row: Row) -> None:
    device = arguments.device
    stock = stock_step(workload, device, arguments.side, not arguments.no_autocast)
    steps = {"ours": converted(stock), "peer": stock}
    row |= verify(steps["ours"], stock)
    peaks = [tracing.peak_bytes(step, device) for step in steps.values()]
    row["peak_bytes"], row["peer_peak_bytes"] = peaks
    if arguments.compile:
        torch.compiler.reset()
        steps["torch.compile"] = stock.of(torch.compile(copy.deepcopy(stock.model), dynamic=False))
    if device == "cpu":
        times = alternate(steps, arguments.rounds, _CPU_TURN, _CPU_PAUSE)
    else:
        times = {name: gpu_seconds(step, workload.mode) for name, step in steps.items()}
    ours, peer = times.pop("ours"), times.pop("peer")
    row |= {"ours": ours, "peer_name": "PyTorch", "peer": peer, "ratio": peer / ours, "others": times}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--match", type=re.compile, default="", metavar="REGEX", help="only such rows, as 'mobilenet.*batch 40,'")
    add("--compile", action="store_true", help="add torch.compile of the stock model, which is slow to prepare")
    add("--profile", action="store_true", help="print the time in each of our kernels")
    add("--no-autocast", action="store_true", help="make the parameters themselves bfloat16")
    add("--batch", type=positive, help="in place of each row's own")
    add("--side", type=positive, default=networks.SIDE, help="of the images (default: 224)")
    add("--rounds", type=positive, default=3, help="turns that each side takes on the CPU (default: 3)")


def select(arguments: argparse.Namespace) -> list[Job]:
    offered = CPU_WORKLOADS if arguments.device == "cpu" else GPU_WORKLOADS
    matching = [workload for workload in offered if arguments.match.search(str(workload))]
    return [
        Job({"name": str(workload), "side": arguments.side}, functools.partial(measure, workload, arguments), workload)
        for workload in dict.fromkeys(one._replace(batch=arguments.batch or one.batch) for one in matching)
    ]


def finish(jobs: list[Job], arguments: argparse.Namespace) -> None:
    for row, _, workload in jobs if arguments.profile else ():
        step = converted(stock_step(workload, arguments.device, arguments.side, not arguments.no_autocast))
        step()
        print_table(kernel_table(row["name"], tracing.kernel_summary(step, arguments.device)))
