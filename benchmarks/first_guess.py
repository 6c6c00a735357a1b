"""What tuning is worth: each layer's time with no tuning record, over its time once it is tuned.

The sets are those of the suite `layers`, and layers of other networks, which must not be used to shape the
rules. No other record is read or written. Where tuning changes a plan, the two plans are timed afresh, so
that the luck that picked a winner does not count again. Where it changes nothing, the ratio is 1.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.comparison import problems_of
from benchmarks.convolutions import padded
from benchmarks.harness import Job
from benchmarks.record import Row
from benchmarks.sets import Case, cases
from benchmarks.tables import guess_table
from numdnn._bench.limits import LAYER_TOLERANCES
from numdnn._config import typed_path
from numdnn._runtime import record as tuning_record
from numdnn._runtime.choosing import Offers, choices_of
from numdnn._runtime.options import Options
from numdnn._runtime.registry import device_named
from numdnn._runtime.rehearsal import Rehearsal
from numdnn._runtime.tuning import best_rounds, choose_by_timing, race
from numdnn.backend import Device, Problem

# Inputs, outputs, side, filter size, and then stride and groups unless they are 1.
_OTHER_NETWORKS = {
    "vgg16": [(3, 64, 224, 3), (64, 128, 112, 3), (256, 256, 56, 3), (256, 512, 28, 3), (512, 512, 14, 3)],
    "densenet121": [(96, 128, 56, 1), (128, 32, 56, 3), (416, 128, 28, 1), (128, 32, 14, 3), (992, 128, 7, 1)],
    "efficientnet_b0": [
        (16, 96, 112, 1), (144, 144, 56, 5, 2, 144), (240, 40, 28, 1), (672, 672, 14, 5, 1, 672), (192, 1152, 7, 1),
    ],
    "shufflenet_v2": [
        (3, 24, 224, 3, 2), (58, 58, 28, 1), (58, 58, 28, 3, 1, 58), (116, 116, 28, 3, 2, 116), (232, 232, 7, 1),
    ],
    "regnet_y_800mf": [
        (64, 64, 112, 3, 2, 4), (144, 144, 28, 3, 1, 9), (144, 320, 28, 1, 2), (320, 320, 14, 3, 1, 20),
        (320, 80, 1, 1),
    ],
    "squeezenet1_1": [(3, 64, 224, 3, 2), (64, 16, 55, 1), (32, 128, 27, 3), (48, 192, 13, 3), (512, 1000, 13, 1)],
    "wide_resnet_16_4": [(3, 16, 32, 3), (16, 64, 32, 3), (64, 128, 32, 1, 2), (128, 128, 16, 3), (256, 256, 8, 3)],
    "yolov8n": [(16, 32, 320, 3, 2), (16, 16, 160, 3), (48, 32, 160, 1), (64, 128, 80, 3, 2), (80, 80, 20, 3)],
}  # fmt: skip
_INFERENCE = "inference"  # The forward pass of one image, with constant weights.

table = guess_table


def _other_cases(device: str) -> Iterator[Case]:
    dtype, batch = ("float32", 4) if device == "cpu" else ("bfloat16", 64)
    for network, layers in _OTHER_NETWORKS.items():
        for inputs, outputs, side, *rest in layers:
            layer = padded(inputs, outputs, (side, side), *rest)
            yield Case(f"other/{network}", layer, _INFERENCE, dtype, "nhwc", 1)
            yield from (Case(f"other/{network}", layer, kind, dtype, "nhwc", batch) for kind in layer.passes)


def _identity(case: Case) -> Row:
    fields = {"set": case.set, "name": str(case.operation), "pass": case.kind}
    return fields | {"dtype": case.dtype, "layout": case.layout, "batch": case.batch}


def _problem(case: Case, device: str) -> Problem:
    if case.kind != _INFERENCE:
        return problems_of(case, device)[-1]
    problem = problems_of(case._replace(kind="forward"), device)[-1]
    return replace(problem, weight=replace(problem.weight, constant=True))


def measure(problem: Problem, device: Device, blank: tuning_record.Record, tuned: tuning_record.Record) -> Row:
    """`blank` stays empty, and `tuned` is added to."""
    with tuning_record.only(blank):
        guess = [choice.algorithm for choice in choices_of(problem, device, Options())]
    with tuning_record.only(tuned):
        choices = choices_of(problem, device, Options(tune=True), choose_by_timing)
        entries = [Offers(part.problem, device).recorded() for part in choices]
    choice = [part.algorithm for part in choices]
    row = {"first_guess": guess, "tuned": choice, "ratio": 1.0, "races": [entry.seconds for entry in entries if entry]}
    if guess != choice:
        with tuning_record.only(blank):
            before = Rehearsal(problem, device, Options())
        with tuning_record.only(tuned):
            after = Rehearsal(problem, device, Options())
        seconds = best_rounds(race({"guess": before.runs[guess[0]], "tuned": after.runs[choice[0]]}, device))
        row["ratio"] = seconds["guess"] / seconds["tuned"]
    return row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", nargs="+", default=["*"], metavar="GLOB", help="of the suite `layers`, or other/NETWORK")
    add("--dtype", nargs="+", default=LAYER_TOLERANCES, choices=LAYER_TOLERANCES)
    add("--match", default="", metavar="TEXT", help="only the rows with this in their name")
    add("--record", type=typed_path, metavar="FILE", help="keep the tuned choices in this new tuning record")


def select(arguments: argparse.Namespace) -> list[Job]:
    arguments.scratch = tempfile.TemporaryDirectory()  # It goes when the arguments do.
    device, folder = arguments.device, Path(arguments.scratch.name)
    blank, tuned = map(tuning_record.Record, (folder / "blank", arguments.record or folder / "tuned"))

    def fill(case: Case, row: Row) -> None:
        row |= measure(_problem(case, device), device_named(device), blank, tuned)

    return [
        Job(_identity(case), functools.partial(fill, case))
        for case in (*_other_cases(device), *cases(device))
        if any(fnmatchcase(case.set, pattern) for pattern in arguments.set)
        and case.dtype in arguments.dtype
        and arguments.match in str(case.operation)
    ]
