"""Whole-network inference.

On the CPU: ONNX files in float32 at batch 1, against ONNX Runtime and OpenVINO.
On a GPU: `constant` weights with folded norms and one `capture`, in bfloat16 NHWC at batch 1 and 128, against
PyTorch, with both sides in CUDA graphs.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import exports, files, tracing
from benchmarks.checking import check, reference_settings, widened
from benchmarks.comparison import limits_of
from benchmarks.harness import Job, positive
from benchmarks.record import Row
from benchmarks.tables import kernel_table, network_table, print_table
from numdnn._bench import networks, runner, torch_runner
from numdnn._bench.limits import NETWORK_TOLERANCES
from numdnn._bench.torch_timing import allow_tf32, graph_seconds
from numdnn._config import typed_path

_GPU_COPIES = 4  # Images in one graph. The weights stay in the caches that they fit, as they do in service.
_FILES, _TOKENS = (*exports.CNNS, *exports.TRANSFORMERS), {"minilm": [16, 128], "bert": [128]}
_FOLDER = Path(__file__).parents[1] / "build" / "onnx"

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

    def gpu_seconds(self, function: Callable[[torch.Tensor], object]) -> float:
        return graph_seconds([functools.partial(function, self.images.clone()) for _ in range(_GPU_COPIES)])


@torch.no_grad()
def measure(workload: Workload) -> Row:
    limits = limits_of(workload.device, workload.dtype)
    allow_tf32(False)
    runners, expected, tolerance = (
        (workload.replay, workload.pytorch),
        workload.expected(),
        NETWORK_TOLERANCES[workload.dtype],
    )
    error, _ = (check([run(workload.images)], [expected], tolerance) for run in runners)
    (ours, peer), limit = map(workload.gpu_seconds, runners), sum(map(limits.seconds, workload.replay._problems))
    row = {"ours": ours, "peer_name": "PyTorch", "peer": peer, "ratio": peer / ours}
    return row | {"share": limit / ours, "error": error}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--network", nargs="+", choices=_FILES, help=f"a GPU has only {' and '.join(networks.NETWORKS)}")
    add("--batch", nargs="+", type=positive)
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="on a GPU (default: bfloat16)")
    add("--side", type=positive, help="of the convolutional networks' images (default: 224, and 256 for unet2d)")
    add("--rounds", type=positive, default=5, help="turns that each runner takes on the CPU (default: 5)")
    add("--folder", type=typed_path, default=_FOLDER, help="where the ONNX files are kept (default: build/onnx)")
    add("--profile", action="store_true", help="on a GPU, print the time in each of our kernels")


def select(arguments: argparse.Namespace) -> list[Job]:
    if arguments.device == "cpu":
        return list(_file_jobs(arguments)) if arguments.dtype in (None, "float32") else []
    dtype, side = arguments.dtype or "bfloat16", arguments.side or networks.SIDE

    def job(name: str, batch: int) -> Job:
        make = functools.partial(Workload, name, batch, dtype, arguments.device, side)
        row = {"name": f"{name}, batch {batch}, {dtype}", "side": side}
        return Job(row, lambda row: row.update(measure(make())), make)

    names = [name for name in arguments.network or networks.NETWORKS if name in networks.NETWORKS]
    return list(itertools.starmap(job, itertools.product(names, arguments.batch or [1, 128])))


def _file_jobs(arguments: argparse.Namespace) -> Iterator[Job]:
    for name, batch in itertools.product(arguments.network or _FILES, arguments.batch or [1]):
        side = arguments.side if name in exports.CNNS else None
        for tokens in _TOKENS.get(name, [None]):
            title = f"{name}{f', {tokens} tokens' if tokens else ''}, batch {batch}, float32"
            row = {"name": title, "side": side or networks.SIDE}
            yield Job(row, functools.partial(files.measure, name, batch, tokens or side, arguments))


def finish(jobs: list[Job], arguments: argparse.Namespace) -> None:
    for row, _, make in jobs if arguments.profile and arguments.device != "cpu" else ():
        workload = make()
        (run := functools.partial(workload.replay, workload.images))()
        print_table(kernel_table(row["name"], tracing.kernel_summary(run, arguments.device)))
