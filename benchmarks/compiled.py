"""Unedited models in an ordinary loop: `torch.compile(backend="numdnn")` against the best that one line gives.

The peer is the faster of eager PyTorch and `torch.compile(mode="reduce-overhead")`. Each model and runner has a
process of its own. All warm up side by side, and are then timed in turn. BERT, GPT-2 and Whisper need `transformers`.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import re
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
    Workload("resnet50", 1, training=False),
    Workload("resnet50", 128, training=False),
]
CPU_WORKLOADS = [Workload("mobilenet_v1", 1), Workload("mobilenet_v1", 40), Workload("unet2d", 8)]

_workers: dict[tuple[Workload, str], Connection] = {}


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
    context = multiprocessing.get_context("spawn")
    for runner in (OURS, *arguments.peers):  # One runner at a time, or their first steps would fill the card.
        for job in jobs:
            _workers[job.subject, runner], theirs = context.Pipe()
            settings = theirs, job.subject, runner, arguments.device, arguments.threads
            context.Process(target=loop.serve, args=settings).start()
            theirs.close()
        for job in jobs:
            _workers[job.subject, runner].poll(None)


def measure(workload: Workload, arguments: argparse.Namespace, row: Row) -> None:
    def ask(runner: str) -> Row:
        with _workers.pop((workload, runner)) as worker:
            if "failure" not in (answer := worker.recv()):
                worker.send(arguments.profile and runner == OURS)
                answer |= worker.recv()
        return answer

    answers = {runner: ask(runner) for runner in (OURS, *arguments.peers)}
    if failures := [f"{runner}: {answer['failure']}" for runner, answer in answers.items() if "failure" in answer]:
        raise RuntimeError(failures[0])
    ours = answers.pop(OURS)
    if kernels := ours.pop("kernels"):
        print_table(kernel_table(row["name"], kernels))
    row |= {"ours": ours.pop("seconds"), **ours}
    if answers:
        best = min(answers.values(), key=lambda answer: answer["seconds"])
        row |= {"peer_name": "Best peer", "peer": best["seconds"], "ratio": best["seconds"] / row["ours"]}
        row |= {"others": {name: answer["seconds"] for name, answer in answers.items()}}
        row |= {"peer_peak_bytes": best["peak_bytes"], "peer_first_step": best["first_step"]}


def finish(jobs: list[Job], arguments: argparse.Namespace) -> None:
    """A worker whose row was not reached ends when its pipe does."""
    while _workers:
        _workers.popitem()[1].close()
