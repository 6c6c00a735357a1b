"""What numdnn costs apart from its kernels' speed: host time, starting, compiling and memory."""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import numdnn
from benchmarks import inference, startup, tracing, training
from benchmarks.checking import check
from benchmarks.comparison import problems_of, workspace_of
from benchmarks.harness import Job
from benchmarks.record import Row
from benchmarks.sets import cases
from benchmarks.tables import overhead_table
from numdnn._bench import networks
from numdnn._bench.alternation import alternate
from numdnn._bench.limits import LAYER_TOLERANCES, NETWORK_TOLERANCES

_CALLS, _BURSTS = 100, 30  # A burst fits in the driver's queue, so the host never waits for the GPU.
_MIB = 2**20

NAMES = {
    "host-cpu": "Host time of a tiny 3×3 `conv` on CPU tensors",
    "host-gpu": "Host time of a tiny 3×3 `conv` on GPU tensors",
    "warm-start": "Warm start to a first CPU result",
    "cold-start": "Cold start to MobileNet V1's first result",
    "new-sizes": "Compiles for MobileNet V1 at new batch and image sizes",
    "workspace": "Workspace, in the layer where it is nearest to an im2col matrix",
    "training-memory": "Peak memory of a MobileNet V1 training step",
    "batch-time": "MobileNet V1's time at ten times the batch",
    "batch-memory": "MobileNet V1's memory at ten times the batch",
}

table = overhead_table


def host_time(device: str) -> Row:
    x, weight = torch.randn(1, 8, 8, 8, device=device), torch.randn(8, 8, 3, 3, device=device)
    x, weight = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, weight))
    rivals: dict[str, Callable[..., torch.Tensor]] = {"value": numdnn.conv, "baseline": torch.nn.functional.conv2d}
    expected = torch.nn.functional.conv2d(x.double(), weight.double(), padding=1)
    check([numdnn.conv(x, weight, padding=1)], [expected], LAYER_TOLERANCES["float32"])
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_BURSTS):
        for name, conv in rivals.items():
            time.sleep(0.02 if device == "cpu" else 0)  # For the other side's threads to stop spinning.
            conv(x, weight, padding=1).sum().item()
            start = time.perf_counter()
            for _ in range(_CALLS):
                conv(x, weight, padding=1)
            samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()} | {"unit": "µs", "against": "PyTorch"}


def workspace(device: str) -> Row:
    """Over every pass of ResNet-50's layers that have more than one tap. Packed weights count as workspace."""
    dense = [case for case in cases(device, 128) if case.set == "dense-nhwc" and case.dtype != "float16"]
    problems = {case: problems_of(case, device)[-1] for case in dense if case.operation.size != 1}
    rows: list[Row] = []
    for case, problem in problems.items():
        x, weight, dy = case.tensors("meta", torch.empty)
        matrix = dy[:, 0].numel() * weight[0].numel() * x.element_size()
        sizes = {"value": workspace_of(problem, device) / _MIB, "baseline": matrix / _MIB}
        rows.append(sizes | {"note": f"{case.name}, {case.kind} pass, batch {case.batch}"})
    return max(rows, key=lambda row: row["value"] / row["baseline"]) | {"unit": "MiB", "against": "the matrix"}


def training_memory(device: str) -> Row:
    workload = training.Workload("mobilenet_v1", *((8, "float32") if device == "cpu" else (40, "bfloat16")))
    stock = training.stock_step(workload, device, networks.SIDE)
    ours = training.converted(stock)
    training.verify(ours, stock)
    peaks = {"value": tracing.peak_bytes(ours, device) / _MIB, "baseline": tracing.peak_bytes(stock, device) / _MIB}
    return peaks | {"unit": "MiB", "against": "PyTorch", "note": str(workload)}


@functools.cache
def batch_scaling(device: str) -> tuple[Row, Row]:
    """The time and the memory of inference. A replay's first call allocates all that it will need."""
    batch, dtype = (1, "float32") if device == "cpu" else (40, "bfloat16")
    sizes = {"baseline": batch, "value": 10 * batch}
    workloads = {name: inference.Workload("mobilenet_v1", size, dtype, device) for name, size in sizes.items()}
    runners = {name: functools.partial(w.replay, w.images) for name, w in workloads.items()}
    memory = {name: tracing.peak_bytes(run, device) / _MIB for name, run in runners.items()}
    for name, workload in workloads.items():
        check([runners[name]()], [workload.expected()], NETWORK_TOLERANCES[dtype])
    if device == "cpu":
        seconds = alternate(runners, rounds=5, turn=0.3)
    else:
        seconds = {name: workload.gpu_seconds(workload.replay) for name, workload in workloads.items()}
    common = {"against": f"batch {batch}", "note": f"inference, {dtype}"}
    milliseconds = {name: value * 1e3 for name, value in seconds.items()}
    return {**milliseconds, "unit": "ms", **common}, {**memory, "unit": "MiB", **common}


def measurements(device: str, scratch: Path) -> dict[str, Callable[[], Row]]:
    on_gpu = {} if device == "cpu" else {"host-gpu": lambda: host_time(device)}
    return {
        "host-cpu": lambda: host_time("cpu"),
        **on_gpu,
        "warm-start": lambda: startup.warm_start(scratch / "warm"),
        "cold-start": lambda: startup.cold_start(scratch / "cold", device),
        "new-sizes": lambda: startup.new_sizes(scratch / "cold", device),
        "workspace": lambda: workspace(device),
        "training-memory": lambda: training_memory(device),
        "batch-time": lambda: batch_scaling(device)[0],
        "batch-memory": lambda: batch_scaling(device)[1],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=NAMES, choices=NAMES, metavar="ROW", help=", ".join(NAMES))


def select(arguments: argparse.Namespace) -> list[Job]:
    arguments.scratch = tempfile.TemporaryDirectory()  # It goes when the arguments do.
    return [
        Job({"name": NAMES[key]}, lambda row, measure=measure: row.update(measure()))
        for key, measure in measurements(arguments.device, Path(arguments.scratch.name)).items()
        if key in arguments.only
    ]
