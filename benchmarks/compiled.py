"""Unedited models in an ordinary loop: `torch.compile(backend="numdnn")` against the best that one line gives.

The peer is the faster of eager PyTorch and `torch.compile(mode="reduce-overhead")`. Each model and runner has a
process of its own. They warm up side by side, and are then timed in turns: on a GPU all the models of a runner, and on
the CPU all the runners of a model. BERT, GPT-2 and Whisper need `transformers`.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import re
import statistics
from multiprocessing.connection import Connection

from benchmarks import loop
from benchmarks.harness import Job, positive
from benchmarks.loop import EAGER, INDUCTOR, OURS, Workload
from benchmarks.record import Row
from benchmarks.tables import kernel_table, network_table, print_table

table = network_table

GPU_WORKLOADS = [
    Workload("mobilenet_v1", 40),
    Workload("resnet18", 64),
    Workload("resnet50", 128),
    Workload("mobilenet_v2", 64),
    Workload("efficientnet_b0", 64),
    Workload("densenet121", 64),
    Workload("convnext_tiny", 64),
    Workload("unet2d", 16),
    Workload("vit_b_16", 64),
    Workload("swin_t", 64),
    Workload("bert", 32),
    Workload("gpt2", 4),
    Workload("whisper", 16),
    Workload("unet3d", 2),
    Workload("r3d_18", 8),
    Workload("resnet50", 1, training=False),
    Workload("resnet50", 128, training=False),
]
CPU_WORKLOADS = [
    Workload("mobilenet_v1", 1),
    Workload("mobilenet_v1", 40),
    *(Workload(name, 8) for name in ("resnet18", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "unet2d")),
    *(Workload(name, 2) for name in ("vit_b_16", "bert", "whisper")),
]

Entry = tuple[Workload, str]  # And its runner.

_ROUNDS = 3
_EAGER_AT_ONCE = 4  # Processes that warm up or check with eager PyTorch, which takes the most memory.

_answers: dict[Entry, list[Row]] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--match", type=re.compile, default="", metavar="REGEX", help="only such rows, as 'resnet.*training'")
    add("--peers", nargs="*", default=[EAGER, INDUCTOR], choices=[EAGER, INDUCTOR], help="none times only numdnn")
    add("--profile", action="store_true", help="print the time in each of our kernels")
    add("--batch", type=positive, help="in place of each row's own")
    add("--side", type=positive, help="of the images, or the length of the sequences, in place of each model's own")


def select(arguments: argparse.Namespace) -> list[Job]:
    offered = CPU_WORKLOADS if arguments.device == "cpu" else GPU_WORKLOADS
    matching = [workload for workload in offered if arguments.match.search(str(workload))]
    changed = (one._replace(batch=arguments.batch or one.batch, side=arguments.side) for one in matching)
    return [
        Job({"name": str(workload), "side": arguments.side}, functools.partial(measure, workload, arguments), workload)
        for workload in dict.fromkeys(changed)
    ]


def prepare(jobs: list[Job], arguments: argparse.Namespace) -> None:
    """On a GPU, one runner at a time: all their processes would fill the memory of the card and of the host."""
    for runner in () if arguments.device == "cpu" else (OURS, *arguments.peers):
        _run([(job.subject, runner) for job in jobs], arguments)


def _run(entries: list[Entry], arguments: argparse.Namespace) -> None:
    """Warm them up side by side, and then time them in turns."""
    context, workers = multiprocessing.get_context("spawn"), dict[Entry, Connection]()

    def hear(entry: Entry, request: str | None = None) -> None:
        try:
            if request:
                workers[entry].send(request)
            answer = workers[entry].recv()
        except (EOFError, OSError):
            answer = {"failure": "its process died"}
        _answers.setdefault(entry, []).append(answer)
        if "failure" in answer:
            workers.pop(entry).close()

    room = context.Semaphore(_EAGER_AT_ONCE)
    for entry in entries:
        workers[entry], theirs = context.Pipe()
        context.Process(target=loop.serve, args=(theirs, room, *entry, arguments.device, arguments.threads)).start()
        theirs.close()
    for request in (None, *["time"] * _ROUNDS, *["profile"] * arguments.profile):
        for entry in [entry for entry in workers if request != "profile" or entry[1] == OURS]:
            hear(entry, request)
    for worker in workers.values():
        worker.close()
    for process in context.active_children():
        process.join()


def _summary(entry: Entry) -> Row:
    warm, *rest = answers = _answers.pop(entry)
    if "failure" in answers[-1]:
        raise RuntimeError(f"{entry[1]}: {answers[-1]['failure']}")
    rounds = [answer for answer in rest if "seconds" in answer]
    if "kernels" in rest[-1]:
        print_table(kernel_table(str(entry[0]), rest[-1]["kernels"]))
    return warm | {"seconds": statistics.median(r["seconds"] for r in rounds), "host": min(r["host"] for r in rounds)}


def measure(workload: Workload, arguments: argparse.Namespace, row: Row) -> None:
    if arguments.device == "cpu":
        _run([(workload, runner) for runner in (OURS, *arguments.peers)], arguments)
    ours, answers = _summary((workload, OURS)), {peer: _summary((workload, peer)) for peer in arguments.peers}
    row |= {"ours": ours.pop("seconds"), **ours}
    if answers:
        best = min(answers.values(), key=lambda answer: answer["seconds"])
        row |= {"peer_name": "Best peer", "peer": best["seconds"], "ratio": best["seconds"] / row["ours"]}
        row |= {"others": {name: answer["seconds"] for name, answer in answers.items()}}
        row |= {"peer_peak_bytes": best["peak_bytes"], "peer_first_step": best["first_step"]}
